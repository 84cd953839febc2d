//! The image process.
