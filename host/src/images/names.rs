//! The host's record of each name: one file, which is replaced by a rename.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use execd_image::Unpacked;
use execd_proto::text::clip;
use execd_proto::{Code, Error, Image, Result};
use serde::{Deserialize, Serialize};

use super::{MAX_SHOWN, UserImages, entries, failed};

pub(super) const MAX_NAMES: usize = 8192;
const FORMAT: &str = "execd image ";
const VERSION: &str = "1\n";

/// The inode, size and time of last change of a layout's index or of an archive.
pub(super) type Stamp = (u64, u64, i64, i64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Named {
    pub name: String,
    pub image: Unpacked,
    pub pulled_ms: i64,
    /// Taken before the pull.
    pub stamp: Option<Stamp>,
}

impl Named {
    /// `uses` has the workspaces of each id.
    pub fn describe(&self, uses: &BTreeMap<String, Vec<String>>) -> Image {
        let Unpacked { id, layers, bytes, workdir, user, .. } = self.image.clone();
        Image {
            name: self.name.clone(),
            workspaces: uses.get(&id).into_iter().flatten().take(MAX_SHOWN).cloned().collect(),
            id,
            bytes,
            layers: layers.len() as u32,
            pulled_ms: self.pulled_ms,
            workdir: clip(workdir, 4096),
            user: clip(user, 256),
        }
    }
}

/// A file that a crash of the machine has cut short counts as missing.
fn read(path: &Path) -> Result<Option<Named>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == NotFound => return Ok(None),
        bytes => bytes.map_err(failed)?,
    };
    let Some(rest) = bytes.strip_prefix(FORMAT.as_bytes()) else { return Ok(None) };
    let json = rest.strip_prefix(VERSION.as_bytes()).ok_or_else(|| {
        Error::new(Code::Unsupported, "a newer version of execd has stored images here", "Use that version.")
    })?;
    Ok(serde_json::from_slice(json).ok())
}

impl UserImages {
    fn record_of(&self, name: &str) -> PathBuf {
        self.dir.join("names").join(blake3::hash(name.as_bytes()).to_hex().as_str())
    }

    pub(super) fn named(&self, name: &str) -> Result<Option<Named>> {
        read(&self.record_of(name))
    }

    /// In the order of their names.
    pub(super) async fn all_named(&self) -> Result<Vec<Named>> {
        let dir = self.dir.join("names");
        let read_all =
            move || entries(&dir).iter().filter_map(|it| read(&dir.join(it)).transpose()).collect();
        let all: Result<Vec<_>> = tokio::task::spawn_blocking(read_all).await.map_err(Error::internal)?;
        all.map(|mut all| {
            all.sort_by(|a, b| a.name.cmp(&b.name));
            all
        })
    }

    pub(super) fn check_room_for(&self, name: &str) -> Result<()> {
        if self.record_of(name).exists() || entries(&self.dir.join("names")).len() < MAX_NAMES {
            return Ok(());
        }
        let message = format_args!("you have {MAX_NAMES} images already");
        Err(Error::new(Code::TooLarge, message, "Remove some with `execctl image rm`."))
    }

    pub(super) fn record(&self, named: &Named) -> Result<()> {
        let (json, new) = (serde_json::to_string(named).map_err(Error::internal)?, self.scrap());
        let written = fs::write(&new, format!("{FORMAT}{VERSION}{json}"));
        written.and_then(|()| fs::rename(&new, self.record_of(&named.name))).map_err(|error| {
            let _ = fs::remove_file(&new);
            failed(error)
        })
    }

    pub(super) fn forget(&self, name: &str) -> Result<()> {
        fs::remove_file(self.record_of(name))
            .or_else(|it| if it.kind() == NotFound { Ok(()) } else { Err(failed(it)) })
    }
}
