//! The committer's decisions by table, and the committer itself on real overlays.

mod committing;
mod decisions;
mod guarding;
mod scene;
mod showing;
