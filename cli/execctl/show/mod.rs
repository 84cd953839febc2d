//! Results as text, the same for a person at the verbs and for a model at the MCP tools.

mod branch;
mod files;
mod repo;

use std::time::{Duration, UNIX_EPOCH};

use execd_proto::text::{show_line, show_path};

pub use self::branch::{changes, not_held, patch, state, warning_lines, warnings};
pub use self::files::{edited, entry, found, skipped};
pub use self::repo::{stat, status};

/// Such as `1 path` or `2 paths`.
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The moment that is so many seconds after 1970, as in RFC 3339.
pub fn time(seconds: i64) -> String {
    // humantime takes only the years 1970 to 9999, and a commit may claim any. The calendar repeats after 400.
    const CYCLE: i64 = 146_097 * 86_400;
    let within = UNIX_EPOCH + Duration::from_secs(seconds.rem_euclid(CYCLE).unsigned_abs());
    let text = humantime::format_rfc3339_seconds(within).to_string();
    let (year, rest) = text.split_at(4);
    format!("{:04}{rest}", year.parse().unwrap_or(0) + 400 * seconds.div_euclid(CYCLE))
}

/// One sentence for each path that an ending names.
pub fn noted_paths(ending: &execd_proto::Ending) -> Vec<String> {
    let lists = [
        (&ending.sensitive, "changed, and counts outside the sandbox"),
        (&ending.left_behind, "was left behind by git, and may now look changed"),
    ];
    let line =
        |what, it: &execd_proto::NotedPath| format!("{} {what}: {}", show_path(&it.path), show_line(&it.why));
    let more = (ending.more_paths > 0).then(|| format!("and {} more such paths", ending.more_paths));
    lists.iter().flat_map(|(paths, what)| paths.iter().map(move |it| line(what, it))).chain(more).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_time_of_any_year_is_shown() {
        for (seconds, shown) in [
            (-1, "1969-12-31T23:59:59Z"),
            (951_782_400, "2000-02-29T00:00:00Z"),
            (253_402_300_800, "10000-01-01T00:00:00Z"),
            (i64::MAX, "292277026596-12-04T15:30:07Z"),
        ] {
            assert_eq!(super::time(seconds), shown);
        }
    }
}
