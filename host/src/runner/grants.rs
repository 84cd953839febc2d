//! Bringing a live cell's mounts and network in line with its policy and grants.

use std::sync::Arc;

use execd_policy::{Granted, NetPolicy, ResolvedPolicy, SecretValues};
use execd_proto::{Error, Result};
use tokio::net::TcpSocket;

use super::Runner;
use super::relay::Relay;
use crate::cell::Regranted;
use crate::network::{Egress, Network};
use crate::store::Setup;

impl Runner {
    /// All that a cell has on top of the policy of `setup`, and the values of all its secrets.
    pub fn granted_with(&self, setup: &Setup) -> (Granted, SecretValues) {
        let mut parts = vec![(setup.granted.clone(), setup.values.of_grants.clone())];
        parts
            .extend(self.host.temporary.in_force(self.place(), |it| (it.granted.clone(), it.values.clone())));
        parts.push((Granted::default(), setup.values.of_policy.clone()));
        parts.extend(self.lease.as_ref().map(|lease| (lease.granted.clone(), lease.values.clone())));
        let mut values = SecretValues::default();
        parts.iter().for_each(|(_, more)| values.add(more));
        (Granted::sum(parts.into_iter().map(|(granted, _)| granted)), values)
    }

    /// Serves a new cell's proxy, ports and sockets, if its backend has them.
    pub(super) async fn open_network(&mut self) -> Result<()> {
        let Some(relay) = self.lifecycle.cell_mut() else { return Ok(()) };
        let Some(entrances) = relay.cell.take_entrances() else { return Ok(()) };
        relay.network = Some(Network::open(entrances, &self.host, &self.record)?);
        self.apply_network(&self.record.setup.policy.clone()).await.map(drop)
    }

    /// Puts the policy's hosts, ports and sockets in force in the live cell, if there is one: all or, after an error,
    /// none. Says which open connections are outside them, one sentence each.
    pub(super) async fn apply_network(&mut self, policy: &ResolvedPolicy) -> Result<Vec<String>> {
        let (mut policy, (granted, values)) = (policy.clone(), self.granted_with(&self.record.setup));
        policy.writable.extend(granted.writable().cloned());
        // An agent cannot be given new variables, so it is ready for a secret from the start.
        let expects_secrets = self.lease.is_some();
        match self.lifecycle.cell_mut().map(Box::as_mut) {
            Some(Relay { cell, network: Some(network), .. }) => {
                network.apply(cell, &policy, &values, expects_secrets).await
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Brings the live cell in line with the grants. After an error it may be half changed, so it is killed.
    pub async fn apply_grants(&mut self) -> Result<Regranted> {
        let applied = async {
            let (granted, _) = self.granted_with(&self.record.setup);
            self.temporary = self.host.temporary.in_force(self.place(), |it| it.id.clone());
            let Some(relay) = self.lifecycle.cell_mut() else { return Ok(Regranted::default()) };
            let (host, policy) = (&self.host, &self.record.setup.policy);
            let mut done =
                relay.cell.regrant(&host.config.launcher, policy, &granted, &host.host_paths).await?;
            let kept = host.state.folder(self.record.workspace_key()).join("kept");
            let kept =
                self.lease.as_ref().and_then(|lease| Some(kept.join(lease.directory.as_ref()?).into()));
            relay.cell.show_kept(&host.config.launcher, kept).await?;
            self.regrant_network(&granted, &mut done).await.map(|()| done)
        };
        applied.await.inspect_err(|error| self.give_up_cell(error))
    }

    async fn regrant_network(&mut self, granted: &Granted, done: &mut Regranted) -> Result<()> {
        let policy = self.record.setup.policy.clone();
        let all = ResolvedPolicy { net: granted.net_with(&policy), ..policy.clone() };
        if let Ok(still_open) = self.apply_network(&all).await {
            done.held.extend(still_open);
            return Ok(());
        }
        // A command may have bound a granted port. Add the services one by one, so that only that grant fails.
        let NetPolicy { rules, secrets, .. } = all.net;
        let mut most = ResolvedPolicy { net: NetPolicy { rules, secrets, ..policy.net.clone() }, ..policy };
        for (name, service) in granted.services() {
            let wider = ResolvedPolicy { net: service.net_with(&most), ..most.clone() };
            match self.apply_network(&wider).await {
                Ok(_) => most = wider,
                Err(error) => done.missing.push((name, error.message)),
            }
        }
        done.held.extend(self.apply_network(&most).await?);
        Ok(())
    }

    pub fn give_up_cell(&mut self, error: &Error) {
        if let Some(relay) = self.lifecycle.cell_mut() {
            relay.kill_for(format!("could not be given its grants ({})", error.message));
        }
    }

    pub(super) async fn socket_inside(&mut self, ipv6: bool) -> Result<Option<(TcpSocket, Arc<Egress>)>> {
        let Some(Relay { cell, network: Some(network), .. }) = self.lifecycle.cell_mut().map(Box::as_mut)
        else {
            return Ok(None);
        };
        Ok(Some((cell.tcp_socket(&self.host.config.launcher, ipv6).await?, network.egress.clone())))
    }
}
