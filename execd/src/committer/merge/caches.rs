//! Caches: ignored trees that a tool makes again. If both sides have changed one, each keeps its own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use execd_tree::parallel::lock;
use execd_tree::path::is_in_image;
use execd_tree::{Meta, Root, dir};

use crate::committer::capture::touched::open_dir;
use crate::committer::capture::workspace::ignored_in;
use crate::committer::ignore::Ignore;
use crate::git::GIT;

/// Those that their tools do not mark with a `CACHEDIR.TAG`.
const NAMES: &[&str] = &[
    "__pycache__",
    ".cache",
    ".coverage",
    ".DS_Store",
    ".eslintcache",
    ".gradle",
    ".hypothesis",
    ".next",
    ".nuxt",
    ".parcel-cache",
    ".turbo",
    ".vite",
    "tsconfig.tsbuildinfo",
];

/// Whether an ignored path is a cache. `exists` tells of a file.
pub(in crate::committer) fn is_cache(path: &Path, exists: impl Fn(&Path) -> bool) -> bool {
    // uv tags its environments, but what is installed there is no cache.
    NAMES.iter().any(|name| path.ends_with(name))
        || (exists(&path.join("CACHEDIR.TAG")) && !exists(&path.join("pyvenv.cfg")))
}

/// Whether a path in the home, or in an image's root, is one that nothing else depends on. The rest of a root is a whole: a
/// package's files without its entry in the database would break it.
pub(super) fn is_dispensable(path: &Path) -> bool {
    const IN_ROOT: [&str; 7] = ["root", "run", "tmp", "var/cache", "var/lib/apt/lists", "var/log", "var/tmp"];
    let inner = path.iter().skip(1).collect::<PathBuf>();
    !is_in_image(path)
        || IN_ROOT.iter().any(|it| inner.starts_with(it))
        || inner.ancestors().any(|it| is_cache(it, |_| false))
}

/// A function that gives the cache in which a path lies, in any of these trees.
pub(in crate::committer) fn finder<'a>(
    trees: &'a [&Root],
    ignore: &'a Ignore,
) -> impl Fn(&Path) -> Option<PathBuf> + 'a {
    let known = Mutex::new(HashMap::new());
    let is_ignored_cache = move |path: &Path| {
        *lock(&known).entry(path.to_owned()).or_insert_with(|| {
            // Some ignore all that they hold, and not themselves.
            let is_ignored = || ignore.top(&path.join("CACHEDIR.TAG"), false).is_some();
            is_cache(path, |file| trees.iter().any(|it| it.stat(file).is_ok())) && is_ignored()
        })
    };
    move |path| {
        let whole = path.ancestors().filter(|it| it.parent().is_some() && is_ignored_cache(it)).last();
        // A project may ignore only the files in one, as with `*.pyc`.
        let is_part =
            || path.ancestors().any(|it| is_cache(it, |_| false)) && ignore.top(path, false).is_some();
        whole.or_else(|| is_part().then_some(path)).map(PathBuf::from)
    }
}

/// When something was last built in the workspace: the newest mtime of its ignored files and directories. Inside an
/// ignored tree only directories count.
pub(in crate::committer) fn last_built_ns(workspace: &Root) -> i64 {
    let (ignore, mut newest, mut ahead) = (ignored_in(workspace), i64::MIN, vec![(PathBuf::new(), false)]);
    while let Some((path, within)) = ahead.pop().filter(|_| ahead.len() < dir::MAX_NAMES) {
        let Ok(Some(opened)) = open_dir(workspace, &path) else { continue };
        let _ = dir::for_each(&opened, |name, kind| {
            let is_dir = dir::is_dir(&opened, name, kind);
            if name != GIT && (is_dir || !within) {
                let path = path.join(name);
                let is_ignored = within || ignore.ignores(&path, is_dir);
                if is_ignored && let Ok(meta) = Meta::at(&opened, name) {
                    newest = newest.max(meta.modified_ns);
                }
                ahead.extend(is_dir.then_some((path, is_ignored)));
            }
            Ok(())
        });
    }
    newest
}
