//! A patch from a caller who stands in a subdirectory.
//!
//! Its names count from there. Git's count from the root wherever git ran, but a model or `--relative` writes the same
//! headers with names from the subdirectory. So for a git diff the files that exist decide, and a tie is refused.

use execd_proto::text::{encode_path, show_path};
use execd_proto::{Error, Result};

use super::{Section, Tree, Verb, first_header, parse};
use crate::edit::report::Notes;

/// As [`parse`], for a caller in `directory`. The sections' paths count from the root.
pub fn parse_in<'a>(
    directory: &[u8],
    patch: &'a [u8],
    tree: &Tree,
    notes: &mut Notes,
) -> Result<Vec<Section<'a>>> {
    if matches!(directory, b"" | b".") {
        return parse(patch, tree, notes);
    }
    let from_root = |name: &[u8]| match name {
        [b'/', ..] => tree.relative(name).into(),
        _ => [directory, b"/", name].concat(),
    };
    let has = |name: &[u8]| (tree.has)(&from_root(name));
    // With no root to take off, an absolute name stays one until here.
    let parse_here = |notes: &mut Notes| {
        let mut sections = parse(patch, &Tree { root: b".", has: &has }, notes)?;
        sections.iter_mut().flat_map(Section::paths).for_each(|(_, path)| *path = from_root(path));
        Ok(sections)
    };
    if !first_header(patch).is_some_and(|it| it.starts_with(b"diff --git ")) {
        return parse_here(notes);
    }
    let (as_git, as_here) = (parse(patch, tree, &mut Notes::default())?, parse_here(&mut Notes::default())?);
    let found = |sections: &[Section]| sections.iter().filter(|it| (tree.has)(it.source().1)).count();
    let is_within = |it: &Section| it.path.strip_prefix(directory).is_some_and(|rest| rest.starts_with(b"/"));
    let only_creates = as_git.iter().all(|it| it.verb == Verb::Create);
    let (from_root, from_here) = if only_creates { (0, 0) } else { (found(&as_git), found(&as_here)) };
    // If neither reading has its files, that is the error to give.
    let is_tie = from_root == from_here && (only_creates || from_root > 0) && !as_git.iter().any(is_within);
    if is_tie && let Some((git, here)) = as_git.iter().zip(&as_here).find(|(git, here)| git.path != here.path)
    {
        return Err(ambiguous(&git.path, &here.path));
    }
    if from_here > from_root { parse_here(notes) } else { parse(patch, tree, notes) }
}

fn ambiguous(from_root: &[u8], from_here: &[u8]) -> Error {
    let [from_root, from_here] = [from_root, from_here].map(|it| show_path(&encode_path(it)).into_owned());
    let message = format_args!("in this subdirectory, the git diff could mean {from_root} or {from_here}");
    let next = "Apply it at the project's top, or give each file's absolute path, or leave out the `diff --git` lines.";
    Error::invalid(message, next)
}
