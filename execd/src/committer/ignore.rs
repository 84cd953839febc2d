//! Which paths git ignores, decided without running git.
//!
//! The rules are each directory's `.gitignore`, a repository's `.git/info/exclude`, and the owner's global excludes.
//! Whether git tracks a path is not asked here.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use execd_tree::parallel::lock;
use rustix::fs::OFlags;

use crate::git::rules::{MAX_IGNORE_FILE, MAX_RULE_BYTES};
use crate::git::{GIT, read_start};
use crate::sensitive::GIT_SETTINGS;

/// The cache starts again when its directories' names take this much.
const MAX_CACHED_BYTES: usize = 32 << 20;
/// What a cached directory counts for beside its name.
const ENTRY_COST: usize = 64;

/// Each file's room is its cost in bytes.
type Rules = crate::git::rules::Rules<usize>;
type Read<'a> = dyn Fn(&Path) -> Option<Vec<u8>> + Sync + 'a;

pub(super) struct Ignore<'a> {
    read: Box<Read<'a>>,
    global: Option<Vec<u8>>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    dirs: HashMap<PathBuf, Rules>,
    name_bytes: usize,
    rule_bytes: usize,
}

impl<'a> Ignore<'a> {
    /// `read` gives a regular file by its path in the workspace, and may give `None` past [`MAX_IGNORE_FILE`] bytes.
    pub fn new(read: impl Fn(&Path) -> Option<Vec<u8>> + Sync + 'a) -> Self {
        Self { read: Box::new(read), global: global_excludes(), cache: Mutex::default() }
    }

    /// Whether the rules above this very path ignore it. They never apply to git's own files.
    pub fn ignores(&self, path: &Path, is_dir: bool) -> bool {
        let dir = path.parent().filter(|_| path.iter().all(|name| name != GIT));
        dir.is_some_and(|dir| self.rules(dir).ignore(path.as_os_str().as_encoded_bytes(), is_dir))
    }

    /// The outermost of `path` and its ancestors that is ignored.
    pub fn top<'p>(&self, path: &'p Path, is_dir: bool) -> Option<&'p Path> {
        let ancestors: Vec<_> = path.ancestors().enumerate().collect();
        ancestors.into_iter().rev().find(|&(up, it)| self.ignores(it, is_dir || up > 0)).map(|(_, it)| it)
    }

    /// Whether a directory is the top of a checkout: it has a git directory, or a file that points to one.
    pub fn is_repository(&self, dir: &Path) -> bool {
        let git = dir.join(GIT);
        (self.read)(&git.join("HEAD")).or_else(|| (self.read)(&git)).is_some()
    }

    /// The rules for the entries of `dir`.
    fn rules(&self, dir: &Path) -> Rules {
        let mut unread = Vec::new();
        let known = dir.ancestors().find_map(|it| {
            let rules = lock(&self.cache).dirs.get(it).cloned();
            unread.extend(rules.is_none().then_some(it));
            rules
        });
        unread.into_iter().rev().fold(known.unwrap_or_default(), |outer, dir| self.enter(outer, dir))
    }

    /// Reads the ignore files of `dir`, whose parent has the rules `outer`.
    fn enter(&self, outer: Rules, dir: &Path) -> Rules {
        let (name, read) = (dir.as_os_str().as_encoded_bytes(), |file| (self.read)(&dir.join(file)));
        let (mut rules, mut files, mut added) = (outer, Vec::new(), 0);
        if name.is_empty() || self.is_repository(dir) {
            rules = Rules::default();
            files.extend(self.global.clone().into_iter().chain(read(".git/info/exclude")));
        }
        files.extend(read(".gitignore"));
        for file in files {
            let room = MAX_RULE_BYTES - rules.rooms().sum::<usize>();
            let reserve = |cost| {
                added += cost;
                (cost <= room && file.len() as u64 <= MAX_IGNORE_FILE).then_some(cost)
            };
            // A file that does not fit may hold exceptions to the outer rules, so those end here too.
            rules = rules.with(name, &literal_braces(&file), reserve).unwrap_or_default();
        }
        let mut cache = lock(&self.cache);
        if cache.name_bytes > MAX_CACHED_BYTES || cache.rule_bytes > MAX_RULE_BYTES {
            *cache = Cache::default();
        }
        cache.name_bytes += name.len() + ENTRY_COST;
        cache.rule_bytes += added;
        cache.dirs.insert(dir.into(), rules.clone());
        rules
    }
}

/// Escapes braces: to git, `{a,b}` is a name and not a choice.
fn literal_braces(file: &[u8]) -> Vec<u8> {
    let (mut out, mut escaped) = (Vec::with_capacity(file.len()), false);
    for &byte in file {
        out.extend((!escaped && b"{}".contains(&byte)).then_some(b'\\'));
        out.push(byte);
        escaped = !escaped && byte == b'\\';
    }
    out
}

/// The file that `core.excludesFile` names in the cell's copy of the owner's settings.
fn global_excludes() -> Option<Vec<u8>> {
    let config = git2::Config::open(&Path::new(GIT_SETTINGS).join("config")).ok()?;
    read_start(&config.get_path("core.excludesfile").ok()?, OFlags::RDONLY, MAX_IGNORE_FILE + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ignore<'a>(files: &'a [(&str, &str)]) -> Ignore<'a> {
        Ignore::new(|path| Some(files.iter().find(|it| path == it.0)?.1.into()))
    }

    #[test]
    fn rules_apply_as_in_git() {
        let ignore = ignore(&[
            (".git/info/exclude", "*.log\nmine\n"),
            (".gitignore", "\u{feff}out/\r\n!keep.log\r\n/top\n{a,b}\nlogs\n"),
            (".ignore", "src\n"),
            ("src/.gitignore", "!mine\n/gen\n"),
            ("out/.gitignore", "!x\n"),
            ("nested/.git/HEAD", ""),
            ("nested/.git/info/exclude", "own\n"),
            ("module/.git", "gitdir: elsewhere"),
        ]);
        for (path, top) in [
            ("a.log", Some("a.log")),
            ("keep.log", None),
            ("out", None),
            ("out/x", Some("out")),
            ("src/out/logs/x", Some("src/out")),
            ("src/top", None),
            ("src/mine", None),
            ("src/gen/x", Some("src/gen")),
            ("a", None),
            ("{a,b}", Some("{a,b}")),
            (".git/logs/HEAD", None),
            ("nested/a.log", None),
            ("nested/own", Some("nested/own")),
            ("module/a.log", None),
            ("", None),
        ] {
            assert_eq!(ignore.top(path.as_ref(), false), top.map(Path::new), "{path}");
        }
    }

    #[test]
    fn the_cache_is_bounded_and_changes_no_answer() {
        let large = format!("x\n{}\n", "y".repeat(MAX_IGNORE_FILE as usize - 3));
        let ignore = Ignore::new(|path| path.ends_with(".gitignore").then(|| large.clone().into()));
        for n in 0..20 {
            assert!(ignore.ignores(format!("{n}/x").as_ref(), false));
            assert!(lock(&ignore.cache).rule_bytes < 2 * MAX_RULE_BYTES);
        }
        assert!(!ignore.ignores("a/b/c/x".as_ref(), false));
    }
}
