//! Keeping a live cell's hidden and read-only paths covered: what the lookout finds, a launcher mounts.

use std::sync::{Arc, Mutex, PoisonError};

use execd_policy::HostPath;
use execd_proto::{Error, Result};
use execd_sandbox::order::{Cover, Spec, failed};
use execd_sandbox::user::User;

use super::launcher::in_time;
use super::lookout::Lookout;

/// The paths of one order. Escaping can make them five times as long, and they must still fit a packet.
const ORDER_BYTES: usize = 16 << 10;

pub(super) struct Guard {
    owner: User,
    root: HostPath,
    overlaid: bool,
    lookout: Arc<Mutex<Lookout>>,
}

impl Guard {
    /// `None` if the policy guards nothing.
    pub fn new(spec: &Spec) -> Result<Option<Self>> {
        Ok(Lookout::new(&spec.policy)?.map(|lookout| Self {
            owner: spec.owner.clone(),
            root: spec.policy.root.clone(),
            overlaid: spec.branch.is_some(),
            lookout: Arc::new(lookout.into()),
        }))
    }

    /// The orders for all that has appeared since this was last asked. After an error some of that is lost.
    pub async fn orders(&self) -> Result<Vec<Cover>> {
        // It is locked only by a look that failed or never came back.
        let lost = |_| Error::internal("the search for hidden files has failed");
        if !self.lookout.try_lock().map_err(lost)?.has_news() {
            return Ok(Vec::new());
        }
        let (owner, lookout) = (self.owner.clone(), self.lookout.clone());
        let look = move || owner.acting(|| lookout.lock().unwrap_or_else(PoisonError::into_inner).look());
        let looked =
            async { tokio::task::spawn_blocking(look).await.map_err(Error::internal)?.map_err(failed)? };

        let (mut orders, mut room) = (Vec::<Cover>::new(), 0);
        for found in in_time(looked).await? {
            let bytes = found.path.as_os_str().len() + 8;
            if bytes > room {
                let (owner, root) = (self.owner.clone(), self.root.clone());
                orders.push(Cover { owner, root, overlaid: self.overlaid, found: Vec::new() });
                room = ORDER_BYTES;
            }
            room -= bytes;
            if let Some(order) = orders.last_mut() {
                order.found.push(found);
            }
        }
        Ok(orders)
    }
}
