//! What the committer makes of its files, as plain values for the targets in `fuzz/`.

use std::io;

use execd_proto::Message;
use execd_tree::Root;

use super::base::notes::Notes;
pub use super::history::fuzzing::read_history;
pub use super::repository::fuzzing::{is_ref_name, merge_reflogs, rewrite_ref};

/// Each record of the `notes` in `dir` that holds. With `rewrites`, the file is then written anew.
pub fn read_notes(dir: &Root, has_landed: bool, rewrites: bool) -> io::Result<Vec<Vec<u8>>> {
    let (mut notes, records) = Notes::open(dir, |_| has_landed)?;
    if rewrites { notes.rewrite(dir, &records) } else { notes.save() }?;
    Ok(records.iter().map(Message::encode_to_vec).collect())
}
