//! The owner's name, email and ignore file, so that commits made in the cell are what theirs would be. The rest
//! of their git config stays out: it may hold credentials.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{GIT_IGNORE, git};
use crate::cell::View;
use crate::place::{Place, Resolved};

const MAX_INCLUDE_DEPTH: usize = 10;

/// What the cell gets of the owner's git settings.
pub struct GitConfig {
    /// To be git's system-wide config. At that level a repository's own settings still win.
    pub config: String,
    /// To be the file that `config` names for ignore rules.
    pub ignore: Vec<u8>,
}

pub fn read(view: &View, granted: &[Place], git_dir: Option<&Path>) -> GitConfig {
    let variable = |name| view.env.get(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let xdg = variable("XDG_CONFIG_HOME").unwrap_or_else(|| view.home.join(".config"));
    let files = match variable("GIT_CONFIG_GLOBAL") {
        Some(file) => vec![file],
        None => vec![xdg.join("git/config"), view.home.join(".gitconfig")],
    };
    let changeable = view.writable_trees().chain(granted).collect();
    let mut reader = Reader {
        home: &view.home,
        changeable,
        git_dir,
        identity: BTreeMap::new(),
        ignore: xdg.join("git/ignore"),
    };
    files.iter().for_each(|file| drop(reader.read(file, 0)));

    let mut config = String::from("[include]\npath = /etc/gitconfig\n[user]\n");
    for (key, value) in reader.identity {
        config += &format!("{key} = {}\n", quote(&value));
    }
    // A command that could swap in a symlink would be shown any file of the owner's.
    let ignore = Resolved::of(&reader.ignore)
        .ok()
        .filter(|it| it.link_within(reader.changeable.iter().copied()).is_none());
    let ignore = ignore.and_then(|file| git::read_small(&file.real)).unwrap_or_default();
    // Or `git add -A` would stop at the first hidden file.
    let hidden = view.guards().map(|guards| guards.ignore_file()).unwrap_or_default();
    let ignore = [hidden.into_bytes(), ignore].concat();
    if !ignore.is_empty() {
        config += &format!("[core]\nexcludesFile = {GIT_IGNORE}\n");
    }
    GitConfig { config, ignore }
}

/// A value as git's config spells it.
pub fn quote(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"))
}

struct Reader<'a> {
    home: &'a Path,
    /// The trees that commands can write.
    changeable: Vec<&'a Place>,
    git_dir: Option<&'a Path>,
    identity: BTreeMap<String, String>,
    ignore: PathBuf,
}

impl Reader<'_> {
    /// Includes are followed here. libgit2 does not say which file a setting came from, and for a conditional one it
    /// would have to open the repository, outside the cell.
    fn read(&mut self, file: &Path, depth: usize) -> Result<(), git2::Error> {
        if depth > MAX_INCLUDE_DEPTH || !file.is_file() {
            return Ok(());
        }
        let is_owners = self.is_owners(file);
        git2::Config::open(file)?.entries(None)?.for_each(|entry| {
            let (Some(name), true) = (entry.name(), entry.has_value() && entry.include_depth() == 0) else {
                return;
            };
            let value = String::from_utf8_lossy(entry.value_bytes());
            if let Some(key @ ("name" | "email")) = name.strip_prefix("user.") {
                self.identity.insert(key.into(), value.into());
            } else if name == "core.excludesfile" && is_owners {
                self.ignore = self.expand(&value, file);
            } else if self.is_included(name, file) == Some(true) {
                let _ = self.read(&self.expand(&value, file), depth + 1);
            }
        })
    }

    /// A command that could write `file`, as in a checkout of dotfiles, could name any file of the owner's in it.
    fn is_owners(&self, file: &Path) -> bool {
        let mut trees = self.changeable.iter().copied();
        Resolved::of(file).is_ok_and(|it| {
            it.link_within(trees.clone()).is_none() && !trees.any(|tree| it.real.starts_with(tree))
        })
    }

    /// Whether the setting `name` is an include whose condition holds.
    fn is_included(&self, name: &str, file: &Path) -> Option<bool> {
        if name == "include.path" {
            return Some(true);
        }
        let condition = name.strip_prefix("includeif.")?.strip_suffix(".path")?;
        let (test @ ("gitdir" | "gitdir/i"), pattern) = condition.split_once(':')? else { return None };
        let anchored = ["/", "~/", "./"].iter().any(|start| pattern.starts_with(start));
        let mut glob =
            if anchored { self.expand(pattern, file).to_str()?.to_owned() } else { format!("**/{pattern}") };
        if glob.ends_with('/') {
            glob += "**";
        }
        let glob = globset::GlobBuilder::new(&glob)
            .literal_separator(true)
            .case_insensitive(test == "gitdir/i")
            .build();
        Some(glob.ok()?.compile_matcher().is_match(self.git_dir?))
    }

    fn expand(&self, path: &str, file: &Path) -> PathBuf {
        match path.strip_prefix("~/") {
            Some(rest) => self.home.join(rest),
            None => file.with_file_name("").join(path.strip_prefix("./").unwrap_or(path)),
        }
    }
}
