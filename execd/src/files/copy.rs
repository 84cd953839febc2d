//! The `copy` action, and the copy by which `rename` crosses from one mount to another.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use execd_proto::*;
use execd_tree::errors::{WithErrno, changed_meanwhile, not_a_file, path_error};
use execd_tree::path::{decode_any, is_staged, show};
use execd_tree::{Entry, Follow, New, Piece, Root, Transaction, umask};
use rustix::io::Errno;

use super::change::Change;
use super::listing::{Listing, MAX_ENTRIES};
use super::write::{check_target, existing, with_removal};
use super::{Files, near};
use crate::context::Context;
use crate::find::is_placeholder;

pub(crate) async fn copy(cx: Context<Files>, copy: Copy) -> Result<CopyResult> {
    let Copy { from, to, recursive, overwrite, only_if, no_follow } = copy;
    let (from, to) = (decode_any(&from)?, decode_any(&to)?);
    let mask = cx.umask.or(umask::own().map(|own| own.bits())).unwrap_or(0o022);
    let change = Change::begin(&cx).await?;
    let follow = if no_follow { Follow::Parents } else { Follow::All };
    let (source, target) = (change.root().resolve(&from, follow)?, change.resolve(&to, follow)?);
    let is_tree = source.found.is_some_and(|it| it.is_dir());
    let work = if is_tree { u64::MAX } else { change.weigh(&source).max(change.weigh(&target)) };
    let copy = move |mut change: Change| {
        change.require(&source, only_if.as_ref())?;
        let meta = existing("copy", &from, &source)?;
        if is_tree && !recursive {
            let message = format_args!("cannot copy {}: it is a directory", show(&from));
            let error = path_error(Code::WrongType, &from, message, "Ask to copy it recursively.");
            return Err(error.with_errno(Errno::ISDIR));
        } else if !is_tree && !matches!(meta.kind, FileKind::File | FileKind::Symlink) {
            return Err(not_a_file(&from, meta.kind));
        }
        check_target("copy", (&from, &source), (&to, &target), overwrite)?;
        target.refuse_read_only()?;
        near::refuse_twin(change.root(), &target, None)?;
        if target.path.is_absolute() == source.path.is_absolute() && target.path.starts_with(&source.path) {
            let message = format_args!("cannot copy {} into itself", show(&from));
            return Err(Error::invalid(message, "Choose a new path outside it.").with_errno(Errno::INVAL));
        }

        let list = || list(&cx.root, &source.path, |_| Ok(()));
        let listing = list()?;
        let mut pieces = admitted(&cx.root, listing.pieces(&cx.root, &target.path)?)?;
        // As with cp, the copy is newer than all that was built from the file that it replaces, whose mode it keeps.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64);
        let kept = target.found.filter(|old| old.kind == FileKind::File).map(|old| old.mode);
        for piece in &mut pieces {
            (piece.mode, piece.modified_ns) = (kept.unwrap_or(piece.mode & !mask), now);
        }
        let result = CopyResult { entries: pieces.len() as u64, replaced: target.found.is_some() };
        let mut transaction = Transaction::default();
        transaction.ignore_writers();
        transaction.put(&target, New::Copy(pieces))?;
        change.try_commit::<Copy>(transaction, |_| {
            // The hash was checked before the listing.
            if only_if.is_some() {
                Listing(vec![(source.path.clone(), meta)]).check_same(&list()?)?;
            }
            listing.check_not_rewritten(&list()?).map(|()| result)
        })
    };
    change.run(work, copy).await
}

/// Copies `source` and deletes it, in one transaction.
pub(super) fn move_across(change: &mut Change, source: &Entry, target: &Entry) -> Result<RenameResult> {
    let root = change.root().clone();
    let hidden = |path: &Path| root.path_rules.check(path);
    let listing = list(&root, &source.path, hidden)?;
    with_removal(change, source, |change, mut transaction, _| {
        transaction.put(target, New::Copy(admitted(&root, listing.pieces(&root, &target.path)?)?))?;
        // The transaction notices a change to what it deletes only from its own start. This covers the time before.
        change.try_commit::<Rename>(transaction, |_| {
            listing.check_same(&list(&root, &source.path, hidden)?)?;
            Ok(RenameResult { replaced: target.found.is_some() })
        })
    })
}

/// What listings show at and beneath a resolved path. `hidden` may refuse a path that is left out for being hidden.
fn list(root: &Root, top: &Path, hidden: impl Fn(&Path) -> Result<()>) -> Result<Listing> {
    let meta = root.look(top)?.ok_or_else(|| changed_meanwhile(top))?;
    Listing::of(root, (top, meta), MAX_ENTRIES, |path| {
        if root.path_rules.hides(path) {
            return hidden(path).map(|()| None);
        } else if path.file_name().is_some_and(|name| is_staged(name.as_encoded_bytes())) {
            return Ok(None);
        }
        Ok(root.look(path)?.filter(|meta| !is_placeholder(path.as_os_str().as_encoded_bytes(), meta)))
    })
}

/// Refuses a copy that would put anything at a path that is hidden or protected.
fn admitted(root: &Root, pieces: Vec<Piece>) -> Result<Vec<Piece>> {
    for Piece { path, .. } in &pieces {
        root.path_rules.check(path)?;
        root.check_writable(path)?;
    }
    Ok(pieces)
}
