//! A host as a value, for a server or for a program that embeds it.

use std::sync::Arc;

use execd_proto::{Channel, Error, Result};
use execd_sandbox::user::User;

use crate::api::{self, Api};
use crate::context::{Config, DRAIN};

/// A running host. It needs a tokio runtime with I/O and time enabled.
#[derive(Clone)]
pub struct Host(pub(crate) Arc<Api>);

impl Host {
    /// Takes the state directory, and brings back the workspaces that were running.
    pub fn open(config: Config) -> Result<Self> {
        Api::open(config).map(|(api, _)| Self(api))
    }

    /// A connection within this process, acting as its user.
    pub fn channel(&self) -> Result<Channel> {
        let (near, far) = Channel::pair().map_err(Error::internal)?;
        tokio::spawn(api::serve(self.0.clone(), far, User::current().map_err(Error::internal)?));
        Ok(near)
    }

    /// A client on such a connection.
    #[cfg(feature = "connect")]
    pub fn connect(&self) -> Result<execd_client::Client> {
        self.channel().map(execd_client::Client::new)
    }

    /// Gives running actions a few seconds to finish, ends every cell, and lets go of the state directory.
    pub async fn shutdown(&self) {
        self.0.drain(DRAIN).await;
        self.0.hang_up().await;
    }
}
