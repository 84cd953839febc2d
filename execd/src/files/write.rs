//! The actions that change one path: write, mkdir, remove and rename.

use std::path::Path;

use execd_proto::precondition::Require;
use execd_proto::*;
use execd_tree::data::Data;
use execd_tree::dir::{count_removable, entries_beneath};
use execd_tree::errors::{WithErrno, about, not_a_file, os_error, path_error};
use execd_tree::path::{MAX_PATH, as_path, decode_any, encode, names_a_directory, show};
use execd_tree::{Delete, Entry, Follow, MODE_BITS, Meta, New, NewMode, Transaction};
use rustix::io::Errno;

use super::change::Change;
use super::copy::move_across;
use super::{Files, near};
use crate::context::Context;
use crate::text::encoding::Encoding;
use crate::text::{MAX_TEXT, rewrite};

/// The most entries that `remove` deletes one by one, as it must on a rootless overlay. Each takes memory.
const MAX_PIECEMEAL: u64 = 100_000;

pub(crate) async fn write(cx: Context<Files>, write: Write) -> Result<WriteResult> {
    let Write { path, content, mode, only_if, text, encoding, symlink } = write;
    let data = cx.shared.content(content)?;
    let (path, mode) = (decode_any(&path)?, check_mode(mode)?);
    let as_text = (text || !encoding.is_empty()).then(|| Encoding::named(&encoding)).transpose()?;
    if symlink && (mode.is_some() || as_text.is_some()) {
        return Err(Error::invalid(
            "a symlink has no mode or encoding",
            "Give only its path and its target.",
        ));
    }
    let change = Change::begin(&cx).await?;
    let entry = change.resolve(&path, if symlink { Follow::Parents } else { Follow::All })?;
    match entry.found {
        Some(old) if !matches!(old.kind, FileKind::File | FileKind::Symlink) => {
            return Err(not_a_file(&path, old.kind));
        }
        _ if names_a_directory(&path) => return Err(not_a_file_name(&path)),
        _ => entry.refuse_read_only()?,
    }
    let work = data.size().max(change.weigh(&entry));
    let write = move |mut change: Change| {
        near::refuse_twin(change.root(), &entry, only_if.as_ref())?;
        let mut transaction = start(&change, &entry, only_if)?;
        let data = match as_text {
            Some(named) => fit_to_file(&change, &entry, data, named)?,
            None => data,
        };
        let mode = mode.map_or(NewMode::Keep, NewMode::Exact);
        let new =
            if symlink { New::Symlink(link_target(data)?) } else { New::File { data, mode, like: None } };
        transaction.put(&entry, new)?;
        change.commit::<Write>(transaction, |report| {
            let placed = report.at(&entry.path);
            WriteResult {
                path: encode(&entry.path),
                size: placed.size,
                hash: placed.hash.map(|hash| hash.to_string()).unwrap_or_default(),
                mode: placed.mode,
                created: entry.found.is_none(),
                hard_link_split: placed.hard_link_split,
            }
        })
    };
    change.run(work, write).await
}

fn link_target(data: Data) -> Result<Vec<u8>> {
    let target = data.into_bytes(MAX_PATH as u64)?;
    if target.is_empty() || target.contains(&0) {
        return Err(Error::invalid(
            "the symlink's target is empty or has a NUL",
            "Give a path as the content.",
        ));
    }
    Ok(target.into())
}

/// Converts text to the encoding, BOM and line endings of the file that it replaces.
fn fit_to_file(change: &Change, entry: &Entry, text: Data, named: Encoding) -> Result<Data> {
    let old = entry.found.map(|_| change.read(entry, MAX_TEXT)).transpose()?.unwrap_or_default();
    let new = rewrite(&old, &text.into_bytes(MAX_TEXT)?, named);
    new.map(Data::from).map_err(|error| about(entry.path.as_os_str().as_encoded_bytes(), error))
}

pub(crate) async fn mkdir(cx: Context<Files>, Mkdir { path, mode, only_if }: Mkdir) -> Result<MkdirResult> {
    let (path, mode) = (decode_any(&path)?, check_mode(mode)?);
    let mut change = Change::begin(&cx).await?;
    let entry = change.root().resolve(&path, Follow::All)?;
    // As with `mkdir -p`, the top of a writable tree may be named.
    if entry.found.is_none() || entry.path.is_relative() {
        change.root().check_writable(&entry.path)?;
    }
    if entry.found.is_some_and(|old| !old.is_dir()) {
        return Err(os_error("make the directory", &path, Errno::EXIST));
    }
    near::refuse_twin(change.root(), &entry, only_if.as_ref())?;
    let mut transaction = start(&change, &entry, only_if)?;
    if entry.found.is_none() {
        transaction.put(&entry, New::Directory)?;
        mode.map_or(Ok(()), |mode| transaction.set_mode(&entry, mode))?;
    }
    change.commit::<Mkdir>(transaction, |report| MkdirResult {
        created: entry.found.is_none(),
        mode: entry.found.map_or(report.at(&entry.path).mode, |old| old.mode),
    })
}

pub(crate) async fn remove(cx: Context<Files>, remove: Remove) -> Result<RemoveResult> {
    let Remove { path, recursive, only_if } = remove;
    let path = decode_any(&path)?;
    let change = Change::begin(&cx).await?;
    let entry = change.resolve(&path, Follow::Parents)?;
    let tree = recursive && entry.found.is_some_and(|old| old.is_dir());
    let work = if tree { u64::MAX } else { change.weigh(&entry) };
    let remove = move |mut change: Change| {
        let mut transaction = start(&change, &entry, only_if)?;
        let kind = existing("remove", &path, &entry)?.kind.into();
        if !tree {
            transaction.delete(&entry, Delete::Entry)?;
            return change.commit::<Remove>(transaction, |_| RemoveResult { kind, entries: 1 });
        }
        with_removal(&mut change, &entry, |change, mut transaction, entries| {
            transaction.ignore_writers();
            change.commit::<Remove>(transaction, |_| RemoveResult { kind, entries })
        })
    };
    change.run(work, remove).await
}

/// Has `commit` finish a transaction that deletes an entry with all that it holds, and tells it how many those are.
pub(super) fn with_removal<T>(
    change: &mut Change,
    entry: &Entry,
    commit: impl Fn(&mut Change, Transaction, u64) -> Result<T>,
) -> Result<T> {
    change.root().check_movable(&entry.path)?;
    // The root is refused before it is counted.
    let tree = entry.found.is_some_and(|old| old.is_dir()) && !entry.path.as_os_str().is_empty();
    let entries = if tree { count_removable(change.root(), &entry.path)? } else { 1 };
    let mut transaction = Transaction::default();
    transaction.delete(entry, if entries > 1 { Delete::Tree } else { Delete::Entry })?;
    match commit(change, transaction, entries) {
        // An overlay without root cannot move a directory aside, but it can move each file in it.
        Err(refusal) if tree && crosses_mounts(&refusal) && entries <= MAX_PIECEMEAL => {
            let mut transaction = Transaction::default();
            for inner in entries_beneath(change.root(), &entry.path)?.iter().chain([entry]) {
                transaction.delete(inner, Delete::Entry)?;
            }
            commit(change, transaction, entries)
        }
        committed => committed,
    }
}

fn crosses_mounts(refusal: &Error) -> bool {
    refusal.is(Code::Unsupported) && refusal.effect() == Effect::None
}

pub(crate) async fn rename(cx: Context<Files>, rename: Rename) -> Result<RenameResult> {
    let Rename { from, to, overwrite, only_if } = rename;
    let (from, to) = (decode_any(&from)?, decode_any(&to)?);
    let change = Change::begin(&cx).await?;
    // Break hard links to an installer's cache first: the monitor looks for them only in installed trees, and this may
    // move one out.
    if change.resolve(&from, Follow::Parents)?.found.is_some_and(|it| it.is_dir() || it.links > 1) {
        cx.shared.monitor.separate_links().await?;
    }
    let (source, target) = (change.resolve(&from, Follow::Parents)?, change.resolve(&to, Follow::Parents)?);
    let is_inside = source.path.is_relative() && target.path.is_relative();
    let copy_up =
        cx.shared.copy_up.clone().filter(|_| is_inside && source.found.is_some_and(|it| it.is_dir()));
    let may_copy = copy_up.is_some() || !is_inside;
    let work = if may_copy { u64::MAX } else { change.weigh(&source).max(change.weigh(&target)) };
    let rename = move |mut change: Change| {
        let mut transaction = start(&change, &source, only_if)?;
        existing("move", &from, &source)?;
        change.root().check_movable(&source.path)?;
        check_target("move", (&from, &source), (&to, &target), overwrite)?;
        near::refuse_twins(change.root(), [&*target.path], |near| near == source.path)?;
        // Only a copy checks each path that comes or goes against the workspace's rules.
        if source.path.is_relative() != target.path.is_relative() {
            return move_across(&mut change, &source, &target);
        }
        let source = match copy_up.filter(|_| !target.path.starts_with(&source.path)) {
            Some(copy_up) => {
                let path = as_path(change.root_path()).join(&source.path);
                copy_up.make_movable(&path, || true).map_err(|errno| os_error("move", &from, errno))?;
                change.resolve(&source.path, Follow::Parents)?
            }
            None => source,
        };
        transaction.put(&target, New::Moved(source.clone()))?;
        match change.commit::<Rename>(transaction, |_| RenameResult { replaced: target.found.is_some() }) {
            Err(refusal) if !is_inside && crosses_mounts(&refusal) => {
                move_across(&mut change, &source, &target)
            }
            moved => moved,
        }
    };
    change.run(work, rename).await
}

/// Refuses to move or copy an entry to a path that it cannot or may not take. Each comes with its path as given.
pub(super) fn check_target(
    verb: &str,
    (from, source): (&Path, &Entry),
    (to, target): (&Path, &Entry),
    overwrite: bool,
) -> Result<()> {
    let refuse = |code, errno, why: &str, next: &str| {
        let message = format_args!("cannot {verb} {} to {}: {why}", show(from), show(to));
        Err(path_error(code, to, message, next).with_errno(errno))
    };
    let is_dir = source.found.is_some_and(|it| it.is_dir());
    match target.found {
        _ if source.path == target.path => {
            refuse(Code::Exists, Errno::EXIST, "they are the same", "Choose another path.")
        }
        Some(old) if old.is_dir() && !is_dir => {
            let (code, errno) =
                if overwrite { (Code::WrongType, Errno::ISDIR) } else { (Code::Exists, Errno::EXIST) };
            refuse(code, errno, "that is a directory", "Give the whole new path, with the file's name.")
        }
        Some(_) if !overwrite => refuse(
            Code::Exists,
            Errno::EXIST,
            "that already exists",
            "Choose another path, or ask to overwrite.",
        ),
        Some(old) if is_dir && !old.is_dir() => {
            let next = "Choose another path, or remove it first.";
            refuse(Code::WrongType, Errno::NOTDIR, "that is not a directory", next)
        }
        _ if !is_dir && names_a_directory(to) => Err(not_a_file_name(to)),
        _ => Ok(()),
    }
}

/// Checks the precondition, and starts a transaction. With a hash precondition, any concurrent write makes the commit
/// fail.
fn start(change: &Change, entry: &Entry, only_if: Option<Precondition>) -> Result<Transaction> {
    change.require(entry, only_if.as_ref())?;
    let mut transaction = Transaction::default();
    if !matches!(only_if, Some(Precondition { require: Some(Require::Hash(_)) })) {
        transaction.ignore_writers();
    }
    Ok(transaction)
}

/// The entry to be moved or removed. `link/` and `file/` are refused, since they name no directory.
pub(super) fn existing(verb: &str, path: &Path, entry: &Entry) -> Result<Meta> {
    match entry.found {
        None => Err(os_error(verb, path, Errno::NOENT)),
        Some(old) if !old.is_dir() && names_a_directory(path) => {
            let message = format_args!("cannot {verb} {}: it is not a directory", show(path));
            Err(Error::new(Code::WrongType, message, "Leave out the final slash.").with_errno(Errno::NOTDIR))
        }
        Some(_) if path.ends_with("..") && verb != "copy" => {
            let message = format_args!("cannot {verb} {}: it ends in `..`", show(path));
            Err(Error::invalid(message, "End the path with the directory's own name."))
        }
        Some(old) => Ok(old),
    }
}

fn check_mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(mode) if mode & !MODE_BITS != 0 => Err(Error::invalid(
            format_args!("the mode {mode:o} (octal) has set-id or file type bits"),
            "Give only permission bits, such as octal 644 or 755.",
        )),
        mode => Ok(mode),
    }
}

fn not_a_file_name(path: &Path) -> Error {
    let message = format_args!("{} ends as only a directory's path can", show(path));
    path_error(Code::WrongType, path, message, "End the path with the file's name.").with_errno(Errno::ISDIR)
}
