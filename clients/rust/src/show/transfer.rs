//! What a branch's stream holds.

use execd_proto::Manifest;
use execd_proto::left_out::Reason;

use super::count;
use super::review::line;

const HOME: &str = "in the home, or an image's root";

/// A line for each ignored path and each path of the home that a stream holds, and for all that it leaves out.
pub fn manifest_lines(manifest: &Manifest) -> Vec<String> {
    let ignored = manifest.ignored.iter().map(|it| format!("included: {}: ignored", line(it)));
    let home = manifest.home.iter().map(|it| format!("included: {}: {HOME}", line(it)));
    let left_out = manifest.left_out.iter().filter_map(|it| {
        let change = it.change.as_ref()?;
        let what = if change.path.is_empty() { count(change.folded, "path") } else { line(change) };
        let why = match it.reason() {
            Reason::Ignored => "ignored",
            Reason::Home => HOME,
            Reason::Hidden => "hidden by the policy",
            _ => "belongs to the repository that it is in",
        };
        Some(format!("left out: {what}: {why}"))
    });
    let more =
        (manifest.unnamed > 0).then(|| format!("not listed: {}", count(manifest.unnamed, "more line")));
    ignored.chain(home).chain(left_out).chain(more).collect()
}

/// How much a stream holds.
pub fn manifest_size(&Manifest { paths, commits, .. }: &Manifest) -> String {
    match commits {
        0 => count(paths, "path"),
        _ => format!("{} and {}", count(paths, "path"), count(commits, "git commit")),
    }
}
