//! Checks that libgit2 sees a repository exactly as git does. Any feature that is not known to be harmless fails the
//! check.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use execd_tree::path::as_path;
use git2::{ConfigLevel, Index, Repository, RepositoryOpenFlags};

/// libgit2 might be wrong here, or it failed. Either way git runs instead, and reports any error.
pub(super) struct Declined;

pub(super) type Attempt<T> = Result<T, Declined>;

impl<E: std::error::Error> From<E> for Declined {
    fn from(_: E) -> Self {
        Self
    }
}

pub(super) fn require(holds: bool) -> Attempt<()> {
    holds.then_some(()).ok_or(Declined)
}

/// Opens the repository in the current directory, and looks no further.
pub(super) fn open() -> Attempt<Repository> {
    require(env::vars_os().all(|(name, _)| harmless_variable(&name.to_string_lossy())))?;
    require(fs::symlink_metadata(".git")?.is_dir())?;
    // A `commondir` of `./` is the placeholder that a cell mounts, and has no effect.
    absent(".git/commondir".as_ref()).or_else(|_| require(fs::read(".git/commondir")? == b"./\n"))?;
    for unusual in ["shallow", "info/grafts", "info/attributes", "info/sparse-checkout"] {
        absent(&Path::new(".git").join(unusual))?;
    }
    // The environment names the configuration files, as it does for git.
    let repo =
        Repository::open_ext(".", RepositoryOpenFlags::NO_SEARCH | RepositoryOpenFlags::FROM_ENV, [""; 0])?;
    let config = repo.config()?;
    let mut settings = config.entries(None)?;
    while let Some(setting) = settings.next().transpose()? {
        // Git does not read the XDG config when GIT_CONFIG_GLOBAL is set, but libgit2 always does.
        require(setting.level() != ConfigLevel::XDG)?;
        let value = if setting.has_value() { setting.value() } else { Some("true") };
        require(harmless_setting(setting.name().ok_or(Declined)?, value.ok_or(Declined)?))?;
    }
    require(repo.references_glob("refs/replace/*")?.next().is_none())?;
    drop(settings);
    Ok(repo)
}

fn harmless_variable(name: &str) -> bool {
    let Some(name) = name.strip_prefix("GIT_") else { return true };
    let prefixes = ["AUTHOR_", "CONFIG_GLOBAL", "CONFIG_SYSTEM", "COMMITTER_", "SSH", "SSL_"];
    let names = ["CEILING_DIRECTORIES", "OPTIONAL_LOCKS", "TERMINAL_PROMPT", "ASKPASS", "PAGER"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
        || names.contains(&name)
        || name.ends_with("EDITOR")
}

fn harmless_setting(name: &str, value: &str) -> bool {
    match name.split_once('.').unwrap_or_default() {
        ("core", "repositoryformatversion") => value == "0",
        ("core", "filemode" | "symlinks") => value == "true",
        ("core", "bare" | "autocrlf" | "ignorecase") => value == "false",
        ("core", key) => ["logallrefupdates", "editor", "pager", "hookspath", "sshcommand"].contains(&key),
        // A filter needs an attribute to take effect, and attributes are looked for by themselves.
        (section, _) => "user remote branch alias color init pull push fetch merge rebase commit tag gc \
            maintenance advice credential http url safe include filter lfs gpg rerere help"
            .split_whitespace()
            .any(|harmless| harmless == section),
    }
}

/// The index, if it has no conflict, submodule or entry that git treats specially.
pub(super) fn index(repo: &Repository) -> Attempt<Index> {
    const STAGE_AND_ASSUME_UNCHANGED: u16 = 0xb000;
    const SKIP_WORKTREE_AND_INTENT_TO_ADD: u16 = 0x6000;
    let index = repo.index()?;
    let mut paths = Vec::new();
    for entry in index.iter() {
        require(entry.flags & STAGE_AND_ASSUME_UNCHANGED == 0)?;
        require(entry.flags_extended & SKIP_WORKTREE_AND_INTENT_TO_ADD == 0)?;
        require(matches!(entry.mode, 0o100644 | 0o100755 | 0o120000))?;
        require(!entry.path.ends_with(b".gitattributes"))?;
        paths.push(entry.path);
    }
    absent(Path::new("/etc/gitattributes"))?;
    absent(&user_file("attributes"))?;
    directories(paths.iter().map(Vec::as_slice)).try_for_each(|dir| absent(&dir.join(".gitattributes")))?;
    Ok(index)
}

/// Requires that the ignore rules for these paths are simple, and that none is in another repository.
pub(super) fn ignore_rules<'a>(paths: impl Iterator<Item = &'a [u8]>) -> Attempt<()> {
    simple_rules(Path::new(".git/info/exclude"))?;
    simple_rules(&user_file("ignore"))?;
    directories(paths).try_for_each(|dir| {
        simple_rules(&dir.join(".gitignore"))?;
        if dir.as_os_str().is_empty() { Ok(()) } else { absent(&dir.join(".git")) }
    })
}

/// Requires an ignore file without negations, blanks or escapes. libgit2 drops a negation that undoes a rule in another
/// file, and treats the other two differently from git.
fn simple_rules(file: &Path) -> Attempt<()> {
    if absent(file).is_ok() {
        return Ok(());
    }
    let about = fs::symlink_metadata(file)?;
    require(about.is_file() && about.len() < 1 << 20)?;
    let simple =
        |line: &str| !line.starts_with('!') && line.bytes().all(|it| it.is_ascii_graphic() && it != b'\\');
    require(fs::read_to_string(file)?.split('\n').all(|line| line.starts_with('#') || simple(line)))
}

/// The root, and each directory that one of these paths is in.
fn directories<'a>(paths: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = &'a Path> {
    let mut found = BTreeSet::from([&b""[..]]);
    for path in paths {
        let _ = memchr::memrchr_iter(b'/', path).all(|slash| found.insert(&path[..slash]));
    }
    found.into_iter().map(as_path)
}

fn user_file(name: &str) -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".config");
    let named = env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty());
    named.map_or_else(home, PathBuf::from).join("git").join(name)
}

pub(super) fn absent(path: &Path) -> Attempt<()> {
    require(fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound))
}
