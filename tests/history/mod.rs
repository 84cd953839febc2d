//! History: steps, checkpoints, rewinds and forks.
