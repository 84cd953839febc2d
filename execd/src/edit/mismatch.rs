//! The refusal of a hunk that has no place in its file, or several.

use execd_proto::{Code, Error};

use super::applied::{partly_applied, shows_change};
use super::locate::{Lines, MATCHES_SHOWN, Miss};
use super::nearest::{self, Extent};
use super::parse::{Hunk, Side};

pub fn explain(file: &Lines, text: &[u8], hunks: &[Hunk], index: usize, miss: Miss) -> Error {
    let (hunk, number) = (&hunks[index], index + 1);
    let reread = "Read the file, and make the hunk's context and `-` lines match it.";
    let no_match =
        |why: &dyn std::fmt::Display| Error::new(Code::NoMatch, format_args!("hunk {number} {why}"), reread);
    let error = match miss {
        Miss::Nowhere if hunk.side(Side::Old).next().is_none() => no_match(&format_args!(
            "has no context, and its line is not in the file, which has {} lines",
            file.len()
        )),
        Miss::Nowhere => {
            let alone = std::slice::from_ref(hunk);
            let applied = file.locate_all(alone, Side::New).ok();
            if applied.as_ref().is_some_and(|matches| shows_change(file, alone, matches)) {
                partly_applied(index)
            } else {
                let wanted = hunk.side(Side::Old).map(|line| line.text);
                let near = nearest::find(text, wanted, Extent::Lines, hunk.stated.map_or(0, |[old, _]| old));
                let adds = hunk.adds();
                let perhaps = if adds && applied.is_some() { ", and may be already applied" } else { "" };
                near.add_to(no_match(&format_args!("does not match{perhaps}")))
            }
        }
        Miss::Anchor(anchor) => {
            let message = format_args!("hunk {number} has an `@@` line that is not in the file");
            let error = Error::new(Code::NoMatch, message, "Put a line of the file after `@@`, or nothing.");
            nearest::find(text, [anchor].into_iter(), Extent::Part, 0).add_to(error)
        }
        Miss::Many(lines) if lines.is_empty() => {
            let message = format_args!("hunk {number} has neither context nor a line number");
            Error::new(Code::Ambiguous, message, "Add the lines around it as context.")
        }
        Miss::Many(lines) => {
            let next = "Add context until it fits only one place, or give its right line number.";
            ambiguous(format_args!("hunk {number} fits"), &lines, next)
        }
        Miss::Exhausted => {
            let message = format_args!(
                "hunk {number} is not at its stated line, and the file repeats itself too much to search"
            );
            Error::new(Code::TooLarge, message, "Give each hunk its right line number.")
        }
    };
    error.with_detail("hunk", number)
}

/// The refusal of text that is at each of `lines`, which count from 0.
pub fn ambiguous(what: impl std::fmt::Display, lines: &[usize], next: &str) -> Error {
    let mut numbers: Vec<_> = lines.iter().take(MATCHES_SHOWN).map(|line| (line + 1).to_string()).collect();
    numbers.dedup();
    let more = if lines.len() < MATCHES_SHOWN { "" } else { " and perhaps more" };
    let plural = if numbers.len() > 1 { "s" } else { "" };
    let message = format_args!("{what} more than one place: at line{plural} {}{more}", numbers.join(", "));
    Error::new(Code::Ambiguous, message, next).with_detail("lines", numbers.join(","))
}
