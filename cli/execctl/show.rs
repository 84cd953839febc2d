//! Results as text: what `execd_client::show` has, and what only the command line needs.

use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

use execd_client::find::Paged;
pub use execd_client::show::*;
use execd_client::{Answer, Client};
use execd_proto::text::show_line;
use execd_proto::{BranchDiffResult, ChangesResult, LeftOut, Result, fresh_id};

use crate::report;

/// The moment that is so many seconds after 1970, as in RFC 3339.
pub fn time(seconds: i64) -> String {
    // humantime takes only the years 1970 to 9999, and a commit may claim any. The calendar repeats after 400.
    const CYCLE: i64 = 146_097 * 86_400;
    let within = UNIX_EPOCH + Duration::from_secs(seconds.rem_euclid(CYCLE).unsigned_abs());
    let text = humantime::format_rfc3339_seconds(within).to_string();
    let (year, rest) = text.split_at(4);
    format!("{:04}{rest}", year.parse().unwrap_or(0) + 400 * seconds.div_euclid(CYCLE))
}

/// Says on stderr what a list of paths does not show.
pub fn warnings(changes: &ChangesResult) {
    warning_lines(changes).into_iter().for_each(report::note);
}

pub fn not_held(paths: &[String]) {
    paths.iter().for_each(|path| report::note(not_held_line(path)));
}

/// Gives a branch's or a step's patch to `print`, for a person to read. Returns what the patch leaves out.
pub async fn patch(
    client: &Client,
    diff: impl Paged<Result = BranchDiffResult>,
    colour: bool,
    mut print: impl FnMut(&str) -> Result<()>,
) -> Result<Vec<LeftOut>> {
    let (mut painter, mut left_out) = (Painter { colour, ..Painter::default() }, Vec::new());
    let each = |page: Answer<BranchDiffResult>| {
        left_out.extend(page.result.left_out);
        print(&painter.paint(&page.result.patch))
    };
    client.pages(&fresh_id(), diff, each).await?;
    if !painter.line.is_empty() {
        print(&painter.paint(b"\n"))?;
    }
    Ok(left_out)
}

/// Escapes and colours a patch whose pages may end inside a line.
#[derive(Default)]
struct Painter {
    colour: bool,
    line: Vec<u8>,
    /// In a hunk, `--- x` is a removed line and not a header.
    in_hunk: bool,
}

impl Painter {
    fn paint(&mut self, page: &[u8]) -> String {
        let mut text = String::new();
        for part in page.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(part);
            if self.line.pop_if(|last| *last == b'\n').is_none() {
                break;
            }
            let line = show_line(&String::from_utf8_lossy(&std::mem::take(&mut self.line)));
            self.in_hunk = line.starts_with("@@") || (self.in_hunk && !line.starts_with("diff "));
            let style = match line.bytes().next() {
                _ if !self.in_hunk => Some("1"),
                Some(b'@') => Some("36"),
                Some(b'+') => Some("32"),
                Some(b'-') => Some("31"),
                _ => None,
            };
            let _ = match style.filter(|_| self.colour) {
                Some(style) => writeln!(text, "\x1b[{style}m{line}\x1b[m"),
                None => writeln!(text, "{line}"),
            };
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_painted_the_same_wherever_its_pages_end() {
        let patch = "--- a/x\n@@ -1 +1 @@\n--- é\n+\x1b[2J\n same\ndiff --git\n".as_bytes();
        let painted = "\x1b[1m--- a/x\x1b[m\n\x1b[36m@@ -1 +1 @@\x1b[m\n\x1b[31m--- é\x1b[m\n\
            \x1b[32m+\\u{1b}[2J\x1b[m\n same\n\x1b[1mdiff --git\x1b[m\n";
        for end in 0..patch.len() {
            let mut painter = Painter { colour: true, ..Painter::default() };
            assert_eq!(painter.paint(&patch[..end]) + &painter.paint(&patch[end..]), painted);
        }
    }

    #[test]
    fn a_time_of_any_year_is_shown() {
        for (seconds, shown) in [
            (-1, "1969-12-31T23:59:59Z"),
            (951_782_400, "2000-02-29T00:00:00Z"),
            (253_402_300_800, "10000-01-01T00:00:00Z"),
            (i64::MAX, "292277026596-12-04T15:30:07Z"),
        ] {
            assert_eq!(time(seconds), shown);
        }
    }
}
