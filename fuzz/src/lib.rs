//! What must hold of each parser for any input. Each target is a function that panics if it does not.
//!
//! `fuzz/run` has libFuzzer grow inputs from those in `seeds/`. The test here runs only the seeds.

mod configs;
mod echoes;
mod envelope;
mod frames;
mod git;
mod ignores;
mod indexes;
mod journals;
mod layers;
mod manifests;
mod merges;
mod packets;
mod patch;
mod paths;
mod policies;
mod queries;
mod records;
mod refs;
mod requests;
mod rules;
mod scene;
mod settings;
mod store;
mod streams;
mod unified;

use execd_proto::{Code, Effect, Error, MAX_FRAME, MAX_ID, Message, Outcome, Reply};

/// Checks one input.
pub type Target = fn(&[u8]);

/// Each target, under the name of its directory of seeds.
pub const TARGETS: [(&str, Target); 21] = [
    ("configs", configs::check),
    ("echoes", echoes::check),
    ("envelope", envelope::check),
    ("frames", frames::check),
    ("ignores", ignores::check),
    ("indexes", indexes::check),
    ("journals", journals::check),
    ("layers", layers::check),
    ("manifests", manifests::check),
    ("merges", merges::check),
    ("packets", packets::check),
    ("paths", paths::check),
    ("policies", policies::check),
    ("queries", queries::check),
    ("records", records::check),
    ("refs", refs::check),
    ("requests", requests::check),
    ("rules", rules::check),
    ("settings", settings::check),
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

fn holds(text: &[u8], part: impl AsRef<[u8]>) -> bool {
    memchr::memmem::find(text, part.as_ref()).is_some()
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n')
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
