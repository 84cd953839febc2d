//! Which changes could make the owner's own tools run code, outside any cell, without being asked to.

use std::path::{Path, PathBuf};

use execd_policy::settings::{self, PACKAGES};
use execd_proto::FileKind;
use execd_tree::path::{as_path, locate};
use execd_tree::{Follow, Root};

const HOOK: &str = "git runs it as a hook";
const CONFIG: &str = "git's configuration can name programs to run";
const POINTER: &str = "it tells git where a repository's files are";
const REPOSITORY: &str = "it makes a repository, whose hooks and configuration git would follow";
const TODO: &str = "git runs its commands when a rebase continues";
const SHELL: &str = "a shell may run it on entering the directory";
const EDITOR: &str = "an editor may run what it names on opening the directory";
const AGENT: &str = "a coding agent may run what it names";
const LINKED: &str = "a hook or a setting leads to it";

/// Each name is sensitive in any directory, as is everything beneath it.
const TOOL_FILES: &[(&str, &[&str])] = &[
    (AGENT, settings::AGENTS),
    (
        AGENT,
        &[".agents", ".github/hooks", ".github/copilot", ".clinerules", ".kilocode", ".junie", ".factory"],
    ),
    (EDITOR, settings::EDITORS),
    (
        EDITOR,
        &[".devcontainer.json", ".dir-locals.el", ".dir-locals-2.el", ".run", ".fleet", ".theia", ".vim"],
    ),
    (EDITOR, &[".exrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".vimrc", ".lvimrc"]),
    (
        HOOK,
        &[".husky", ".githooks", ".pre-commit-config.yaml", ".pre-commit-config.yml", "prek.toml", "hk.pkl"],
    ),
    (HOOK, &[".overcommit.yml", ".git-hooks", ".simple-git-hooks.*", "simple-git-hooks.*", ".huskyrc*"]),
    (HOOK, &["lefthook.*", "lefthook-local.*", ".lefthook*", ".config/lefthook*", ".lintstagedrc*"]),
    (CONFIG, &[".gitmodules", ".gitconfig", ".lfsconfig"]),
    (
        SHELL,
        &[".envrc", ".envrc.local", ".direnv", ".autoenv*", ".mise", ".mise.*", "mise.*", ".config/mise*"],
    ),
    (SHELL, &["mise/config.*", "mise/conf.d", ".rtx.toml", ".rvmrc"]),
    (SHELL, &[".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile"]),
];

/// The suffixes that a `*` in [`TOOL_FILES`] matches, besides none. So `lefthook.md` is an ordinary file.
const FORMATS: [&str; 11] =
    ["yml", "yaml", "toml", "json", "jsonc", "js", "cjs", "mjs", "sh", "zsh", "-local"];

/// The sensitive names in a git directory.
const GIT_FILES: &[(&str, &[&str])] = &[
    (HOOK, &["hooks"]),
    (CONFIG, &["config", "config.worktree", "info/attributes"]),
    (POINTER, &["commondir", "gitdir", "objects/info/alternates", "objects/info/http-alternates"]),
    (TODO, &["rebase-merge/git-rebase-todo"]),
];

/// Git's hooks. They are sensitive in any directory whose name contains `hook`, since a config file that is not read
/// here may set `core.hooksPath` to it.
pub const HOOK_NAMES: &str = "applypatch-msg commit-msg post-applypatch post-checkout post-commit post-index-change \
    post-merge post-rewrite pre-applypatch pre-auto-gc pre-commit pre-merge-commit pre-push pre-rebase \
    prepare-commit-msg reference-transaction";

/// Where a cell has its copy of the owner's git settings. No command can write there.
pub const GIT_SETTINGS: &str = "/.execd/git";

const MAX_CONFIG: u64 = 1 << 20;
const MAX_LINKED: usize = 256;

/// The paths that are sensitive only in this workspace, because its hooks or settings lead there.
#[derive(Default, PartialEq)]
pub(crate) struct Triggers(pub Vec<PathBuf>);

/// What is known of one change.
pub(crate) struct Evidence<'a> {
    pub path: &'a Path,
    /// `None` if it is deleted.
    pub new: Option<FileKind>,
    pub was_dir: bool,
    /// Whether either side has a path.
    pub exists: &'a dyn Fn(&Path) -> bool,
}

impl Triggers {
    /// Adds the scripts that the owner's global git config names.
    pub fn with_global_config(mut self, base: &Root, top: &Path) -> Self {
        self.0.extend(owners_configs().iter().flat_map(|text| scripts(text, base, top)));
        self
    }

    /// Reads the repository's config and hooks in `base`, a workspace whose absolute path is `top`.
    pub fn read(base: &Root, top: &Path) -> Self {
        let mut named: Vec<PathBuf> = vec![".git/hooks".into()];
        let worktrees = base.children(".git/worktrees".as_ref()).unwrap_or_default();
        let mut configs: Vec<_> =
            worktrees.iter().take(MAX_LINKED).map(|it| it.join("config.worktree")).collect();
        configs.extend([".git/config", ".git/config.worktree"].map(PathBuf::from));
        while let Some(config) = configs.pop().filter(|_| named.len() < MAX_LINKED) {
            let text = base.read(&config, MAX_CONFIG).unwrap_or_default();
            for (is_include, value) in configured_paths(&text) {
                let from = config.parent().filter(|_| is_include).unwrap_or("".as_ref());
                let Some(path) = locate(top, &from.join(value)) else { continue };
                configs.extend(is_include.then(|| path.clone()));
                named.push(path);
            }
            named.extend(scripts(&text, base, top));
        }
        let hooks: Vec<_> =
            named.iter().flat_map(|dir| base.children(dir).unwrap_or_default()).take(MAX_LINKED).collect();
        let tools = TOOL_FILES.iter().flat_map(|(_, names)| *names).map(PathBuf::from);
        let in_settings = settings::names().flat_map(|dir| base.children(dir.as_ref()).unwrap_or_default());
        let tools = tools.chain(in_settings.take(MAX_LINKED));
        let target = |path: PathBuf| match base.resolve(&path, Follow::All) {
            Ok(target) => Some(target.path).filter(|target| *target != path),
            // A symlink to an absolute path may still lead into the workspace.
            Err(_) => locate(top, &path.with_file_name(as_path(&base.read_link(&path).ok()?))),
        };
        let linked: Vec<_> = named.iter().cloned().chain(hooks).chain(tools).filter_map(target).collect();
        Self(named.into_iter().skip(1).chain(linked).collect())
    }

    /// Whether a trigger is directly in `dir`, is `dir`, or is one of its ancestors.
    pub fn affects(&self, dir: &Path) -> bool {
        self.0.iter().any(|it| dir.starts_with(it) || it.parent() == Some(dir))
    }

    /// Why a change is sensitive, if it is.
    pub fn why(&self, change: &Evidence) -> Option<&'static str> {
        // Some file systems ignore case.
        let lower = change.path.to_string_lossy().to_ascii_lowercase();
        let names: Vec<_> = lower.split('/').collect();
        let is_link = change.new == Some(FileKind::Symlink);
        let git = names.iter().rposition(|name| *name == ".git");
        let inside = git.map(|git| &names[git + 1..]);
        match (change.new, inside) {
            // A deletion runs nothing, but deleting a hook or a config turns off the repository's checks.
            (None, Some(inside)) if git == Some(0) && !change.was_dir => return git_file(inside, false),
            (None, _) => return None,
            (Some(FileKind::Directory), Some([])) if !change.was_dir => return Some(REPOSITORY),
            (Some(FileKind::Directory), _) => return None,
            (_, Some([])) => return Some(POINTER),
            (_, Some(_)) if is_link => return Some(git_file(inside?, true).unwrap_or(POINTER)),
            _ => {}
        }
        let leads_to = |it: &PathBuf| match it.as_os_str().is_empty() {
            true => names.len() == 1,
            false => change.path.starts_with(it) || (is_link && it.starts_with(change.path)),
        };
        let by_name = match inside {
            Some(inside) => git_file(inside, false),
            None => tool_file(&names, is_link).or_else(|| bare_repository(change, &names)),
        };
        by_name.or_else(|| self.0.iter().any(leads_to).then_some(LINKED))
    }
}

/// A cheap filter for directory walks. A path can be sensitive only if one of its names passes this, if it lies beside
/// or beneath a `HEAD`, or if [`Triggers::affects`] its directory.
pub(crate) fn is_suspect(name: &[u8]) -> bool {
    let starts = |start: &[u8]| name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start));
    [&b"."[..], b"mise", b"opencode", b"prek", b"hk."].into_iter().any(starts)
        || name.windows(4).any(|it| it.eq_ignore_ascii_case(b"hook"))
        || name.last_chunk::<15>().is_some_and(|it| it.eq_ignore_ascii_case(b".code-workspace"))
}

/// Whether `name` matches one component of a pattern in the tables.
fn fits(wanted: &str, name: &str) -> bool {
    let Some(stem) = wanted.strip_suffix('*') else { return wanted == name };
    let format = name.strip_prefix(stem).map(|rest| rest.rsplit('.').next().unwrap_or(rest));
    format.is_some_and(|it| it.is_empty() || FORMATS.contains(&it))
}

/// The reason that a table gives for the path made of `names`. A symlink matches every pattern that lies beneath it.
fn find(table: &[(&'static str, &[&str])], names: &[&str], is_link: bool) -> Option<&'static str> {
    let matches = |pattern: &&str| {
        pattern.as_bytes().first() == names[0].as_bytes().first()
            && pattern.split('/').zip(names).all(|(wanted, name)| fits(wanted, name))
            && (is_link || pattern.split('/').count() <= names.len())
    };
    table.iter().find(|(_, patterns)| !names.is_empty() && patterns.iter().any(matches)).map(|(why, _)| *why)
}

fn git_file(inside: &[&str], is_link: bool) -> Option<&'static str> {
    // A submodule's name can have any number of parts.
    let starts = if matches!(inside, ["modules" | "worktrees", ..]) { 2..inside.len() } else { 0..1 };
    let is_sample = matches!(inside, [.., "hooks", name] if name.ends_with(".sample"));
    starts.filter(|_| !is_sample).find_map(|start| find(GIT_FILES, &inside[start..], is_link))
}

fn tool_file(names: &[&str], is_link: bool) -> Option<&'static str> {
    let own = names.iter().take_while(|name| !PACKAGES.contains(name)).count();
    let is_project = own == names.len() && names[own - 1].ends_with(".code-workspace");
    let is_hook = own == names.len()
        && matches!(names, [.., dir, name] if dir.contains("hook") && HOOK_NAMES.split(' ').any(|it| it == *name));
    let listed = (0..own).find_map(|start| find(TOOL_FILES, &names[start..], is_link));
    listed.or(is_project.then_some(EDITOR)).or(is_hook.then_some(HOOK))
}

/// Git takes any directory with a `HEAD` and a few more names for a repository.
fn bare_repository(change: &Evidence, names: &[&str]) -> Option<&'static str> {
    let has = |depth, name| (change.exists)(&change.path.iter().take(depth).collect::<PathBuf>().join(name));
    let last = names.len() - 1;
    if names[last] == "head" && ["config", "commondir", "hooks"].into_iter().any(|name| has(last, name)) {
        return Some(REPOSITORY);
    }
    let is_link = change.new == Some(FileKind::Symlink);
    (0..=last).find_map(|depth| git_file(&names[depth..], is_link).filter(|_| has(depth, "HEAD")))
}

/// The values of `hooksPath`, `fsmonitor` and `path` in a git config, each with whether it is an include (`path`).
/// Sections are ignored, which can only find too many.
fn configured_paths(config: &[u8]) -> impl Iterator<Item = (bool, &Path)> {
    config.split(|byte| *byte == b'\n').filter_map(|line| {
        let (key, value) = line.split_at(memchr::memchr(b'=', line)?);
        let key = key.rsplit(|byte| *byte == b']').next()?.trim_ascii().to_ascii_lowercase();
        let value = match value[1..].trim_ascii() {
            [b'"', quoted @ ..] => quoted.split(|byte| *byte == b'"').next()?,
            plain => plain.split(|byte| b"#;".contains(byte)).next()?.trim_ascii(),
        };
        let names_path = matches!(&key[..], b"hookspath" | b"fsmonitor" | b"path") && !value.is_empty();
        names_path.then(|| (key == b"path", as_path(value)))
    })
}

/// The text of each of the owner's config files, as the cell has them.
fn owners_configs() -> Vec<Vec<u8>> {
    let (mut files, mut texts) = (vec![Path::new(GIT_SETTINGS).join("config")], Vec::new());
    while let Some(file) = files.get(texts.len()).filter(|_| texts.len() < MAX_LINKED) {
        let text = std::fs::read(file).unwrap_or_default();
        for (_, path) in configured_paths(&text).filter(|(is_include, _)| *is_include) {
            if path.parent() == Some(GIT_SETTINGS.as_ref()) && !files.iter().any(|it| it == path) {
                files.push(path.into());
            }
        }
        texts.push(text);
    }
    texts
}

/// The files in `base` that a git configuration's commands name, whether or not they exist.
fn scripts(config: &[u8], base: &Root, top: &Path) -> Vec<PathBuf> {
    let config = String::from_utf8_lossy(config);
    let found = configured_commands(&config).flat_map(command_words).filter_map(|word| {
        let path = locate(top, word.as_ref())?;
        let found = base.look(&path).ok().flatten();
        found.map_or(looks_like_path(word), |it| !it.is_dir()).then_some(path)
    });
    found.take(MAX_LINKED).collect()
}

/// The commands that a git config makes git run implicitly. Sections are ignored, which can only find too many.
fn configured_commands(config: &str) -> impl Iterator<Item = &str> {
    const KEYS: [&str; 8] =
        ["clean", "smudge", "process", "textconv", "command", "external", "driver", "fsmonitor"];
    config.lines().filter_map(|line| {
        let (key, value) = line.split_once('=')?;
        let key = key.rsplit(']').next()?.trim();
        KEYS.iter().any(|it| key.eq_ignore_ascii_case(it)).then_some(value)
    })
}

/// The words of a shell command, and each quoted part of it as a whole.
pub fn command_words(command: &str) -> impl Iterator<Item = &str> {
    let words = command.split(|it: char| it.is_whitespace() || "\"'`;&|<>()".contains(it));
    let quoted = command.split(['"', '\'']).skip(1).filter(|it| it.contains(' ') && !it.starts_with(' '));
    let quoted = quoted.filter(|it| it.split(' ').next().is_some_and(|first| first.contains('/')));
    // A config file has a backslash before each quote.
    words.chain(quoted).map(|it| it.trim_end_matches('\\')).filter(|it| !it.is_empty())
}

/// Whether a word of a command looks like a file's path, even if no such file exists.
pub fn looks_like_path(word: &str) -> bool {
    let scripts = [".sh", ".bash", ".py", ".pl", ".rb", ".js", ".mjs", ".awk", ".sed"];
    let is_script = scripts.iter().any(|it| word.ends_with(it));
    let is_plain =
        word.chars().all(|it| it.is_alphanumeric() || "/._-+@".contains(it) || (it == ' ' && is_script));
    let is_for_sed = word.starts_with("s/") && word.matches('/').count() == 3 && !is_script;
    (is_script || word.contains('/'))
        && is_plain
        && !is_for_sed
        && !word.starts_with('-')
        && !word.ends_with(['/', '.'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_suspects_every_name_in_the_table() {
        for path in TOOL_FILES.iter().flat_map(|(_, paths)| *paths) {
            assert!(is_suspect(path.split(['/', '*']).next().unwrap().as_bytes()), "{path}");
        }
    }
}
