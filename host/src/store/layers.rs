//! The frozen layers that a workspace's branches stand on.

use std::collections::HashSet;

use execd_proto::Result;
use rusqlite::Row;

use super::branches::UNDECIDED;
use super::{Change, Store, from_json};

/// Which frozen layers a branch stands on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Frozen {
    /// Absent until the branch has one.
    pub layer: Option<String>,
    /// Nothing live lies beneath it.
    pub pinned: bool,
    /// A fork's layer, which lies on that one.
    pub fork: Option<String>,
}

impl Frozen {
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        self.layer.iter().chain(&self.fork).map(String::as_str)
    }

    /// The kind of its `layer`.
    pub fn kind(&self) -> LayerKind {
        if self.pinned { LayerKind::Pinned } else { LayerKind::Following }
    }
}

/// The numbers are stored.
#[derive(Clone, Copy)]
pub(crate) enum LayerKind {
    Following = 0,
    Pinned = 1,
    Fork = 2,
}

pub(crate) struct LayerRecord {
    pub name: String,
    /// Absent until it is measured.
    pub bytes: Option<u64>,
}

impl Store {
    pub async fn layers(&self, base: i64) -> Result<Vec<LayerRecord>> {
        let read = |row: &Row| Ok(LayerRecord { name: row.get(0)?, bytes: row.get(1)? });
        self.rows("SELECT name, bytes FROM frozen_layers WHERE base = ?", [base], read).await
    }

    /// The layer that the next branch of its kind starts from.
    pub async fn newest_layer(&self, base: i64, kind: LayerKind) -> Result<Option<String>> {
        let sql = "SELECT name FROM frozen_layers WHERE base = ? AND kind = ? AND reusable
                   ORDER BY sequence DESC LIMIT 1";
        Ok(self.rows(sql, (base, kind as u8), |row| row.get(0)).await?.pop())
    }

    /// The layers that the undecided branches stand on. With `for_undo`, also those that an undo would need.
    pub async fn layers_in_use(&self, base: i64, for_undo: bool) -> Result<HashSet<String>> {
        let sql = format!(
            "SELECT DISTINCT frozen FROM branches WHERE base = ? AND has_work AND (? OR {UNDECIDED})"
        );
        let all = self.rows(&sql, (base, for_undo), |row| from_json::<Option<Frozen>>(row, 0)).await?;
        Ok(all.iter().flatten().flat_map(Frozen::layers).map(String::from).collect())
    }
}

impl Change<'_> {
    /// Makes a layer the newest of its kind, unless it is already known or its workspace is gone. Says whether it did.
    pub fn add_layer(&self, base: i64, name: &str, kind: LayerKind) -> rusqlite::Result<bool> {
        let sql = "INSERT OR IGNORE INTO frozen_layers SELECT NULL, key, ?2, ?3, true, NULL FROM workspaces
                   WHERE key = ?1";
        Ok(self.0.prepare_cached(sql)?.execute((base, name, kind as u8))? > 0)
    }

    pub fn note_layer_size(&self, base: i64, name: &str, bytes: u64) -> rusqlite::Result<()> {
        self.execute("UPDATE frozen_layers SET bytes = ? WHERE base = ? AND name = ?", (bytes, base, name))
    }

    pub fn forget_layer(&self, base: i64, name: &str) -> rusqlite::Result<()> {
        self.execute("DELETE FROM frozen_layers WHERE base = ? AND name = ?", (base, name))
    }
}
