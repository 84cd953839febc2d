//! Lands a branch's work as a new git branch, and leaves the workspace's HEAD, index and files alone.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use execd_proto::text::show_line;
use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::Root;
use execd_tree::errors::{os_error, path_error};
use execd_tree::path::{as_path, show};
use memchr::memmem;

use super::refs::{Value, is_ref_name};
use super::scratch::{Answer, Scratch, failed};
use super::sides::Sides;
use super::{Git, Merge, Outcome, Repository};
use crate::git::GIT;

/// The owner's settings that bear on what `git add` stores, and on who commits it. Filters do too.
const SETTINGS: &str = "user.name user.email author.name author.email committer.name committer.email \
    core.attributesfile core.autocrlf core.checkroundtripencoding core.eol core.filemode core.ignorecase \
    core.safecrlf core.symlinks";
/// Precedes each filter's command. Git would run it in the branch, where `./clean.sh` is the branch's own program.
const IN_WORKSPACE: &str = "cd \"$EXECD_WORK_TREE\" || exit; unset GIT_INDEX_FILE; \
    export GIT_DIR=\"$EXECD_GIT_DIR\" GIT_WORK_TREE=\"$EXECD_WORK_TREE\"; ";

/// Makes the git branch `name` from the branch's HEAD, and one more commit if the work tree differs from that at any
/// of the paths `changed`. Returns the id that it names.
pub(in crate::committer) fn land_as(
    git: &Git,
    merge: Merge,
    name: &str,
    message: &str,
    changed: &[PathBuf],
) -> Result<(Outcome, String)> {
    let full_name = PathBuf::from(format!("refs/heads/{name}"));
    if !is_ref_name(&full_name) || name.starts_with('-') || ["HEAD", "@"].contains(&name) {
        let message = format_args!("`{}` is not a valid name for a git branch", show_line(name));
        return Err(Error::invalid(message, "Choose one that `git check-ref-format --branch` accepts."));
    }
    let (sides, mut outcome, common) = (Sides::new(merge), Outcome::default(), Path::new(GIT));
    let mut repository = Repository::new(git, &sides, common, &mut outcome);
    let (refs, path) = (&repository.refs, common.join(full_name));
    let head = refs.get(&git.own.join("HEAD"))?;
    if head.target.is_none() || !merge.target.list(&common.join("reftable"))?.is_empty() {
        let message = "the workspace is not a git repository that keeps its refs in files";
        return Err(Error::new(Code::Unsupported, message, "Commit the branch without `--as`."));
    }
    if let Some(other) = refs.get(&path)?.target.map(|_| path.clone()).or(repository.clash(&path)?) {
        let message =
            format_args!("the workspace already has {}", show(other.strip_prefix(GIT).unwrap_or(&other)));
        return Err(Error::new(Code::Exists, message, "Choose another name for the git branch."));
    }
    let parent = refs.resolve(head.source, |it| Ok(refs.get(it)?.source))?;
    let known = refs.resolve(head.target, |it| Ok(refs.get(it)?.target))?;
    let unborn = repository.null_id()?;
    let scratch = repository.scratch(parent.as_ref().unwrap_or(&unborn))?;
    let attributes = sides.file(merge.target, &common.join("info/attributes"))?;
    fs::write(scratch.path("info/attributes"), attributes.unwrap_or_default()).map_err(failed)?;

    let id = WorkTree { git, scratch, settings: settings(git, scratch)? }.commit(parent, message, changed)?;
    let large_files = large_files(scratch, &sides)?;
    repository.writes.extend(large_files);
    let entry = format!(
        "{} {id} execd <execd> {} +0000\tbranch: Created by execd\n",
        "0".repeat(id.len()),
        repository.now
    );
    repository.writes.insert(common.join("logs/refs/heads").join(name), Some(entry.into()));
    repository.known.extend(known);
    repository.decide(&path, Some(Value::Id(id.clone())));
    repository.finish()?;
    Ok((outcome, id))
}

/// The scratch repository, with the branch's files as its work tree.
struct WorkTree<'a> {
    git: &'a Git,
    scratch: &'a Scratch,
    settings: BTreeMap<OsString, OsString>,
}

impl WorkTree<'_> {
    fn commit(&self, parent: Option<String>, message: &str, changed: &[PathBuf]) -> Result<String> {
        let (present, gone) = self.sort(changed)?;
        self.run(&format!("read-tree {}", parent.as_deref().unwrap_or("--empty")), b"")?.output()?;
        let write_tree = || self.run("write-tree --missing-ok", b"")?.id();
        let before = write_tree()?;
        self.run("update-index --force-remove -z --stdin", &gone)?.output()?;
        self.run("update-index --add --replace -z --stdin", &present)?.output()?;
        let tree = write_tree()?;
        let parent = match parent {
            Some(parent) if tree == before => return Ok(parent),
            parent => parent.map(|it| format!(" -p {it}")).unwrap_or_default(),
        };
        self.run(&format!("commit-tree {tree}{parent}"), format!("{}\n", message.trim_end()).as_bytes())?.id()
    }

    /// The paths at which the branch has a file or a symlink, and the others, each followed by a NUL.
    fn sort(&self, changed: &[PathBuf]) -> Result<(Vec<u8>, Vec<u8>)> {
        let branch =
            Root::open(&self.git.branch).map_err(|error| os_error("open", &self.git.branch, error))?;
        let (mut present, mut gone) = (Vec::new(), Vec::new());
        for path in changed.iter().filter(|it| !it.starts_with(GIT)) {
            for dir in path.ancestors().take_while(|it| !it.as_os_str().is_empty()) {
                if branch.look(&dir.join(GIT))?.is_some() {
                    let message =
                        format_args!("the branch has changed {}, which is another repository", show(dir));
                    return Err(path_error(
                        Code::Unsupported,
                        dir,
                        message,
                        "Commit that path first, without `--as`.",
                    ));
                }
            }
            let is_stored =
                branch.look(path)?.is_some_and(|it| matches!(it.kind, FileKind::File | FileKind::Symlink));
            let list = if is_stored { &mut present } else { &mut gone };
            list.extend(path.as_os_str().as_encoded_bytes().iter().chain(b"\0"));
        }
        Ok((present, gone))
    }

    fn run(&self, words: &str, input: &[u8]) -> Result<Answer> {
        let mut command = self.scratch.command(words);
        let identity = self.git.env.iter().filter(|(name, _)| execd_proto::env::GIT_IDENTITY.contains(name));
        command.envs(identity).current_dir(&self.git.branch).env("GIT_WORK_TREE", &self.git.branch);
        command
            .env("EXECD_WORK_TREE", &self.git.workspace)
            .env("EXECD_GIT_DIR", self.git.in_workspace(&self.git.own));
        command.env("GIT_CONFIG_COUNT", self.settings.len().to_string());
        for (index, (key, value)) in self.settings.iter().enumerate() {
            command
                .env(format!("GIT_CONFIG_KEY_{index}"), key)
                .env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        self.scratch.run(&mut command, input)
    }
}

/// The settings to commit with, from the owner's config and the workspace's own. The branch's is not used.
fn settings(git: &Git, scratch: &Scratch) -> Result<BTreeMap<OsString, OsString>> {
    let own =
        [Path::new(GIT).join("config"), git.own.join("config.worktree")].map(|it| git.in_workspace(&it));
    let files = git.env.get("GIT_CONFIG_SYSTEM").map(PathBuf::from).into_iter().chain(own);
    let os = |bytes: &[u8]| as_path(bytes).as_os_str().to_owned();
    let mut settings = BTreeMap::from([
        ("lfs.storage".into(), scratch.path("lfs").into()),
        // A made-up address would stay in the history.
        ("user.useconfigonly".into(), "true".into()),
    ]);
    let in_branch = [git.branch.as_os_str().as_encoded_bytes(), b"/"].concat();
    for file in files.filter(|it| it.exists()) {
        let mut command = scratch.command("config --list --includes --show-origin -z --file");
        // Only so that `includeIf` sees the repository at the path that the owner knows.
        command.arg(file).env(
            "GIT_DIR",
            if git.own == Path::new(GIT) { git.branch.join(GIT) } else { git.in_branch(&git.own) },
        );
        let listing = scratch.run(&mut command, b"")?.output()?;
        let fields: Vec<_> = listing.split(|byte| *byte == 0).collect();
        for [origin, setting] in fields.as_chunks().0 {
            let mut parts = setting.splitn(2, |byte| *byte == b'\n');
            let (key, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or(b"true"));
            let filter = key.strip_suffix(b".clean").or(key.strip_suffix(b".process"));
            if let Some(filter) = filter.filter(|it| it.starts_with(b"filter.") && !value.is_empty()) {
                // At the workspace's own path, this process sees the branch.
                let is_ours = [origin, &value].iter().any(|it| memmem::find(it, &in_branch).is_some());
                let command =
                    if is_ours { b"echo 'the branch could choose this filter' >&2; false" } else { value };
                settings.insert(os(key), os(&[IN_WORKSPACE.as_bytes(), command].concat()));
                // Otherwise git stores the unfiltered content if the filter fails.
                settings.insert(os(&[filter, b".required"].concat()), "true".into());
            } else if SETTINGS.split(' ').any(|it| it.as_bytes() == key) {
                settings.insert(os(key), os(value));
            }
        }
    }
    Ok(settings)
}

/// The writes for what Git LFS stored while it filtered, and the workspace lacks.
fn large_files(scratch: &Scratch, sides: &Sides) -> Result<Vec<super::Write>> {
    let (mut ahead, mut writes) = (vec![PathBuf::from("lfs/objects")], Vec::new());
    while let Some(dir) = ahead.pop() {
        let there = sides.merge.target.list(&Path::new(GIT).join(&dir))?;
        let has = |name: &OsStr| there.iter().any(|(it, _)| it == name);
        for entry in fs::read_dir(scratch.path("").join(&dir)).into_iter().flatten() {
            let entry = entry.map_err(failed)?;
            let (path, meta) = (dir.join(entry.file_name()), entry.metadata().map_err(failed)?);
            if meta.is_dir() {
                ahead.push(path);
            } else if !has(&entry.file_name()) {
                sides.spend(meta.len() as usize)?;
                writes.push((Path::new(GIT).join(path), Some(fs::read(entry.path()).map_err(failed)?)));
            }
        }
    }
    Ok(writes)
}
