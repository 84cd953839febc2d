//! Opening, making and managing workspaces: checks what a client asks, and hands it to the supervisor.

use std::collections::BTreeMap;

use execd_policy::project::{Git, git_in};
use execd_policy::{Backend, DirectoryId, HostPath, Image, Pulled, SecretValues, image};
use execd_proto::text::{check_name, is_name_char};
use execd_proto::*;
use execd_sandbox::user::User;

use super::gc::{self, KEPT_ORPHANS, Orphans};
use super::own_directory::OwnDirectory;
use super::project;
use super::route::Client;
use crate::account::{Charge, MAX_WORKSPACES};
use crate::cell::limits;
use crate::lock;
use crate::outbox::Named;
use crate::secrets::Values;
use crate::store::{Operation, Record, Setup, fresh_key};
use crate::workspace::{Claim, Opening, WorkspaceAction, WorkspaceMessage};

/// Resolves the cell that a client wants, with `owner`'s rights.
pub(super) async fn resolve(
    client: &Client,
    owner: &User,
    wanted: Open,
) -> Result<(Setup, Option<DirectoryId>)> {
    let mut image = None;
    if wanted.policy.as_ref().is_some_and(|it| !it.image.is_empty()) {
        // A wrong directory is found before a pull is waited for.
        let (directory, host_paths) = (wanted.directory.clone(), client.host.host_paths.clone());
        let find =
            move || execd_policy::resolve(&directory, &Policy::default(), &BTreeMap::new(), &host_paths);
        let root = client.host.acting_as(owner, find).await??.root;
        image = Some(Box::pin(pull(client, owner, &wanted, Some(&root))).await?.1);
    }
    resolve_in(client, owner, wanted, image).await
}

/// Refuses a cell that this host cannot build.
fn admit(client: &Client, wanted: &Open) -> Result<Backend> {
    let backend = Backend::named(&wanted.backend)?;
    client.host.config.admit(backend)?;
    wanted
        .policy
        .iter()
        .try_for_each(|it| image::check(it).and_then(|()| backend.admit(it)))
        .map(|()| backend)
}

/// The image that a client wants for the workspace at `root`, pulled if the owner lacks it.
async fn pull(
    client: &Client,
    owner: &User,
    wanted: &Open,
    root: Option<&HostPath>,
) -> Result<(Pulled, Image)> {
    admit(client, wanted)?;
    let (policy, caller) =
        (wanted.policy.clone().unwrap_or_default(), wanted.caller.clone().unwrap_or_default());
    let pulled = client.while_connected(client.host.images.ensure(owner, &policy.image, &caller)).await?;
    Image::new(pulled.clone(), &policy, root).map(|image| (pulled, image))
}

/// As [`resolve`], once the image is known.
async fn resolve_in(
    client: &Client,
    owner: &User,
    wanted: Open,
    image: Option<Image>,
) -> Result<(Setup, Option<DirectoryId>)> {
    let (backend, host_paths) = (admit(client, &wanted)?, client.host.host_paths.clone());
    let (policy, Caller { env, secrets, .. }) =
        (wanted.policy.unwrap_or_default(), wanted.caller.unwrap_or_default());
    let uid = owner.uid;
    let resolve = move || {
        let history = policy.history;
        let (mut policy, linked) =
            execd_policy::resolve_with_links(&wanted.directory, &policy, image, &env, &host_paths)?;
        let spellings = [Some(&wanted.directory), env.get("PWD")].into_iter().flatten();
        spellings.filter_map(|it| path::from_wire(it)).for_each(|given| policy.add_spelling(&given));
        limits::means(&policy.limits)?;
        let (directory, had_git) = (DirectoryId::of(&policy.root), git_in(&policy.root, uid) != Git::None);
        let values =
            Values { of_policy: SecretValues::bind(&policy.net.secrets, &secrets)?, ..Values::default() };
        Ok::<_, Error>((Setup { history, had_git, values, ..Setup::new(backend, policy) }, directory, linked))
    };
    let (setup, directory, linked) = client.host.acting_as(owner, resolve).await??;
    // A symlink in a granted writable path is as untrusted as one in the workspace: commands can change it.
    if !linked.is_empty()
        && let Some(record) = client.host.store.record_on(owner.uid, &setup.policy.root.to_string()).await?
    {
        linked.iter().try_for_each(|it| execd_policy::distrust_links(it, record.setup.granted.writable()))?;
    }
    Ok((setup, directory))
}

pub(crate) async fn open(client: &Client, request: &Open) -> Result<Workspace> {
    let (directory, subdirectory) = match request.project {
        true => project::find(client, request).await.map(|(top, within)| (top.to_string(), within))?,
        false => (request.directory.clone(), String::new()),
    };
    if request.dry_run {
        return Ok(Workspace { directory, subdirectory, ..Workspace::default() });
    }
    Ok(Workspace { subdirectory, ..open_exactly(client, &Open { directory, ..request.clone() }).await? })
}

async fn open_exactly(client: &Client, request: &Open) -> Result<Workspace> {
    let Client { host, user, who, .. } = client;
    let (setup, directory) = resolve(client, user, request.clone()).await?;
    setup.values.of_policy.require(&setup.policy.net.secrets)?;
    let root = &setup.policy.root;
    let _turn = host.workspaces.claim(user.uid, Claim::Directory(root.clone())).await;
    let record = match host.store.record_on(user.uid, &root.to_string()).await? {
        Some(record) => record,
        None => {
            let _room = reserve_slot(client).await?;
            let record = Record::new(name_for(root), user.clone(), false, setup.clone());
            host.store.write(|change| change.save(&record)).await?;
            record
        }
    };
    let named = &client.responder.outbox.named;
    let (secrets, image) = (setup.values.of_policy.clone(), setup.policy.image.clone());
    match request.policy {
        Some(_) => lock(named).insert(record.key, Named { secrets, image }),
        None => lock(named).remove(&record.key),
    };
    let opening = Opening {
        insists: request.policy.is_some() || !request.backend.is_empty(),
        holder: client.responder.outbox.clone(),
        owner: user.clone(),
        who: *who,
        setup,
        directory,
    };
    client.postponed.open(&host.workspaces.supervise(record), opening, request.encoded_len()).await
}

/// A readable name for a directory's workspace. Its `+` keeps it apart from every name that users can choose.
fn name_for(directory: &std::path::Path) -> String {
    let base = directory.file_name().unwrap_or_default().to_string_lossy();
    let base: String = base.chars().filter(|&c| is_name_char(c)).skip_while(|c| *c == '-').take(32).collect();
    format!("{base}+{}", &blake3::hash(directory.as_os_str().as_encoded_bytes()).to_hex()[..12])
}

/// Counts one more workspace against its owner's limit. Keep the charge until it is recorded.
async fn reserve_slot(Client { host, user, responder, .. }: &Client) -> Result<Charge> {
    let unrecorded = &responder.outbox.account.unrecorded;
    let count = host.store.count_records(user.uid).await?;
    if count + unrecorded.used() >= MAX_WORKSPACES {
        gc::orphans(host, user.uid, Orphans::ForRoom, false).await?;
    } else if count > KEPT_ORPHANS && count.is_multiple_of(KEPT_ORPHANS) {
        let (host, uid, working) = (host.clone(), user.uid, host.work.enter());
        tokio::spawn(async move { (gc::orphans(&host, uid, Orphans::Stale, false).await, working).0 });
    }
    if let Some(room) = unrecorded.charge(1, false)
        && host.store.count_records(user.uid).await? + unrecorded.used() <= MAX_WORKSPACES
    {
        return Ok(room);
    }
    let next = "Free some with `execctl gc` or `execctl workspace destroy`.";
    let error = Error::new(Code::Busy, format_args!("you have {MAX_WORKSPACES} workspaces already"), next);
    Err(error.with_retry(Retry::AfterChange))
}

pub(crate) async fn create(client: &Client, request: &Create, operation: Operation) -> Result<Reply> {
    let (Client { host, user, .. }, name) = (client, &request.name);
    check_name(name, "workspace")?;
    let _name = host.workspaces.claim(user.uid, Claim::Name(name.clone())).await;
    if host.store.record_named(user.uid, name).await?.is_some() {
        let next = "Choose another name, or destroy that workspace first.";
        return Err(Error::new(Code::Exists, format_args!("there is already a workspace {name:?}"), next));
    }
    let Create { directory, policy, backend, caller, .. } = request.clone();
    let wanted = Open { directory, policy, backend, caller, ..Open::default() };
    if !wanted.directory.is_empty() {
        let (setup, _) = resolve(client, user, wanted).await?;
        return Box::pin(record(client, request, setup, fresh_key(), operation)).await;
    }
    if wanted.policy.as_ref().is_none_or(|it| it.image.is_empty()) {
        return Err(Error::invalid(
            "a workspace needs a directory or an image",
            "Name its directory, or pass `--image`.",
        ));
    }
    let (pulled, image) = Box::pin(pull(client, user, &wanted, None)).await?;
    let own = Box::pin(OwnDirectory::new(host, user, &pulled, &image)).await?;
    let created = async {
        let wanted = Open { directory: own.tree.to_string(), ..wanted };
        let (setup, _) = resolve_in(client, user, wanted, Some(image)).await?;
        record(client, request, setup, own.key, operation).await
    };
    let created = Box::pin(created).await;
    own.settle(host).await;
    created
}

/// Makes a workspace whose name the caller has claimed.
async fn record(
    client: &Client,
    request: &Create,
    setup: Setup,
    key: i64,
    operation: Operation,
) -> Result<Reply> {
    let (Client { host, user, .. }, root) = (client, setup.policy.root.clone());
    setup.values.of_policy.require(&setup.policy.net.secrets)?;
    let _directory = host.workspaces.claim(user.uid, Claim::Directory(root.clone())).await;
    let mut wanted = Record { key, ..Record::new(request.name.clone(), user.clone(), true, setup) };
    wanted.running = !request.no_start;
    match host.store.record_on(user.uid, &root.to_string()).await? {
        Some(other) if other.named => {
            let message = format_args!("{root} is already the workspace {:?}", other.name);
            Err(Error::new(Code::Exists, message, "Use that workspace, or destroy it first."))
        }
        Some(opened) => {
            host.workspaces.supervise(opened).perform(WorkspaceAction::TakeName(wanted), operation).await
        }
        None => {
            let _room = reserve_slot(client).await?;
            // Until it is recorded, nobody else can find it.
            let unrecorded = host.workspaces.supervise(Record { running: false, ..wanted.clone() });
            unrecorded.perform(WorkspaceAction::Create(wanted), operation).await
        }
    }
}

pub(crate) async fn set_history(
    client: &Client,
    request: &SetHistory,
    operation: Operation,
) -> Result<Reply> {
    client.workspace()?.perform(WorkspaceAction::SetHistory { on: request.on }, operation).await
}

pub(crate) async fn give_secrets(client: &Client, request: &GiveSecrets) -> Result<Workspace> {
    let (workspace, values) = (client.workspace()?, request.caller.clone().unwrap_or_default().secrets);
    client.require_owner(&workspace.record().await?)?;
    workspace.ask(|to| WorkspaceMessage::GiveSecrets { values, who: client.who, to }).await
}

pub(crate) async fn rebuild(client: &Client, request: &Rebuild, operation: Operation) -> Result<Reply> {
    let workspace = client.host.workspaces.find(client.who, &request.name).await?;
    let Record { owner, setup: current, .. } = workspace.record().await?;
    // If root rebuilds another user's workspace, root's environment must not shape it.
    let given = request.caller.clone().filter(|_| client.user.uid == owner.uid);
    let keeps_variables = given.as_ref().is_none_or(|it| it.env.is_empty() && !it.secrets.is_empty());
    let mut caller = given.unwrap_or_default();
    if keeps_variables {
        caller.env = current.policy.variables();
    }
    caller.env.extend(current.policy.spelling().map(|it| ("PWD".into(), it.to_string())));
    let mut wanted = Open {
        directory: current.policy.root.to_string(),
        policy: request.policy.clone().or_else(|| Some(current.policy.to_proto_as_given())),
        backend: if request.backend.is_empty() { current.backend.name() } else { &request.backend }.into(),
        caller: Some(caller),
        ..Open::default()
    };
    let names_image = request.policy.as_ref().is_some_and(|it| !it.image.is_empty());
    let (mut setup, _) =
        match current.policy.image.clone().filter(|it| it.own_directory || request.policy.is_none()) {
            None => resolve(client, &owner, wanted).await?,
            // The name may lead to another image by now, and what commands have changed belongs to this one.
            Some(kept) if !names_image => resolve_in(client, &owner, wanted, Some(kept)).await?,
            Some(old) => {
                let policy = wanted.policy.get_or_insert_default();
                policy.workdir =
                    Some(policy.workdir.clone()).filter(|it| !it.is_empty()).unwrap_or(old.workdir.into());
                let (_, image) = Box::pin(pull(client, &owner, &wanted, None)).await?;
                resolve_in(client, &owner, wanted, Some(image)).await?
            }
        };
    // A rule that stays keeps its value, unless another is given.
    let given = std::mem::replace(&mut setup.values.of_policy, current.values.of_policy);
    setup.values.of_policy.add(&given);
    setup.values.of_policy.retain(&setup.policy.net.secrets);
    setup.values.of_policy.require(&(&setup.policy.net.secrets - &current.policy.net.secrets))?;
    if request.policy.is_none() && setup.policy.to_proto() != current.policy.to_proto() {
        let message = "a path in the workspace's policy now leads somewhere else";
        let next = "Check those paths, then rebuild with the policy named.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    if setup.policy.root != current.policy.root {
        let message = format_args!("{} is now a symlink to {}", current.policy.root, setup.policy.root);
        let next = "Put the directory back, or create a workspace on the other.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    let fresh_home = request.fresh_home;
    workspace.perform(WorkspaceAction::Rebuild { setup, fresh_home }, operation).await
}
