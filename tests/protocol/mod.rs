//! The channel and the ledger.

mod frames;
mod ids;
pub mod requests;

use execd_proto::*;

use self::requests::*;
