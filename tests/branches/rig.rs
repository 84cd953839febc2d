//! The sandbox's own host, made to fail.

use super::*;

/// The sandbox's own host, started by the test. It is shut down when this is dropped.
pub struct Host<'a> {
    sandbox: &'a Sandbox,
    pub process: Child,
}

impl<'a> Host<'a> {
    /// A host that kills itself at the named step, if it ever gets there.
    pub fn dying_at(sandbox: &'a Sandbox, step: &str) -> Self {
        Self::start(sandbox, sandbox.client().env("EXECD_CRASH_AT", step))
    }

    /// A host under `trip.c`, whose `fuse` and `hold` are in `sandbox.outside`.
    pub fn traced(sandbox: &'a Sandbox) -> Option<Self> {
        sandbox.outside.compile("trip", include_str!("trip.c"));
        if !sandbox.outside.succeeds("./trip true") {
            skip("ptrace is not allowed here");
            return None;
        }
        let mut trip = sandbox.outside.command(sandbox.outside.path("trip"));
        Some(Self::start(sandbox, trip.env("HOME", &sandbox.home.root).arg(sandbox.path_of("execctl"))))
    }

    fn start(sandbox: &'a Sandbox, execctl: &mut Command) -> Self {
        sandbox.ctl("shutdown").ok();
        let process = execctl.arg("serve").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let socket = sandbox.own_socket();
        let answers =
            || sandbox.execctl(&["--socket", socket.to_str().unwrap(), "workspace", "list"]).code == Some(0);
        eventually("the host answers", answers);
        Self { sandbox, process }
    }
}

impl Drop for Host<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.sandbox.outside.path("hold"));
        if matches!(self.process.try_wait(), Ok(None)) {
            self.sandbox.ctl("shutdown");
            let _ = self.process.wait();
        }
    }
}
