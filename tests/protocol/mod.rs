//! The channel and the ledger.

mod frames;
mod ids;

use crate::harness::*;
