//! Splits a patch into rounds, and resolves the paths of each.
//!
//! One diff compares two trees, so all of its sections read the tree as it was before any of them. Such a run of
//! sections is a round. The next starts with another commit, or with a section that goes on from an earlier one.

use std::collections::HashSet;
use std::path::PathBuf;

use execd_proto::{Error, FileKind, Result};
use execd_tree::path::{encode, show};
use execd_tree::{Entry, Follow};

use super::draft::{Draft, plain};
use crate::edit::file_path;
use crate::edit::parse::{Body, Mode, Section, Side, Verb};

pub struct Target<'a> {
    pub section: &'a Section<'a>,
    /// The section's verb, or `Create` if a change turns out to create its file.
    pub verb: Verb,
    pub old: Entry,
    pub new: Entry,
    /// The destination exists, and the patch does not remove it.
    pub taken: bool,
}

impl Target<'_> {
    /// Whether the content is a symlink's target. A bare rename or copy states no mode, so the existing entry decides.
    pub fn is_symlink(&self) -> bool {
        match (mode(self.section), &self.section.body) {
            (Some(mode), _) => mode == Mode::Symlink,
            (None, Body::None | Body::Any) if self.verb != Verb::Create => {
                self.old.found.or(self.new.found).is_some_and(|meta| meta.kind == FileKind::Symlink)
            }
            _ => false,
        }
    }
}

fn mode(section: &Section) -> Option<Mode> {
    section.new_mode.or(section.old_mode)
}

/// The targets of the round that `sections` start with.
pub fn resolve<'a>(draft: &Draft, sections: &'a [Section<'a>]) -> Result<Vec<Target<'a>>> {
    let (root, mut results) = (draft.root(), HashSet::new());
    let (mut olds, mut used, mut leaving) = (Vec::new(), HashSet::new(), HashSet::new());
    for section in sections {
        if section.starts_commit && !olds.is_empty() {
            break;
        }
        let goes_on = results.contains(&section.source());
        results.extend((section.verb != Verb::Delete).then(|| section.name()));
        let follow = match (section.verb, &section.body) {
            (Verb::Create, _) => {
                olds.push(None);
                continue;
            }
            _ if mode(section) == Some(Mode::Symlink) => Follow::Parents,
            (Verb::Change, _) | (Verb::Copy, Body::Text(_) | Body::Binary(_)) => Follow::All,
            _ => Follow::Parents,
        };
        let old = draft.resolve(&file_path(section.source().1)?, follow)?;
        let is_used = section.verb != Verb::Copy && used.contains(&old.path);
        if goes_on && (section.verb == Verb::Change || old.found.is_none() || is_used) {
            break;
        }
        if draft.made(&old.path).is_some_and(|made| made.name != section.source()) {
            return Err(twice(&old));
        }
        if section.verb != Verb::Copy {
            root.check_writable(&old.path)?;
            claim(&mut used, &old)?;
        }
        if matches!(section.verb, Verb::Delete | Verb::Rename) && old.found.is_some() {
            leaving.insert(old.path.clone());
        }
        olds.push(Some(old));
    }

    let mut made = HashSet::new();
    let emptied: HashSet<_> = leaving.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let target = |(section, old): (&'a Section, Option<Entry>)| {
        let new = match (section.verb, &old) {
            (Verb::Change | Verb::Delete, Some(old)) => old.clone(),
            _ => {
                let path = file_path(&section.path)?;
                // If the patch replaces a symlink with a directory, paths in that directory must not follow the
                // symlink.
                let replaced = plain(&path).ancestors().skip(1).any(|parent| leaving.contains(parent));
                let new = draft.resolve(&path, if replaced { Follow::Never } else { Follow::Parents })?;
                root.check_writable(&new.path).map(|()| new)?
            }
        };
        if section.verb != Verb::Delete {
            claim(&mut made, &new)?;
        }
        let old = old.unwrap_or_else(|| new.clone());
        let verb = if old.found.is_none() && fills_nothing(section) { Verb::Create } else { section.verb };
        let taken = match verb {
            Verb::Change | Verb::Delete => false,
            Verb::Rename if old.path == new.path => new.found.is_some(),
            // The transaction checks whether such a directory really ends up empty.
            _ if new.found.is_some_and(|meta| meta.is_dir()) && draft.removes_from(&new.path) => false,
            _ => new.found.is_some() && !leaving.contains(&new.path) && !emptied.contains(&*new.path),
        };
        Ok(Target { section, verb, old, new, taken })
    };
    sections.iter().zip(olds).map(target).collect()
}

/// Whether a section creates its file, and says so only by `@@ -0,0`.
fn fills_nothing(section: &Section) -> bool {
    let Body::Text(hunks) = &section.body else { return false };
    let from_nothing = matches!(&hunks[..], [it] if matches!(it.stated, Some([0, _])) && it.side(Side::Old).next().is_none());
    from_nothing && section.verb == Verb::Change && section.blobs.old.is_empty()
}

fn claim(claimed: &mut HashSet<PathBuf>, entry: &Entry) -> Result<()> {
    if claimed.insert(entry.path.clone()) { Ok(()) } else { Err(twice(entry)) }
}

fn twice(entry: &Entry) -> Error {
    let message = format_args!("the patch names {} twice", show(&entry.path));
    let next = "Spell its path the same way each time, and make or remove it only once.";
    Error::invalid(message, next).with_detail("path", encode(&entry.path))
}
