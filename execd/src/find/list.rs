//! The `list` action.

use std::sync::Arc;

use execd_policy::settings;
use execd_proto::{FileKind, List, ListEntry, ListResult, Result, text};
use execd_tree::path::as_path;
use execd_tree::{Meta, nanoseconds};

use super::Finder;
use super::dir::name_of;
use super::filter::Omit;
use super::grep::Position;
use super::page::{self, Page, Scope};
use super::walk::Walk;

pub(crate) async fn list(finder: Arc<Finder>, request: List) -> Result<ListResult> {
    let List { path, recursive, globs, skip_ignored, cursor } = request;
    let omit = if skip_ignored { Omit::GitAndIgnored } else { Omit::Nothing };
    let scope = Scope { path, globs, omit, recursive, cursor };
    let (entries, skipped, cursor) =
        page::fill(finder, scope, |walk, _, page| Ok(entries(walk, page))).await?;
    Ok(ListResult { entries, skipped, cursor })
}

fn entries(walk: &mut Walk, page: &mut Page) -> Vec<ListEntry> {
    let (mut entries, mut started) = (Vec::new(), false);
    while let Some(entry) = walk.next() {
        if std::mem::replace(&mut started, true) && page.is_late() {
            page.end_at(entry.path, Position::default());
            break;
        }
        let meta = entry.shown.then(|| Meta::at(&entry.parent.fd, as_path(name_of(&entry.path)).as_os_str()));
        let meta = meta.and_then(|it| walk.skips.check(it, &entry.path));
        let Some(Meta { kind, size, mode, modified_ns, .. }) =
            meta.filter(|it| !is_placeholder(&entry.path, it))
        else {
            continue;
        };
        let size = if kind == FileKind::File { size } else { 0 };
        let listed =
            ListEntry { path: text::encode_path(&entry.path), kind: kind.into(), size, mode, modified_ns };
        if !page.fits(&listed) {
            page.end_at(entry.path, Position::default());
            break;
        }
        entries.push(listed);
    }
    page.skips.absorb(std::mem::take(&mut walk.skips));
    entries
}

pub(crate) fn is_placeholder(path: &[u8], meta: &Meta) -> bool {
    meta.is_dir()
        && meta.modified_ns == nanoseconds(settings::PLACEHOLDER_TIME, 0)
        && settings::names().any(|it| it.as_bytes() == path)
}
