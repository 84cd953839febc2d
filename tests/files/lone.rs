//! The real `execd` program with a journal, and a client that waits for each reply.

use super::*;

pub fn journalled(sandbox: &Sandbox) -> Lone<Wire> {
    under(sandbox, &[])
}

/// Starts it as the last arguments of `wrapper`, in the workspace's parent.
pub fn under(sandbox: &Sandbox, wrapper: &[&str]) -> Lone<Wire> {
    let mut command = sandbox.outside.command("sh");
    command.args(["-c", r#"umask 022; exec "$@" 3<&0 </dev/null"#, "sh"]).args(wrapper);
    command.arg(sandbox.path_of("execd"));
    Lone::blocking(command.words("--workspace work --state state --unconfined").stdout(Stdio::null()))
}

impl Lone<Wire> {
    pub fn recall(&self, id: &str) -> Option<Reply> {
        let reply = self.call(Recall { id: id.into() }).unwrap().reply;
        (!reply.is_empty()).then(|| Reply::decode(reply).unwrap())
    }

    pub fn kill(mut self) {
        self.process.0.kill().unwrap();
    }
}
