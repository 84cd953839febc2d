//! Giving a cell the files that go with secrets: a bundle that has its own CA, and git's logins.
//!
//! The network process writes the bundle to a file in memory, and a launcher copies that into the cell. Neither the
//! launcher nor the host parses it.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use execd_net::Order;
use execd_proto::{Action, Code, Error, Result, Retry};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Network, Origin, upstream};
use crate::cell::{Cell, in_time};
use crate::store::Who;

/// What a cell's files were made from.
#[derive(PartialEq)]
pub(super) struct Shown {
    ca_files: Option<BTreeSet<String>>,
    git_config: String,
}

impl Network {
    /// Makes or renews the files before a command, if it needs them.
    pub async fn prepare(&mut self, cell: &Cell, who: Who, action: &Action) -> Result<()> {
        if !self.egress.secrets().need_authority() {
            return Ok(());
        }
        let named = self.upstream_of(who, action).ca_files.into_iter().chain(cell.ca_files().iter().cloned());
        self.egress.secrets().ca_files.add(named.collect());
        Box::pin(self.renew(cell)).await
    }

    pub(super) async fn renew(&mut self, cell: &Cell) -> Result<()> {
        let egress = &self.egress;
        let (wanted, authority) = {
            let secrets = egress.secrets();
            (
                Shown { ca_files: secrets.ca_files.0.clone(), git_config: secrets.git_config() },
                secrets.authority.clone(),
            )
        };
        if self.shown.as_ref() == Some(&wanted) {
            return Ok(());
        }
        let bundle = memfd_create("bundle", MemfdFlags::CLOEXEC).map_err(Error::internal)?;
        let writing = egress.carry(Order::Certify(authority), [&bundle], Origin::default());
        in_time(async { Ok(writing.await.is_ok()) }).await?;
        let authority = egress.secrets().certified.take().ok_or_else(|| {
            let next = "Try again; if it lasts, show this to the operator.";
            let message = "the network process made no CA for the cell, and the host's log says why";
            Error::new(Code::Io, message, next).with_retry(Retry::Later)
        })?;
        cell.show_secrets(&egress.host.config.launcher, bundle.as_fd(), wanted.git_config.clone()).await?;
        egress.secrets().authority = Some(authority);
        self.shown = Some(wanted);
        Ok(())
    }
}

/// The owner's files of CAs that a cell with secrets trusts. Those of earlier commands stay, as they may still run.
#[derive(Default)]
pub(super) struct CaFiles(pub Option<BTreeSet<String>>);

impl CaFiles {
    fn add(&mut self, named: BTreeSet<String>) {
        let all = &self.0.take().unwrap_or_default() | &named;
        let fits = all.iter().map(|it| it.len() + 3).sum::<usize>() <= upstream::MAX_BYTES;
        self.0 = Some(if fits { all } else { named });
    }
}
