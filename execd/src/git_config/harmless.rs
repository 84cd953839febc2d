//! The keys and values with which the owner's git runs nothing, and reaches no path, that a command chose.
//!
//! Git takes the name of a remote that has no URL for a path, and a push there runs that directory's hooks. So nothing
//! may name such a remote, and the owner's own remotes, whose names they will type again, cannot be removed.

use std::collections::BTreeSet;
use std::path::Path;

use super::syntax::{Config, Key, Settings};

const MAX_NAME: usize = 200;
/// Where a fetch may write. It must not replace the owner's branches.
const FETCHED: [&str; 5] =
    ["refs/remotes/", "refs/tags/", "refs/notes/", "refs/pull/", "refs/merge-requests/"];

/// The comment above a URL that a command added, and may therefore remove.
pub(super) fn mark(url: &str) -> String {
    format!("execd: a command added {url}")
}

pub(super) fn is_url(key: &Key) -> bool {
    matches!((&*key.section, &*key.name), ("remote" | "submodule", "url")) && key.subsection.is_some()
}

/// Whether its value names a remote.
pub(super) fn is_tracking(key: &Key) -> bool {
    matches!((&*key.section, &*key.name), ("branch", "remote" | "pushremote") | ("remote", "pushdefault"))
}

/// A key whose difference between two texts of the file at `path` is not harmless.
pub(super) fn first_refused(before: &Config, after: &Config, path: &Path) -> Option<Key> {
    let sides = Sides { before, old: before.settings(), new: after.settings() };
    let keys = BTreeSet::from_iter(sides.old.keys().chain(sides.new.keys()));
    // In `config.worktree` a URL would look new, and be a second one for a remote of the main config.
    let allows =
        |key: &Key| sides.allows(key) && (path.ends_with("config") || key.name.starts_with("sparse"));
    keys.into_iter().find(|key| sides.old.get(*key) != sides.new.get(*key) && !allows(key)).cloned()
}

struct Sides<'a> {
    before: &'a Config,
    old: Settings,
    new: Settings,
}

impl Sides<'_> {
    fn allows(&self, key: &Key) -> bool {
        let [old, new] = [&self.old, &self.new].map(|it| it.get(key).map_or(&[][..], Vec::as_slice));
        // The parser reads what is not UTF-8 as this.
        let is_exact = new.iter().chain(&key.subsection).all(|it| !it.contains(char::REPLACEMENT_CHARACTER));
        let all = |test: &dyn Fn(&str) -> bool| new.iter().all(|it| old.contains(it) || test(it));
        let one_of = |words: &str| all(&|value| words.split(' ').any(|it| it.eq_ignore_ascii_case(value)));
        let is_boolean = || one_of("true false yes no on off 1 0");
        let is_remote = |name: &str| self.has_url(name);
        if !is_exact || (!new.is_empty() && key.subsection.as_deref().is_some_and(|it| !is_name(it))) {
            return false;
        }
        match (&*key.section, key.subsection.as_deref(), &*key.name) {
            ("branch", Some(_), _) if new.is_empty() || self.is_another_branchs(key, new) => true,
            ("branch", Some(_), "remote" | "pushremote") => all(&|it| it == "." || is_remote(it)),
            ("branch", Some(_), "merge") => all(&is_name),
            ("branch", Some(_), "rebase") => is_boolean() || one_of("merges interactive"),

            ("remote" | "submodule", Some(name), "url") => match (old, new) {
                ([], [url]) => is_network_url(url) && is_new_name(name) && !self.has(key, "pushurl"),
                ([url], []) => self.before.has_comment(key, &mark(url)) && !self.is_still_named(key),
                _ => false,
            },
            ("remote", None, "pushdefault") => all(&is_remote),
            ("remote", Some(name), _) if !new.is_empty() && !is_remote(name) => false,
            ("remote", Some(_), "fetch") => all(&is_fetch_refspec),
            ("remote", Some(_), "push") => all(&is_push_refspec),
            ("remote", Some(_), "tagopt") => one_of("--tags --no-tags"),
            ("remote", Some(_), "gh-resolved") | ("submodule", None, "active") => all(&is_name),
            ("submodule", Some(_), "active") => is_boolean(),
            ("submodule", Some(_), "update") => one_of("checkout rebase merge none"),

            ("core", None, "sparsecheckout" | "sparsecheckoutcone") | ("index", None, "sparse") => {
                is_boolean()
            }
            ("core", None, "repositoryformatversion") => new == ["1"],
            ("extensions", None, "worktreeconfig") => new == ["true"] && !self.is_tied_to_one_worktree(),

            ("lfs", None, "repositoryformatversion") => one_of("0"),
            ("lfs", Some(_), "access") => one_of("basic none"),
            ("lfs", Some(_), "locksverify") => is_boolean(),
            _ => false,
        }
    }

    fn has_url(&self, remote: &str) -> bool {
        let key = Key { section: "remote".into(), subsection: Some(remote.into()), name: "url".into() };
        self.new.contains_key(&key)
    }

    /// Whether the section of `key` had this other name.
    fn has(&self, key: &Key, name: &str) -> bool {
        self.old.contains_key(&Key { name: name.into(), ..key.clone() })
    }

    /// `git branch -m` and `-c` take along whatever the owner has set for a branch.
    fn is_another_branchs(&self, key: &Key, values: &[String]) -> bool {
        let is_same = |(it, old): (&Key, &Vec<String>)| {
            it.section == "branch" && it.subsection.is_some() && it.name == key.name && old == values
        };
        !is_tracking(key) && self.old.iter().any(is_same)
    }

    /// Whether anything is left of the remote whose URL goes.
    fn is_still_named(&self, url: &Key) -> bool {
        let names_it = |(key, values): (&Key, &Vec<String>)| {
            (key.section == "remote" && key.subsection == url.subsection)
                || (is_tracking(key) && values.iter().any(|it| Some(it) == url.subsection.as_ref()))
        };
        url.section == "remote" && self.new.iter().any(names_it)
    }

    /// With `extensions.worktreeConfig` these would hold for every worktree, and git may not move them out of the way.
    fn is_tied_to_one_worktree(&self) -> bool {
        let mut core = self.old.iter().filter(|(key, _)| key.section == "core");
        core.any(|(key, values)| key.name == "worktree" || (key.name == "bare" && *values != ["false"]))
    }
}

/// One word that is no option, and that means nothing to a config's syntax.
fn is_name(name: &str) -> bool {
    let is_odd = |it: char| it.is_control() || "\"\\[]".contains(it);
    (1..=MAX_NAME).contains(&name.len()) && !name.starts_with('-') && !name.contains(is_odd)
}

/// A remote of such a name could stand for a path or URL that the owner types.
fn is_new_name(name: &str) -> bool {
    !name.contains(':') && name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

fn is_fetch_refspec(refspec: &str) -> bool {
    let to = refspec.split_once(':').map(|(_, to)| to);
    is_name(refspec) && to.is_none_or(|to| !to.contains(':') && FETCHED.iter().any(|it| to.starts_with(it)))
}

/// It neither forces nor deletes.
fn is_push_refspec(refspec: &str) -> bool {
    is_name(refspec) && !refspec.starts_with(['+', ':'])
}

/// `https://HOST/PATH`, `ssh://[USER@]HOST/PATH` or `[USER@]HOST:PATH`.
fn is_network_url(url: &str) -> bool {
    let made_of =
        |text: &str, more: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || more.contains(it));
    let is_word = |it: &str| it.starts_with(|it: char| it.is_ascii_alphanumeric()) && made_of(it, "._-");
    let is_host = |it: &str| {
        let is_port = |port: &str| port.parse::<u16>().is_ok();
        let host = it.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(it, |(host, _)| host);
        let address = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        is_word(host) || address.is_some_and(|it| it.parse::<std::net::Ipv6Addr>().is_ok())
    };
    let is_login =
        |it: &str| it.split_once('@').map_or(is_host(it), |(user, it)| is_word(user) && is_host(it));
    let is_path = |it: &str| !it.starts_with('-') && made_of(it, "/._-~+%@");
    url.len() <= 2048
        && match url.split_once("://") {
            Some(("https", rest)) => {
                rest.split_once('/').is_some_and(|(host, it)| is_host(host) && is_path(it))
            }
            Some(("ssh", rest)) => {
                rest.split_once('/').is_some_and(|(host, it)| is_login(host) && is_path(it))
            }
            Some(_) => false,
            None => {
                url.split_once(':').is_some_and(|(host, it)| host != "file" && is_login(host) && is_path(it))
            }
        }
}
