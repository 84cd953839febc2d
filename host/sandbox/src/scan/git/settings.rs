//! The owner's git settings, copied for a cell without their credentials.
//!
//! Each config file is copied by itself, and an include keeps its condition. So it is the cell's git that decides
//! which apply, for the repository and the branch that it is in at that moment. Together they are its system-wide
//! config, below a repository's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_policy::plan::{GIT_LOGINS, SECRETS};
use execd_policy::{CellPath, HostPath, settings, toolchains};
use serde::{Deserialize, Serialize};

use super::config::{self, Setting};
use super::{conditions, keys};
use crate::placeholders::open_setting;
use crate::scan::file_tree::{Entries, Node};
use crate::scan::{Reader, credentials, quote, read_small};

/// The file that includes the others.
pub const CONFIG: &str = "config";
/// What commands in an image read in its place.
pub const IMAGE_CONFIG: &str = "in-image";

/// Of all that is copied.
const MAX_BYTES: usize = 8 << 20;
const MAX_CONFIGS: usize = 256;
const MAX_DEPTH: usize = 8;
const MAX_INDEX: usize = 256 << 20;
/// The hidden paths that git passes over. They must fit a command line.
const MAX_HIDDEN: usize = 256;

const FILES: &[&str] = &[
    "blame.ignorerevsfile",
    "commit.template",
    "core.attributesfile",
    "diff.orderfile",
    "format.signaturefile",
    "fsck.skiplist",
    "gpg.ssh.allowedsignersfile",
    "gpg.ssh.revocationfile",
    "mailmap.file",
];
const SIGNERS: [(&str, &str); 3] =
    [("gpg.program", "gpg"), ("gpg.x509.program", "gpgsm"), ("gpg.ssh.program", "ssh-keygen")];

#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    /// What the directory of settings is to hold.
    pub files: Entries,
    /// The system's files that hold a credential, each with what commands are to find in it.
    pub redacted: Vec<(HostPath, Vec<u8>)>,
    /// The hooks that the repository's own config names, where the cell cannot see them.
    pub unseen_hooks: Vec<CellPath>,
    /// The files of CAs that the owner's configs name.
    pub ca_files: Vec<String>,
    pub notes: Vec<String>,
}

/// Who could have written a config file.
#[derive(Clone, Copy, PartialEq)]
enum Author {
    Owner,
    /// As in a checkout of dotfiles. It could name any file of the owner's.
    Command,
}

pub struct Copier<'a, 'v> {
    reader: &'a mut Reader<'v>,
    /// Where commands find the copies.
    dir: &'a Path,
    /// The workspace's git directory.
    repository: Option<PathBuf>,
    files: BTreeMap<OsString, Node>,
    bytes: usize,
    filters: BTreeSet<Vec<u8>>,
    done: Settings,
    /// Each config file that was looked for, with what it says.
    pub sources: Vec<(PathBuf, Vec<Setting>)>,
}

impl<'a, 'v> Copier<'a, 'v> {
    pub fn new(reader: &'a mut Reader<'v>, dir: &'a Path) -> Self {
        let (files, filters, done, sources) = Default::default();
        Self { reader, dir, repository: None, files, bytes: 0, filters, done, sources }
    }

    /// `repository` is the workspace's git directory, with the settings of its own config. `checkout` is the
    /// workspace's own part of that.
    pub fn copy(&mut self, repository: Option<(&Path, &[Setting])>, checkout: Option<&Path>) -> Settings {
        self.repository = repository.map(|(dir, _)| dir.into());
        let policy = self.reader.policy;
        let variable = |name| policy.env.get(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let xdg = variable("XDG_CONFIG_HOME").unwrap_or_else(|| policy.home.join(".config")).join("git");
        let global = variable("GIT_CONFIG_GLOBAL")
            .map_or_else(|| vec![xdg.join("config"), policy.home.join(".gitconfig")], |file| vec![file]);
        let mut includes = Vec::new();
        for file in config::system_configs(self.reader).into_iter().chain(global) {
            includes
                .extend(self.config(&file, Author::Owner).and_then(|it| Setting::new("include.path", it)));
        }
        includes.extend(repository.and_then(|(dir, own)| self.included_from_outside(dir, own)));
        includes.extend(checkout.and_then(|dir| self.monitor(dir)).unwrap_or_default());
        self.done.unseen_hooks = repository.and_then(|(_, own)| self.unseen_hooks(own)).unwrap_or_default();

        let mut all = Vec::new();
        let ignore_file = self.ignore_file(&xdg.join("ignore"));
        all.extend(ignore_file.and_then(|it| Setting::new("core.excludesfile", it)));
        all.extend(self.file(&xdg.join("attributes")).and_then(|it| Setting::new("core.attributesfile", it)));
        for (key, program) in SIGNERS {
            all.extend(Setting::new(key, self.signer(key, program.as_ref())));
        }
        // A filter's program may be missing here, and git passes over one that fails unless it is required.
        let pass_through = [("filter.clean", "cat"), ("filter.smudge", "cat"), ("filter.required", "true")];
        for filter in std::mem::take(&mut self.filters) {
            let settings = pass_through.iter().filter_map(|(key, value)| Setting::new(key, value));
            all.extend(settings.map(|it| Setting { subsection: Some(filter.clone()), ..it }));
        }
        all.extend(includes);
        // Only a cell with secrets has it, and git passes over an include that is missing.
        all.extend(Setting::new("include.path", Path::new(SECRETS).join(GIT_LOGINS)));
        // Last, so that it is written after all that it names.
        let config = (CONFIG.into(), Node::File(config::write(&all)));
        let in_image = policy.image.as_ref().map(|image| {
            // The owner's settings are for their own checkouts.
            let ours =
                if image.own_directory { Path::new(SECRETS).join(GIT_LOGINS) } else { self.dir.join(CONFIG) };
            let both =
                ["/etc/gitconfig".into(), ours].into_iter().filter_map(|it| Setting::new("include.path", it));
            (IMAGE_CONFIG.into(), Node::File(config::write(&Vec::from_iter(both))))
        });
        let files = std::mem::take(&mut self.files).into_iter().chain([config]).chain(in_image).collect();
        Settings { files, ..std::mem::take(&mut self.done) }
    }

    /// Copies a config file, and gives the copy's path.
    fn config(&mut self, file: &Path, named_by: Author) -> Option<PathBuf> {
        let name = name_for("config", file);
        // A file that includes itself does so in the cell too, where git reports it.
        if self.files.contains_key(&name) {
            return Some(self.dir.join(name));
        }
        if self.sources.len() == MAX_CONFIGS {
            return Some(self.unreadable(name, file));
        }
        let index = self.sources.len();
        self.sources.push((file.into(), Vec::new()));
        let real = self.reader.watch(file).filter(|real| real.is_file())?;
        let author = if self.reader.is_writable(&real) { Author::Command } else { named_by };
        self.files.insert(name.clone(), Node::Real);
        let parsed = read_small(&real).filter(|text| self.fits(text)).and_then(|text| config::parse(&text));
        let Some(settings) = parsed else { return Some(self.unreadable(name, file)) };
        let is_systems = self.reader.policy.system().iter().any(|dir| real.starts_with(dir));
        if is_systems && author == Author::Owner && settings.iter().any(keys::is_secret) {
            self.done.redacted.push((real.into(), without_credentials(&settings)));
        }
        let in_cell = self.with_conditions(settings.clone(), file);
        let carried = in_cell.iter().filter_map(keys::carried);
        let carried: Vec<_> = carried.filter_map(|it| self.setting(it, file, author)).collect();
        self.sources[index].1 = settings;
        Some(self.keep(name, Node::File(config::write(&carried))))
    }

    /// A copy with a syntax error, so that git stops and does not commit with other settings than the owner's.
    fn unreadable(&mut self, name: OsString, file: &Path) -> PathBuf {
        let note = format!("Git will fail, as {file:?} cannot be read as its config.");
        if self.done.notes.is_empty() {
            self.done.notes.push(note.clone());
        }
        self.keep(name, Node::File(format!("{note}\n").into()))
    }

    /// Makes up for what a repository's config includes from where the cell cannot see.
    fn included_from_outside(&mut self, git_dir: &Path, own: &[Setting]) -> Option<Setting> {
        let (file, mut found) = (git_dir.join("config"), Vec::new());
        for include in own.iter().filter(|it| it.is_include()) {
            let Some(path) = include.path(&self.reader.policy.home).map(|it| git_dir.join(it)) else {
                continue;
            };
            let Some(real) = self.reader.watch(&path) else { continue };
            let is_a_repositorys = real.iter().any(|name| name.as_bytes().ends_with(b".git"));
            if !self.reader.is_shown(&real) && !is_a_repositorys {
                let copy = self.config(&path, Author::Command);
                found.extend(copy.map(|copy| include.with(copy)));
            }
        }
        found.first()?;
        let found = self.with_conditions(found, &file);
        let copy = self.keep(name_for("includes", &file), Node::File(config::write(&found)));
        // The second is for its linked worktrees.
        let both =
            ["", "/worktrees/*"].map(|rest| conditions::only_in(git_dir, rest, &copy, self.reader)).concat();
        let includes = self.keep(name_for("repository", &file), Node::File(config::write(&both)));
        Setting::new("include.path", includes)
    }

    /// Gives git a file system monitor if it tracks hidden files. That names every other file as changed, so git
    /// passes over just those, once execd has marked them.
    fn monitor(&mut self, git_dir: &Path) -> Option<Vec<Setting>> {
        let path_rules = self.reader.policy.path_rules().ok().filter(|it| it.hides_any())?;
        let index = crate::path::read_at(rustix::fs::CWD, git_dir.join("index"), MAX_INDEX)?;
        let hidden = execd::hidden_in_index(&index, &path_rules, MAX_HIDDEN);
        hidden.first()?;
        let mut script = include_str!("fsmonitor.sh")
            .replace("TOKEN", execd::FSMONITOR_TOKEN)
            .trim_end()
            .as_bytes()
            .to_vec();
        hidden
            .iter()
            .for_each(|it| script.extend([b" ':(top,literal,exclude)'", &*quote(it.as_os_str())].concat()));
        let hook = self.keep("fsmonitor".into(), Node::Program(script));
        let settings = [Setting::new("core.fsmonitor", hook)?, Setting::new("core.untrackedcache", "false")?];
        let file = self.keep("hidden-files".into(), Node::File(config::write(&settings)));
        Some(conditions::only_in(git_dir, "", &file, self.reader))
    }

    /// The executable hooks under a `core.hooksPath` that the cell does not show. They are not copied, since
    /// a command may have written the config that names them.
    fn unseen_hooks(&mut self, own: &[Setting]) -> Option<Vec<CellPath>> {
        let policy = self.reader.policy;
        let named = own.iter().rfind(|it| it.key() == "core.hookspath")?.path(&policy.home)?;
        let dir = self.reader.watch(&policy.root.join(named)).filter(|real| !self.reader.is_shown(real))?;
        let hooks = execd::committer::HOOK_NAMES.split_whitespace().map(|name| dir.join(name));
        let is_executable = |hook: &PathBuf| hook.metadata().is_ok_and(|it| it.mode() & 0o111 != 0);
        Some(hooks.filter(is_executable).map(CellPath::from).collect())
    }

    /// One setting of `file`, with any path in it changed to that of a copy.
    fn setting(&mut self, setting: Setting, file: &Path, author: Author) -> Option<Setting> {
        if setting.section == "filter" {
            self.filters.extend(setting.subsection.clone());
        }
        let key = setting.key();
        let Some(path) = setting.path(&self.reader.policy.home) else { return Some(setting) };
        if setting.is_include() {
            let path = file.with_file_name("").join(path);
            let may_read = author == Author::Owner
                || self.reader.watch(&path).is_some_and(|it| self.reader.is_writable(&it));
            let copy = may_read.then(|| self.config(&path, author))??;
            return Some(setting.with(copy));
        }
        if setting.section == "gpg" && setting.name == "program" {
            return Some(setting.with(self.signer(&key, path.as_os_str())));
        }
        let copy: fn(&mut Self, &Path) -> Option<PathBuf> = match &*key {
            _ if path.is_relative() => return Some(setting),
            "user.signingkey" => {
                return Some(self.public_key(&path).map_or(setting.clone(), |it| setting.with(it)));
            }
            "core.excludesfile" => Self::ignore_file,
            "core.hookspath" | "init.templatedir" => Self::directory,
            _ if setting.name == "sslcainfo" => Self::certificates,
            key if FILES.contains(&key) => Self::file,
            _ => return Some(setting),
        };
        match author {
            Author::Owner => Some(setting.with(copy(self, &path).unwrap_or(path))),
            Author::Command => self.reader.is_shown(&path).then(|| setting.with(path)),
        }
    }

    /// The settings of `file`, with includes whose conditions mean in a copy what they did there.
    fn with_conditions(&mut self, settings: Vec<Setting>, file: &Path) -> Vec<Setting> {
        let each = |it: Setting| match it.is_include() {
            true => conditions::in_cell(&it, file, self.repository.as_deref(), self.reader),
            false => vec![it],
        };
        settings.into_iter().flat_map(each).collect()
    }

    fn file(&mut self, path: &Path) -> Option<PathBuf> {
        let content = self.reader.read(path).filter(|it| self.fits(it));
        if content.is_none() && path.is_file() && self.done.notes.is_empty() {
            self.done.notes.push(format!("Git's settings name {path:?}, which needs --allow-read."));
        }
        Some(self.keep(name_for("file", path), Node::File(content?)))
    }

    fn certificates(&mut self, path: &Path) -> Option<PathBuf> {
        self.done.ca_files.extend(self.reader.ca_file(path));
        let content =
            credentials::certificates(&self.reader.read(path)?).filter(|it| self.fits(it.as_ref()))?;
        Some(self.keep(name_for("certificates", path), Node::File(content.into())))
    }

    /// Adds hidden paths and placeholders, at which `git add -A` and `git clean` would fail.
    fn ignore_file(&mut self, path: &Path) -> Option<PathBuf> {
        let policy = self.reader.policy;
        let mut hidden = policy.path_rules().map(|it| it.ignore_file()).unwrap_or_default();
        let placeholders = settings::names().filter(|name| open_setting(&policy.root.join(name)).is_some());
        hidden.extend(placeholders.flat_map(|name| ["/", name, "/\n"]));
        if hidden.is_empty() {
            return self.file(path);
        }
        let owners = self.reader.read(path).filter(|it| self.fits(it)).unwrap_or_default();
        let rules =
            [hidden.as_bytes(), owners.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&owners)].concat();
        Some(self.keep(name_for("ignore", path), Node::File(rules)))
    }

    fn directory(&mut self, path: &Path) -> Option<PathBuf> {
        let real = self.reader.watch(path).filter(|real| real.is_dir())?;
        if self.reader.is_shown(&real) {
            return Some(real);
        }
        let copy =
            self.entries(&real, if toolchains::is_narrow(&real, self.reader.policy) { MAX_DEPTH } else { 0 });
        Some(self.keep(name_for("directory", path), copy))
    }

    /// Copies a directory. At depth 0 each program becomes a script that runs the real one, and the rest is left out.
    fn entries(&mut self, dir: &Path, depth: usize) -> Node {
        let names = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        // `.git` and `.env` are no hooks.
        let names: BTreeSet<_> = names.filter(|name| !name.as_bytes().starts_with(b".")).collect();
        let copies = names.into_iter().filter_map(|it| Some((it.clone(), self.entry(&dir.join(it), depth)?)));
        Node::Dir(copies.collect())
    }

    fn entry(&mut self, path: &Path, depth: usize) -> Option<Node> {
        let Some(real) = self.reader.watch(path).filter(|real| !self.reader.is_shown(real)) else {
            return Some(Node::Link(path.with_file_name("").join(path.read_link().ok()?).into()));
        };
        let found = real.metadata().ok()?;
        if found.is_dir() {
            let is_wanted =
                depth > 0 && toolchains::is_narrow(&real, self.reader.policy) && self.fits(&[0; 4096]);
            return is_wanted.then(|| self.entries(&real, depth - 1));
        }
        match (read_small(&real).filter(|it| depth > 0 && self.fits(it)), found.mode() & 0o111 != 0) {
            (Some(content), true) => Some(Node::Program(content)),
            // Git passes over a hook that is missing. This one fails until the real one is shown.
            (None, true) => {
                Some(Node::Program([b"#!/bin/sh\nexec ", &*quote(real.as_os_str()), b" \"$@\"\n"].concat()))
            }
            (Some(content), false) if path.ends_with("config") => {
                let settings = config::parse(&content)?;
                Some(Node::File(without_credentials(&settings)))
            }
            (content, false) => content.map(Node::File),
        }
    }

    /// An ssh key as git takes it for an agent to sign with. `path` may be the private half's.
    fn public_key(&mut self, path: &Path) -> Option<String> {
        let mut beside = path.as_os_str().to_owned();
        beside.push(".pub");
        [Path::new(&beside), path].into_iter().find_map(|path| {
            let text = String::from_utf8(self.reader.read(path)?).ok()?;
            let mut words = text.split_whitespace();
            let (kind, key) = (words.next()?, words.next()?);
            let is_public =
                ["ssh-", "ecdsa-", "sk-"].iter().any(|it| kind.starts_with(it)) && key.starts_with("AAAA");
            is_public.then(|| format!("key::{kind} {key}"))
        })
    }

    /// A program that runs `program`, and says how to let it sign if it cannot.
    fn signer(&mut self, key: &str, program: &OsStr) -> PathBuf {
        let hint = match key {
            "gpg.ssh.program" => include_str!("ssh-signing.txt"),
            _ => include_str!("gpg-signing.txt"),
        };
        let script = [
            b"#!/bin/sh\n",
            &*quote(program),
            b" \"$@\" && exit\nfailed=$?\nhint=",
            &quote(hint.as_ref()),
            // Git's own stderr comes first, since older ones throw gpg's away.
            br#"
case " $* " in *' -bsau '* | *' -Y sign '*)
    printf %s "$hint" 2>/dev/null >>/proc/$PPID/fd/2 || printf %s "$hint" >&2 ;;
esac
exit $failed
"#,
        ];
        self.keep(name_for(key, program.as_ref()), Node::Program(script.concat()))
    }

    fn fits(&mut self, content: &[u8]) -> bool {
        let fits = self.bytes + content.len() < MAX_BYTES;
        self.bytes += if fits { content.len() + 1 } else { 0 };
        fits
    }

    fn keep(&mut self, name: OsString, node: Node) -> PathBuf {
        let path = self.dir.join(&name);
        self.files.insert(name, node);
        path
    }
}

fn without_credentials(settings: &[Setting]) -> Vec<u8> {
    config::write(&Vec::from_iter(settings.iter().filter_map(keys::carried)))
}

/// A name that stays the same from one copy to the next, and that says in git's errors what it stands for.
fn name_for(used: &str, path: &Path) -> OsString {
    let hash = blake3::hash(&[used.as_bytes(), path.as_os_str().as_bytes()].concat()).to_hex();
    let name: String = path.file_name().unwrap_or_default().to_string_lossy().chars().take(32).collect();
    format!("{}-{name}", &hash[..12]).into()
}
