//! The `patch` action: every file is worked out before any is touched.

mod content;
mod draft;
mod plan;
mod targets;

use std::cell::Cell;

use execd_proto::text::decode_path;
use execd_proto::{Error, Patch, PatchResult, Result};
use execd_tree::Follow;
use execd_tree::data::Data;
use execd_tree::path::from_bytes;

use self::content::Contents;
use self::draft::Draft;
use super::parse::{self, Body, Tree};
use super::report::{List, Notes};
use super::{MAX_PATCH, Work};
use crate::context::Context;
use crate::files::change::Change;
use crate::files::{Files, INLINE_BYTES};
use crate::text::encoding::Encoding;

/// What a file costs beyond its bytes, for deciding whether to leave the event loop.
const FILE_WEIGHT: u64 = 32 << 10;

pub(crate) async fn patch(cx: Context<Files>, patch: Patch) -> Result<PatchResult> {
    let Patch { content, check, encoding, directory } = patch;
    let data = cx.shared.content(content)?;
    let malformed = || Error::invalid("`directory` is not a path", "Write it as a listing does.");
    let directory = decode_path(&directory).ok_or_else(malformed)?.into_owned();
    let encoding = Encoding::named(&encoding)?;
    let change = Change::begin(&cx).await?;
    let weight = directory.is_empty().then(|| weigh(&change, &data)).flatten().unwrap_or(u64::MAX);
    change
        .run(weight, move |change| run(change, &directory, &data.into_bytes(MAX_PATCH)?, encoding, check))
        .await
}

/// Estimates the bytes that a small patch will process. `None` if it is large, binary or a series, or if resolving its names
/// needs the file system.
fn weigh(change: &Change, data: &Data) -> Option<u64> {
    let Data::Bytes(patch) = data else { return None };
    let asked = Cell::new(false);
    let has = |_: &[u8]| asked.replace(true);
    let sections =
        parse::parse(patch, &Tree { root: change.root_path(), has: &has }, &mut Notes::default()).ok()?;
    let base = FILE_WEIGHT * sections.len() as u64;
    if asked.get() || base > INLINE_BYTES || sections.iter().any(|it| matches!(it.body, Body::Binary(_))) {
        return None;
    }
    let targets = targets::resolve(&Draft::new(change.root()), &sections).ok();
    let targets = targets.filter(|round| round.len() == sections.len())?;
    Some(targets.iter().map(|it| change.weigh(&it.old)).fold(base, u64::saturating_add))
}

fn run(
    mut change: Change,
    directory: &[u8],
    patch: &[u8],
    encoding: Encoding,
    check: bool,
) -> Result<PatchResult> {
    let mut notes = Notes::default();
    let patch = parse::unwrap(patch, &mut notes)?;
    let has = |name: &[u8]| {
        let entry = from_bytes(name).and_then(|path| change.root().resolve(&path, Follow::Parents));
        entry.is_ok_and(|it| it.found.is_some())
    };
    let sections =
        parse::parse_in(directory, &patch, &Tree { root: change.root_path(), has: &has }, &mut notes)?;
    let draft = Draft::new(change.root());
    let contents = Contents { change: &change, draft, encoding, work: Work::default(), notes };
    let Contents { draft, notes, .. } = plan::work_out(contents, &sections)?;
    let (transaction, files) = draft.finish()?;
    let files: List<_> = files.into_iter().collect();
    let result = PatchResult {
        files: files.items,
        files_omitted: files.omitted,
        tolerances: notes.list.items,
        tolerances_omitted: notes.list.omitted,
    };
    if check {
        transaction.check(change.root()).map(|()| result)
    } else {
        change.commit::<Patch>(transaction, |_| result)
    }
}
