//! The frozen layers that a workspace's branches stand on.

use execd_proto::Result;
use rusqlite::Row;

use super::{Change, Store};

/// Which frozen layer a branch stands on.
#[derive(Clone, Debug)]
pub(crate) struct Frozen {
    /// Absent until the branch has one.
    pub layer: Option<String>,
    /// Nothing live lies beneath it.
    pub pinned: bool,
}

pub(crate) struct LayerRecord {
    pub name: String,
    pub pinned: bool,
    /// The next branch of its kind starts from it.
    pub is_newest: bool,
    /// Absent until it is measured.
    pub bytes: Option<u64>,
}

impl Store {
    pub async fn layers(&self, base: i64) -> Result<Vec<LayerRecord>> {
        let sql =
            "SELECT name, pinned, reusable AND sequence = max(sequence) OVER (PARTITION BY pinned), bytes
                   FROM frozen_layers WHERE base = ?";
        let read = |row: &Row| {
            Ok(LayerRecord {
                name: row.get(0)?,
                pinned: row.get(1)?,
                is_newest: row.get(2)?,
                bytes: row.get(3)?,
            })
        };
        self.rows(sql, [base], read).await
    }
}

impl Change<'_> {
    /// Makes a layer the newest of its kind, unless it is already known.
    pub fn add_layer(&self, base: i64, name: &str, pinned: bool) -> rusqlite::Result<()> {
        let sql = "INSERT OR IGNORE INTO frozen_layers VALUES (NULL, ?, ?, ?, true, NULL)";
        self.execute(sql, (base, name, pinned))
    }

    pub fn note_layer_size(&self, base: i64, name: &str, bytes: u64) -> rusqlite::Result<()> {
        self.execute("UPDATE frozen_layers SET bytes = ? WHERE base = ? AND name = ?", (bytes, base, name))
    }

    pub fn forget_layer(&self, base: i64, name: &str) -> rusqlite::Result<()> {
        self.execute("DELETE FROM frozen_layers WHERE base = ? AND name = ?", (base, name))
    }
}
