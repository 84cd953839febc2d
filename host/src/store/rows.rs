//! The JSON in the store's columns and in `rebuild.json`.
//!
//! Each value is stored through a row type of its own. In the tables below, the name before the colon is the stored
//! one, and never changes. The name after `=>` is the field in the code, which may. A field that a released format
//! lacks needs `#[serde(default)]`.

use std::collections::{BTreeMap, BTreeSet};

use execd_policy::net::rule::Rule;
use execd_policy::{
    Backend, CellPath, DirectoryId, Granted, GrantedPath, HostPath, Image, Masks, NetPolicy, ResolvedPolicy,
    Restrictions, SecretRule,
};
use execd_proto::{Disposition, GrantTerm, Limits, Policy};
use execd_sandbox::user::User;
use rusqlite::types::Type;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{
    Deciding, Entry, Fingerprint, Frozen, Intent, Journal, Operation, Role, RunPlan, Scope, Setup, Step,
    Terms, Who,
};
use crate::secrets::Values;

pub(super) trait Stored {
    type Row: Serialize + DeserializeOwned;

    fn to_row(&self) -> Self::Row;
    fn from_row(row: Self::Row) -> Self;
}

pub(super) fn to_json(value: &impl Stored) -> rusqlite::Result<String> {
    serde_json::to_string(&value.to_row())
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub(super) fn from_json<T: Stored>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    let read = serde_json::from_str(row.get_ref(column)?.as_str()?);
    read.map(T::from_row)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

macro_rules! stored {
    ($(<$item:ident: $bound:path>)? [$ty:ty] as $row:ty, |$value:ident| $to:expr, $from:expr) => {
        impl$(<$item: Stored + $bound>)? Stored for $ty {
            type Row = $row;

            fn to_row(&self) -> $row {
                let $value = self;
                $to
            }

            fn from_row($value: $row) -> Self {
                $from
            }
        }
    };
}

/// For types that have no field name of ours: they are plain values, or the protocol fixes their form.
macro_rules! as_they_are {
    ($($ty:ty),*) => { $(stored!([$ty] as Self, |it| it.to_owned(), it);)* };
}

macro_rules! enums {
    ($($row:ident($ty:ident) { $($stored:ident => $variant:ident),* })*) => {$(
        #[derive(Serialize, Deserialize)]
        #[allow(non_camel_case_types, reason = "the format")]
        pub(super) enum $row { $($stored),* }

        stored!([$ty] as $row, |it| match it { $($ty::$variant => $row::$stored),* }, match it { $($row::$stored => $ty::$variant),* });
    )*};
}

macro_rules! structs {
    ($($(#[$outer:meta])* $row:ident($ty:ident) { $($(#[$inner:meta])* $stored:ident: $of:ty => $field:ident,)* })*) => {$(
        #[derive(Serialize, Deserialize)]
        $(#[$outer])*
        pub(super) struct $row { $($(#[$inner])* $stored: <$of as Stored>::Row),* }

        stored!([$ty] as $row, |it| $row { $($stored: it.$field.to_row()),* }, $ty { $($field: Stored::from_row(it.$stored)),* });
    )*};
}

as_they_are!(bool, u16, u32, u64, i64, String, [u8; 17], (i64, u32), BTreeMap<String, String>);
as_they_are!(
    HostPath,
    CellPath,
    (HostPath, HostPath),
    Rule,
    SecretRule,
    Policy,
    Limits,
    Disposition,
    GrantTerm
);
// Secrets are never stored.
stored!([Values] as (), |_it| (), Values::default());
stored!([Scope] as i64, |it| it.0, Scope(it));
stored!(<T: Sized> [Option<T>] as Option<T::Row>, |it| it.as_ref().map(T::to_row), it.map(T::from_row));
stored!(<T: Sized> [Vec<T>] as Vec<T::Row>, |it| it.iter().map(T::to_row).collect(), it.into_iter().map(T::from_row).collect());
stored!(<T: Ord> [BTreeSet<T>] as Vec<T::Row>, |it| it.iter().map(T::to_row).collect(), it.into_iter().map(T::from_row).collect());

enums! {
    BackendRow(Backend) { namespaces => Namespaces, landlock => Landlock, runsc => Runsc }
    RoleRow(Role) { Operator => Operator, Agent => Agent, Host => Host }
    StepRow(Step) { Proving => Proving, Proved => Proved, Failed => Failed }
}

structs! {
    UserRow(User) { uid: u32 => uid, gid: u32 => gid, groups: Vec<u32> => groups, }
    SetupRow(Setup) {
        backend: Backend => backend, view: ResolvedPolicy => policy, #[serde(default)] granted: Granted => granted,
        revision: u64 => revision, build: u64 => build, home: u64 => home,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] history: bool => history,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] had_git: bool => had_git,
        #[serde(skip)] values: Values => values,
    }
    PolicyRow(ResolvedPolicy) {
        root: HostPath => root, home: HostPath => home,
        readable: Vec<HostPath> => readable, writable: Vec<HostPath> => writable,
        aliases: Vec<(HostPath, HostPath)> => aliases,
        writable_git_config: bool => writable_git_config,
        env: BTreeMap<String, String> => env,
        #[serde(default)] writable_settings: Vec<HostPath> => writable_settings,
        #[serde(default)] policy_env: BTreeMap<String, String> => policy_env,
        #[serde(default)] guarded: Masks => masks,
        #[serde(default)] devices: Vec<HostPath> => devices,
        #[serde(default)] reach: NetPolicy => net,
        #[serde(default)] limits: Limits => limits,
        #[serde(default, skip_serializing_if = "Option::is_none")] image: Option<Image> => image,
    }
    ImageRow(Image) {
        name: String => name, id: String => id, rootfs: HostPath => rootfs, env: BTreeMap<String, String> => env,
        workdir: CellPath => workdir, overrules_user: bool => overrules_user, own_directory: bool => own_directory,
    }
    #[derive(Default)]
    MasksRow(Masks) { hide: Vec<String> => hide, read_only: Vec<HostPath> => read_only, }
    #[derive(Default)] #[serde(default)]
    NetRow(NetPolicy) {
        rules: BTreeSet<Rule> => rules, ports: BTreeSet<u16> => ports, sockets: BTreeSet<HostPath> => sockets,
        #[serde(skip_serializing_if = "Vec::is_empty")] secrets: BTreeSet<SecretRule> => secrets,
    }
    #[derive(Default)] #[serde(default)]
    RestrictionsRow(Restrictions) {
        guarded: Masks => masks, limits: Limits => limits,
        #[serde(skip_serializing_if = "Option::is_none")] image: Option<Image> => image,
    }

    #[derive(Default)] #[serde(default)]
    TermsRow(Terms) {
        asked: Policy => asked, resolved: Granted => resolved, granted: Granted => granted,
        why: String => why, note: String => note, command: String => command,
        created_ms: i64 => created_ms, revision: u64 => revision,
        term: GrantTerm => term, cell: Option<i64> => cell, branch: String => branch,
    }
    #[derive(Default)] #[serde(default)]
    GrantedRow(Granted) {
        paths: Vec<GrantedPath> => paths, reach: NetPolicy => net, settings: BTreeSet<HostPath> => settings,
        #[serde(skip_serializing_if = "Vec::is_empty")] unbound: BTreeSet<String> => unbound,
    }
    GrantedPathRow(GrantedPath) {
        place: HostPath => real, read_only: bool => read_only, is_dir: bool => is_dir,
        identity: DirectoryId => identity, alias: Option<HostPath> => alias,
    }
    DirectoryRow(DirectoryId) { inode: u64 => inode, born: (i64, u32) => born, }

    WhoRow(Who) { uid: u32 => uid, role: Role => role, }
    EntryRow(Entry) {
        who: Who => who, owner: u32 => owner, workspace: String => workspace, revision: u64 => revision,
        id: String => id, action: String => action, subject: String => subject,
    }
    IntentRow(Intent) {
        digest: [u8; 17] => digest, provable: bool => provable, entry: Entry => entry,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] ephemeral: bool => ephemeral,
        #[serde(default, skip_serializing_if = "Option::is_none")] run: Option<RunPlan> => run,
    }
    RunRow(RunPlan) {
        branch: String => branch, incarnation: String => incarnation, allow_sensitive: bool => allow_sensitive,
        on_success: Disposition => on_success, on_failure: Disposition => on_failure,
    }
    OperationRow(Operation) { scope: Scope => scope, intent: Intent => intent, dry_run: bool => dry_run, }
    DecidingRow(Deciding) {
        id: String => id, ticket: Operation => operation, #[serde(default)] was_open: bool => was_open,
    }
    FrozenRow(Frozen) { layer: Option<String> => layer, pinned: bool => pinned, fork: Option<String> => fork, }

    FingerprintRow(Fingerprint) { version: u32 => version, hash: String => hash, }
    JournalRow(Journal) {
        step: Step => step, source: Fingerprint => source, directory: Option<DirectoryId> => directory,
        replacement: Setup => replacement, ticket: Operation => operation,
    }
}
