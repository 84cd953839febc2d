//! The Python client, and the frameworks that it has adapters for.

use std::sync::OnceLock;

use super::*;

/// A Python that has the client's dependencies, and a directory with the client as pip installs it.
pub fn python_client() -> Option<(PathBuf, &'static Path)> {
    static INSTALLED: OnceLock<PathBuf> = OnceLock::new();
    let python = python(&["anyio", "blake3", "grpc_tools", "hatchling", "pip", "pytest"])?;
    let installed = INSTALLED.get_or_init(|| {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("python-client");
        let _ = fs::remove_dir_all(&target);
        let pip = "-m pip install --no-build-isolation --no-deps --no-index --target";
        Command::new(&python).words(pip).arg(&target).arg(source("clients/python")).run().ok();
        target
    });
    Some((python, installed))
}

/// The frameworks' Python, as the sandbox's user. Its network has only loopback, and all that it starts ends with it.
/// If there is none, the test is reported as skipped.
pub fn python_with_frameworks(sandbox: &Sandbox) -> Option<Command> {
    let (python, (_, client)) = (source("target/frameworks/bin/python"), python_client()?);
    if !has_root() {
        return None;
    } else if !sandbox.command(&python).args(["-c", ""]).works() {
        skip("this user has no Python with the frameworks; `.ci/run setup` makes one in the checkout");
        return None;
    }
    // The shell stays, to collect orphans.
    let alone = r#"ip link set lo up; setpriv --reuid "$0" --regid "$0" --clear-groups "$@"; exit"#;
    let mut command = Command::new("unshare");
    command.words("--net --pid --fork --kill-child --mount-proc sh -ec").arg(alone);
    command.arg(sandbox.tree.owner.unwrap_or(0).to_string()).arg(python);
    let path = format!("{}:{PATH}:/usr/sbin", sandbox.path_of("execctl").parent().unwrap().display());
    command.env_clear().env("PATH", path).env("HOME", &sandbox.home.root).env("PYTHONPATH", client);
    command
        .env("TMPDIR", sandbox.outside.mkdir("tmp").root)
        .current_dir(&sandbox.tree.root)
        .stdin(Stdio::null());
    command.envs([("RAY_USAGE_STATS_ENABLED", "0"), ("HARBOR_TELEMETRY", "off")]);
    Some(command)
}
