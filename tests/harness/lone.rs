//! The `execd` program on its own, with no host.

use super::*;

impl Sandbox {
    /// A shell in the workspace that runs `before`, and then becomes execd, with its stdin as descriptor 3.
    /// `before` may set `WRAPPER` to the words that come before the program.
    pub fn execd(&self, before: &str) -> Command {
        let mut shell = self.tree.command("sh");
        shell
            .args(["-c", &format!("{before}\nexec $WRAPPER \"$@\" 3<&0 </dev/null"), "sh"])
            .arg(self.path_of("execd"));
        shell
    }
}

/// A running execd and its peer, which is a `Client` or a [`Wire`].
pub struct Lone<C = Client> {
    pub client: C,
    pub process: Awaited,
}

/// Waits for the process when dropped. In a [`Lone`] that is after the client has closed.
pub struct Awaited(pub Child);

impl Drop for Awaited {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

impl<C> Lone<C> {
    fn with(execd: &mut Command, client: fn(OwnedFd) -> C) -> Self {
        let (near, far) = pair(SocketType::SEQPACKET);
        let process = Awaited(execd.stdin(far).spawn().unwrap());
        // The command holds a copy of execd's end, which would hide its death.
        execd.stdin(Stdio::null());
        Self { client: client(near), process }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}

impl Lone {
    pub fn of(execd: &mut Command) -> Self {
        Self::with(execd, |socket| Client::new(Channel::from_fd(socket).unwrap()))
    }
}

impl Lone<Wire> {
    pub fn blocking(execd: &mut Command) -> Self {
        Self::with(execd, Wire::new)
    }
}

impl<C> std::ops::Deref for Lone<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.client
    }
}
