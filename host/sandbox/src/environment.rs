//! The variables that commands start with, and the name of their user.

use std::collections::BTreeMap;

use execd_policy::image::USER;
use execd_policy::net::variables;
use execd_policy::{Image, ResolvedPolicy, toolchains};

pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn defaults() -> BTreeMap<String, String> {
    [("PATH".into(), USUAL_PATH.into()), ("LANG".into(), "C.UTF-8".into())].into()
}

/// The defaults, then the owner's toolchain variables, then the policy's. Reads the cell's `/etc/passwd`.
pub fn variables(policy: &ResolvedPolicy, uid: u32) -> BTreeMap<String, String> {
    let passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let name = entry_of(&passwd, uid).and_then(|entry| entry.split(':').next());
    let mut env = defaults();
    env.extend(policy.env.clone().into_iter().filter(|(name, _)| !toolchains::is_only_read(name)));
    env.insert("HOME".into(), policy.home.to_string_lossy().into());
    env.extend(name.into_iter().flat_map(|name| ["USER", "LOGNAME"].map(|it| (it.into(), name.into()))));
    env.extend(policy.policy_env.clone());
    env
}

/// The same in an image, whose own take the place of the owner's. The cell's proxy stays the way out.
pub fn in_image(policy: &ResolvedPolicy, image: &Image) -> BTreeMap<String, String> {
    let mut env = defaults();
    env.extend(
        [("HOME", "/root"), ("USER", USER), ("LOGNAME", USER)].map(|(name, it)| (name.into(), it.into())),
    );
    env.extend(image.env.clone().into_iter().chain(variables::for_cell()).chain(policy.policy_env.clone()));
    env
}

/// The line for an id in the text of `/etc/passwd` or `/etc/group`.
pub fn entry_of(database: &str, id: u32) -> Option<&str> {
    database.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()))
}
