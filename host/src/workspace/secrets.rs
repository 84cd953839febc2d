//! Taking the values of a workspace's secrets again.

use std::collections::BTreeMap;

use execd_policy::SecretValues;
use execd_proto::{Code, Error, Result, Workspace};

use super::WorkspaceSupervisor;
use crate::secrets::Values;
use crate::store::{Record, Who};

impl WorkspaceSupervisor {
    pub async fn give_secrets(&mut self, given: BTreeMap<String, String>, who: Who) -> Result<Workspace> {
        let Record { named, setup, .. } = self.record();
        // The policy of a workspace without a name is its caller's, who brings the values.
        let (of_policy, of_grants) = (
            if *named { &setup.policy.net.secrets } else { &Default::default() },
            &setup.granted.net.secrets,
        );
        if let Some(name) =
            given.keys().find(|name| of_policy.iter().chain(of_grants).all(|it| it.name != **name))
        {
            let message = format_args!("the workspace keeps no secret {name:?}");
            return Err(Error::new(Code::NotFound, message, "Name one that `execctl workspace show` lists."));
        }
        let mut values = setup.values.clone();
        values.of_policy.add(&SecretValues::bind(of_policy, &given)?);
        values.of_grants.add(&SecretValues::bind(of_grants, &given)?);
        self.set_values(values).await?;
        self.runner.audit(who, "give_secrets", "ok").await;
        Ok(self.runner.describe())
    }

    /// Puts values in force, in the live cells too.
    pub(super) async fn set_values(&mut self, values: Values) -> Result<()> {
        if values != self.record().setup.values {
            let mut record = self.record().clone();
            record.setup.values = values;
            self.store().write(|change| change.save(&record)).await?;
            self.runner.record = record;
            self.apply_grants().await;
        }
        Ok(())
    }
}
