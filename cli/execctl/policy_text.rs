//! A policy in words: as the flags that name it, and as `workspace show` lists it.

use execd_policy::spelling::show_size;
use execd_proto::text::{shell_word, show_path};
use execd_proto::{Limits, Policy};

/// Names, each with any number of values.
type Lists = Vec<(&'static str, Vec<String>)>;

/// The flags that name a policy, without the values of its variables.
pub fn flags(policy: Policy) -> String {
    let [memory, pids, cpus, tmp_size] = limits(policy.limits.unwrap_or_default());
    let lists = vec![
        ("image", given(policy.image)),
        ("workdir", given(policy.workdir)),
        ("user", given(policy.user)),
        ("allow-read", policy.allow_read),
        ("allow-write", policy.allow_write),
        ("allow-net", policy.allow_net),
        ("allow-port", policy.allow_port.iter().map(u32::to_string).collect()),
        ("allow-socket", policy.allow_socket),
        ("allow-device", policy.allow_device),
        ("secret", policy.secrets),
        ("set-env", policy.env.into_keys().collect()),
        ("hide", policy.hide),
        ("read-only", policy.read_only),
        ("memory", memory),
        ("pids", pids),
        ("cpus", cpus),
        ("tmp-size", tmp_size),
    ];
    let git = policy.writable_git_config.then(|| "--allow-git-config".into());
    let flags = each(lists).map(|(flag, value)| format!("--{flag} {}", shell_word(&value)));
    Vec::from_iter(git.into_iter().chain(flags)).join(" ")
}

/// A label and a value for each thing that a policy names.
pub fn fields(policy: Policy, env_names: Vec<String>) -> impl Iterator<Item = (&'static str, String)> {
    let [memory, pids, cpus, tmp_size] = limits(policy.limits.unwrap_or_default());
    let paths = |paths: Vec<String>| paths.iter().map(|path| show_path(path).into()).collect();
    each(vec![
        ("image", given(policy.image)),
        ("workdir", paths(given(policy.workdir))),
        ("allow read", paths(policy.allow_read)),
        ("allow write", paths(policy.allow_write)),
        ("git config", vec![if policy.writable_git_config { "writable" } else { "read-only" }.into()]),
        ("allow net", policy.allow_net),
        ("allow port", policy.allow_port.iter().map(u32::to_string).collect()),
        ("allow socket", paths(policy.allow_socket)),
        ("allow device", paths(policy.allow_device)),
        ("secret", policy.secrets),
        ("hide", policy.hide),
        ("read-only", paths(policy.read_only)),
        ("env", env_names),
        ("memory", memory),
        ("pids", pids),
        ("cpus", cpus),
        ("tmp size", tmp_size),
    ])
}

/// Each limit as its flag takes it, if it is set.
fn limits(Limits { memory_bytes, pids, cpu_millis, tmp_bytes }: Limits) -> [Vec<String>; 4] {
    let limit = |limit: u64, show: fn(u64) -> String| Vec::from_iter((limit != 0).then(|| show(limit)));
    [
        limit(memory_bytes, show_size),
        limit(pids.into(), |pids| pids.to_string()),
        limit(cpu_millis.into(), |millis| (millis as f64 / 1000.0).to_string()),
        limit(tmp_bytes, show_size),
    ]
}

fn given(value: String) -> Vec<String> {
    if value.is_empty() { Vec::new() } else { vec![value] }
}

fn each(lists: Lists) -> impl Iterator<Item = (&'static str, String)> {
    lists.into_iter().flat_map(|(name, values)| values.into_iter().map(move |value| (name, value)))
}
