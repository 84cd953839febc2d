//! Which workspace an `open` of a project means.

use execd_policy::HostPath;
use execd_policy::project::{self, Candidate, Git};
use execd_proto::path::{from_wire, to_wire};
use execd_proto::{Open, Result};

use super::route::Client;
use crate::store::Record;

/// The project's top, and where the request's directory lies in it.
pub(super) async fn find(Client { host, user, .. }: &Client, request: &Open) -> Result<(HostPath, String)> {
    let home = request.caller.as_ref().and_then(|caller| from_wire(caller.env.get("HOME")?));
    let (directory, owner) = (request.directory.clone(), user.clone());
    let look = move || project::candidates(&directory, owner.uid, [home, owner.home()]);
    let mut known = Vec::new();
    for candidate in host.acting_as(user, look).await?? {
        let record = host.store.record_on(user.uid, &candidate.directory.to_string()).await?;
        known.push((candidate, record));
    }
    let (here, own) = &known[0];
    let has_run_here = match own.as_ref().filter(|_| !request.for_id.is_empty()) {
        Some(own) => host.store.knows(own.scope(), &request.for_id).await?,
        None => false,
    };
    let top = &top(&known).filter(|_| !has_run_here).unwrap_or(here).directory;
    let within = here.directory.strip_prefix(top).map(to_wire);
    Ok((top.clone(), within.unwrap_or_default()))
}

/// A name comes first, so that a planted `.git` takes nobody out from under a named workspace's policy.
fn top(known: &[(Candidate, Option<Record>)]) -> Option<&Candidate> {
    if let Some((named, _)) = known.iter().find(|(_, record)| record.as_ref().is_some_and(|it| it.named)) {
        return Some(named);
    }
    // A command that removes a `.git` must not open the repository around it to the next command.
    let was_top = |record: &Option<Record>| record.as_ref().is_some_and(|it| it.setup.had_git);
    let (nearest, record) = known.iter().find(|(it, record)| it.git != Git::None || was_top(record))?;
    (nearest.git == Git::Own || (nearest.git == Git::None && was_top(record))).then_some(nearest)
}
