//! The environment variables that pass from a caller to its commands. No others do, since they may hold secrets.

use std::collections::BTreeMap;

/// A set of variable names. A pattern may start or end with `*`, which matches anything.
pub struct Names(pub &'static [&'static str]);

/// Sent with `open`, `create` and `rebuild`: whatever may say where a toolchain is. The host keeps those it knows.
pub const FOR_WORKSPACE: Names = Names(&[
    "*HOME",
    "*PATH",
    "*ROOT",
    "*_DIR",
    "*_PREFIX",
    "*_INSTALL",
    "*ENV_VERSION",
    "*TOOLCHAIN",
    "VIRTUAL_ENV",
    "GIT_CONFIG_GLOBAL",
]);

/// Sent with `exec` and `git`, together with [`LOCALE`] and [`GIT_IDENTITY`].
pub const FOR_COMMAND: Names = Names(&["PATH", "TERM", "COLORTERM", "EMAIL"]);

/// What an execd without a host passes on from its own environment, together with [`LOCALE`] and [`GIT_PERSON`].
pub const FOR_STANDALONE: Names = Names(&["PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "GIT_CONFIG_SYSTEM"]);

/// The language and the time zone.
pub const LOCALE: Names = Names(&["LANG", "LANGUAGE", "LC_*", "TZ"]);

/// Who commits, and when. These are the only `GIT_` variables that the `git` action takes from a caller.
pub const GIT_IDENTITY: Names = Names(&["GIT_AUTHOR_*", "GIT_COMMITTER_*"]);

/// The same without the dates, which would go stale in a process that lasts.
pub const GIT_PERSON: Names =
    Names(&["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"]);

/// The `TERM` of a command that has a terminal, unless its caller names another.
pub const DEFAULT_TERM: &str = "xterm-256color";

impl Names {
    /// Whether any pattern matches `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == *pattern,
        })
    }
}

/// How many bytes of names [`withheld`] gives.
pub const WITHHELD_BYTES: usize = 4 << 10;

/// The upper-case names of this process's variables that are not among those `passed`.
pub fn withheld(passed: &BTreeMap<String, String>) -> Vec<String> {
    let is_upper = |name: &str| name.bytes().all(|it| matches!(it, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let names = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let names = names.filter_map(|(name, _)| name.into_string().ok());
    let mut bytes = 0;
    let fits = |name: &String| {
        bytes += name.len() + 2;
        bytes <= WITHHELD_BYTES
    };
    names.filter(|name| is_upper(name) && !passed.contains_key(name)).take_while(fits).collect()
}

/// This process's variables that are in any of `sets`, except those that are not UTF-8.
pub fn own(sets: &[Names]) -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| sets.iter().any(|set| set.contains(name)))
        .collect()
}
