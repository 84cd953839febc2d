//! The owner's yes to a model's changing a setting of an agent or editor, which is spelled as leave to write it.

use std::path::Path;

use execd_proto::Result;

use crate::place::{Place, Resolved};

/// The setting at the top of the workspace that a path is or lies in. It need not exist, and is not followed.
pub(crate) fn around(path: &Path, root: &Place) -> Option<Place> {
    path.ancestors().find_map(|path| named(path, root))
}

/// Parts the settings among a policy's writable paths from the others.
pub(super) fn split(writable: &[String], root: &Place) -> Result<(Vec<Place>, Vec<String>)> {
    let (mut settings, mut others) = (Vec::new(), Vec::new());
    for given in writable {
        match named(&Place::parse(given)?, root) {
            Some(setting) => settings.push(setting),
            None => others.push(given.clone()),
        }
    }
    super::drop_covered(&mut settings, &[]);
    Ok((settings, others))
}

fn named(path: &Path, root: &Place) -> Option<Place> {
    let name = execd::settings::names().find(|name| path.ends_with(name))?;
    (Resolved::of(path.parent()?).ok()?.real == **root).then(|| root.join(name).into())
}
