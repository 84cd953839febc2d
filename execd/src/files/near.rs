//! Names that look the same and differ in their bytes: by the form of an accent, or the kind of a space or a quote.
//!
//! macOS puts U+202F in the name of a screenshot, and decomposes accents. A person or a model then types the name
//! that they see. Such a name is never taken for the other, but an error gives the other.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::path::from_wire;
use execd_proto::precondition::Require;
use execd_proto::text::quote;
use execd_proto::{Code, Error, Outcome, Precondition, Result};
use execd_tree::errors::path_error;
use execd_tree::path::{encode, show, split};
use execd_tree::{Entry, Follow, Root, dir};
use rustix::fs::OFlags;
use unicode_normalization::UnicodeNormalization;

use crate::context::blocking;

/// What all the names that look like this one have in common. `None` if no other does, which spares most actions
/// from reading a directory.
fn skeleton(name: &OsStr) -> Option<String> {
    let name = name.to_str().filter(|name| !name.is_ascii() || name.contains([' ', '\'', '"']))?;
    let plain = |c| match c {
        '\u{2018}' | '\u{2019}' | '\u{2bc}' => '\'',
        '\u{201c}' | '\u{201d}' => '"',
        c if char::is_whitespace(c) && !c.is_control() => ' ',
        c => c,
    };
    Some(name.nfd().map(plain).collect())
}

/// Calls `visit` with the skeleton and the name of each entry of a resolved directory that has one and is not hidden.
fn for_each(root: &Root, dir: &Path, mut visit: impl FnMut(String, &OsStr)) {
    let Ok(open) = root.open_resolved(dir, OFlags::RDONLY | OFlags::DIRECTORY) else { return };
    let _ = dir::for_each(open, |name, _| {
        if let Some(skeleton) = skeleton(name).filter(|_| !root.path_rules.hides(&dir.join(name))) {
            visit(skeleton, name);
        }
        Ok(())
    });
}

/// `path` with each missing name replaced by one that is there and looks like it. `None` if there is no such name.
fn respell(root: &Root, path: &Path) -> Option<PathBuf> {
    let (mut near, mut differs, mut names) = (PathBuf::new(), false, path.iter());
    for name in &mut names {
        let mut found: Option<OsString> = None;
        if let Some(wanted) = skeleton(name)
            && root.resolve(&near.join(name), Follow::Parents).ok()?.found.is_none()
        {
            for_each(root, &root.resolve(&near, Follow::All).ok()?.path, |skeleton, other| {
                if skeleton == wanted && found.as_deref().is_none_or(|least| other < least) {
                    found = Some(other.into());
                }
            });
            if found.is_none() {
                near.push(name);
                break;
            }
        }
        differs |= found.is_some();
        near.push(found.as_deref().unwrap_or(name));
    }
    near.extend(names);
    differs.then_some(near)
}

/// How to name a path for someone who cannot type it.
fn advice(near: &Path) -> String {
    format!("Give the path in this form, with the quotes: {}.", quote(near.as_os_str().as_encoded_bytes()))
}

/// Adds the near name, if there is one, to an error about a path that is missing.
pub(crate) async fn explain(root: &Arc<Root>, outcome: Outcome) -> Outcome {
    let Outcome::Error(error) = outcome else { return outcome };
    let path = error.details.get("path").filter(|_| error.is(Code::NotFound) || error.is(Code::Conflict));
    let path = path.and_then(|path| from_wire(path));
    let Some(path) = path.filter(|path| path.iter().any(|name| skeleton(name).is_some())) else {
        return Outcome::Error(error);
    };
    let root = root.clone();
    let Ok(Some(near)) = blocking(move || Ok(respell(&root, &path))).await else {
        return Outcome::Error(error);
    };
    let message = format!("{}; {} looks the same, and differs in its bytes", error.message, show(&near));
    Outcome::Error(Error { message, next: advice(&near), ..error }.with_detail("near", encode(&near)))
}

/// [`refuse_twins`] for one entry. A precondition says that the caller means this very name.
pub(crate) fn refuse_twin(root: &Root, entry: &Entry, only_if: Option<&Precondition>) -> Result<()> {
    match only_if.and_then(|it| it.require.as_ref()) {
        Some(Require::Absent(true) | Require::Hash(_)) => Ok(()),
        _ => refuse_twins(root, [&*entry.path], |_| false),
    }
}

/// Refuses to make any of these resolved paths, or a parent of one, beside an entry whose name looks the same. That is
/// no matter if the same action `removes` the entry.
pub(crate) fn refuse_twins<'a>(
    root: &Root,
    paths: impl IntoIterator<Item = &'a Path>,
    removes: impl Fn(&Path) -> bool,
) -> Result<()> {
    // By directory, so that each is read once however many files a patch adds to it.
    let mut wanted: HashMap<&Path, HashMap<String, &Path>> = HashMap::new();
    for path in paths.into_iter().filter(|path| path.iter().any(|name| skeleton(name).is_some())) {
        let outermost = path.ancestors().take_while(|it| matches!(root.look(it), Ok(None))).last();
        if let Some((dir, name)) = outermost.map(split)
            && let Some(skeleton) = skeleton(name)
        {
            wanted.entry(dir).or_default().insert(skeleton, path);
        }
    }
    for (dir, wanted) in wanted {
        let mut twin = None;
        for_each(root, dir, |skeleton, name| {
            twin = twin.or_else(|| wanted.get(&skeleton).copied().filter(|_| !removes(&dir.join(name))));
        });
        if let Some((path, near)) = twin.and_then(|path| Some((path, respell(root, path)?))) {
            let message = format_args!(
                "cannot make {}: a name in it looks like one that is there, as in {}, and differs in its bytes",
                show(path),
                show(&near)
            );
            let ask = "To have both names, first make this one by `write` or `mkdir` with `if_absent` \
                (--if-absent, only_if.absent).";
            let next = format!("{} {ask}", advice(&near));
            return Err(path_error(Code::Exists, path, message, &next).with_detail("near", encode(&near)));
        }
    }
    Ok(())
}
