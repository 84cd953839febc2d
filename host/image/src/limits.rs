//! What an image may hold.

/// Layers in one image.
pub const MAX_LAYERS: usize = 256;
/// The size of the files in all of an image's layers.
pub const MAX_BYTES: u64 = 128 << 30;
/// Files, directories, links and whiteouts in all of them.
pub const MAX_ENTRIES: u64 = 2_000_000;
/// The length of all their paths and links' targets.
pub const MAX_NAME_BYTES: u64 = 256 << 20;
/// Directories within one another.
pub const MAX_DEPTH: usize = 256;
/// An index, a manifest or a config.
pub const MAX_DOCUMENT: u64 = 8 << 20;
/// A config's variables, working directory and user, as JSON.
pub const MAX_SETTINGS: usize = 32 << 10;
/// The process's memory. The client of registries reads a manifest or an error to its end, however long.
pub(crate) const MAX_MEMORY: u64 = 2 << 30;
