//! What must hold of each parser for any input. Each target is a function that panics if it does not.
//!
//! `fuzz/run` has libFuzzer grow inputs from those in `seeds/`. The test here runs only the seeds.

mod envelope;
mod frames;
mod journals;
mod patch;
mod paths;
mod rules;
mod scene;
mod streams;
mod unified;

use execd_proto::{Code, Effect, Error, MAX_FRAME, MAX_ID, Message, Outcome, Reply};

/// Checks one input.
pub type Target = fn(&[u8]);

/// Each target, under the name of its directory of seeds.
pub const TARGETS: [(&str, Target); 7] = [
    ("envelope", envelope::check),
    ("frames", frames::check),
    ("journals", journals::check),
    ("paths", paths::check),
    ("rules", rules::check),
    ("streams", streams::check),
    ("unified", unified::check),
];

/// A refusal changes nothing, blames the input, names a next move and fits a frame.
fn check_refusal(error: Error) {
    let reply = Reply::new("i".repeat(MAX_ID), "list_workspaces", Outcome::Error(error));
    let error = reply.error().unwrap();
    assert!(!error.is(Code::Internal) && error.effect() == Effect::None, "{error}");
    assert!(!error.message.is_empty() && error.next.ends_with('.'), "{error}");
    assert!(reply.encoded_len() <= MAX_FRAME);
}

/// What comes before the first `mark`, and what comes after it.
fn cut<'a>(input: &'a [u8], mark: &[u8]) -> (&'a [u8], &'a [u8]) {
    memchr::memmem::find(input, mark).map_or((input, &[]), |at| (&input[..at], &input[at + mark.len()..]))
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn every_target_holds_for_its_seeds() {
        for (name, check) in super::TARGETS {
            for seed in fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
                let path = seed.unwrap().path();
                println!("{}", path.display());
                check(&fs::read(path).unwrap());
            }
        }
    }
}
