//! The real programs, run by one user who has a scratch home, workspace and host of their own.

use std::sync::{Mutex, OnceLock};

use tempfile::TempDir;

use super::*;

/// An ordinary user for tests that run as root. It needs no account on the machine.
pub const ORDINARY: u32 = 61_234;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Runs a test as the current user and, if that is root, again as an ordinary one.
pub fn each_user(test: impl Fn(&Sandbox)) {
    test(&Sandbox::new(None));
    if is_root() {
        println!("as an ordinary user:");
        test(&Sandbox::new(Some(ORDINARY)));
    }
}

/// The same, for a test that awaits.
pub fn with_each_user(test: impl AsyncFn(&Sandbox)) {
    let runtime = runtime();
    each_user(|sandbox| runtime.block_on(test(sandbox)));
}

/// Stops its host when dropped.
pub struct Sandbox {
    /// The workspace, where programs start.
    pub tree: Tree,
    pub home: Tree,
    /// The parent of both, which no command may reach.
    pub outside: Tree,
    _scratch: TempDir,
}

impl Sandbox {
    /// A sandbox for `user`, or for the current one.
    pub fn new(user: Option<u32>) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        chown(&scratch, user, user).unwrap();
        let outside = Tree { root: scratch.path().canonicalize().unwrap(), owner: user };
        outside.chmod("", 0o755);
        let (tree, home) = (outside.mkdir("work"), outside.mkdir("home"));
        home.write(".gitconfig", "[user]\nname = Owner\nemail = owner@example.com\n");
        Self { tree, home, outside, _scratch: scratch }
    }

    pub fn is_roots(&self) -> bool {
        self.tree.owner.is_none() && is_root()
    }

    /// Where this user's own host keeps its state.
    pub fn state(&self) -> PathBuf {
        self.home.path(".local/state/execd")
    }

    /// `execd` or `execctl`, ready to start in the workspace.
    pub fn program(&self, name: &str) -> Command {
        let mut command = self.command(self.path_of(name));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Where this user can run `execd` or `execctl` from.
    pub fn path_of(&self, name: &str) -> PathBuf {
        programs().join(name)
    }

    /// Any program, ready to start in the workspace with this user's home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.tree.command(program);
        command.env("HOME", &self.home.root);
        command
    }

    /// Where that host listens.
    pub fn own_socket(&self) -> PathBuf {
        self.state().join(execd_client::own_host::SOCKET)
    }

    /// Runs a shell line that must succeed as the owner, outside any cell and with their home. `$0` is execctl.
    #[track_caller]
    pub fn as_owner(&self, line: &str) -> String {
        self.with_execctl(self.tree.command("sh").args(["-ec", line])).ok()
    }

    /// Runs a shell with this user's home. `shell` ends with the line to run, in which `$0` is execctl.
    pub fn with_execctl(&self, shell: &mut Command) -> Ran {
        shell.env("HOME", &self.home.root).arg(self.path_of("execctl")).run()
    }

    /// Ends the cell and its host, so that the next call builds another.
    #[track_caller]
    pub fn restart(&self) {
        self.ctl("shutdown").ok();
    }

    /// The process id of the only execd, while it runs.
    pub fn execd_pid(&self) -> Option<u32> {
        let listed = self.execctl_with(r#"{"list_workspaces": {}}"#, &["call"]).json();
        listed["list_workspaces"]["workspaces"][0]["pid"].as_u64().map(|pid| pid as u32)
    }

    /// The process id of this user's own host, while it listens.
    pub fn host_pid(&self) -> Option<u32> {
        let wire = Wire::try_connect(&self.own_socket(), None, &[]).ok()?;
        Some(rustix::net::sockopt::socket_peercred(&wire.socket).unwrap().pid.as_raw_pid() as u32)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.program("execctl").arg("shutdown").output();
        // An overlay's work directory has mode 0, which would stop an ordinary user's clean-up.
        let _ = self.outside.command("chmod").args(["-R", "u+rwX", "."]).output();
    }
}

/// A directory with the built programs that any user can reach, as the build directory may be private.
fn programs() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| {
        let built = Path::new(env!("CARGO_BIN_EXE_execctl")).parent().unwrap();
        if !is_root() {
            return built.into();
        }
        let dir = tempfile::tempdir().unwrap().keep();
        // `cp` holds the files open for writing, so no thread here can fork with them and make them busy. The
        // shell stays to clean up when this process ends and its stdin closes.
        let script = r#"cp "$1/execctl" "$1/execd" "$2" && chmod -R a+rX "$2" && echo; cat; rm -r "$2""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh"]).args([built, &dir]).stdin(Stdio::piped()).stdout(Stdio::piped());
        static CLEANER: Mutex<Option<Child>> = Mutex::new(None);
        let mut cleaner = CLEANER.lock().unwrap();
        let copied = cleaner.insert(shell.spawn().unwrap()).stdout.as_mut().unwrap();
        std::io::Read::read_exact(copied, &mut [0]).unwrap();
        dir
    })
}

/// How a program ended.
#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let stderr = String::from_utf8_lossy(&output.stderr).into();
        Self { code: output.status.code(), stdout: output.stdout, stderr }
    }
}

impl Ran {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Requires success, and gives stdout.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.code, Some(0), "stdout: {}\nstderr: {}", self.text(), self.stderr);
        self.text()
    }

    /// Requires that execctl refused with this error code, and gives stderr.
    #[track_caller]
    pub fn refused(&self, code: &str) -> &str {
        let refused =
            matches!(self.code, Some(1 | 125)) && self.stderr.starts_with(&format!("error[{code}]: "));
        assert!(refused, "wanted {code}, got {:?}\n{}{}", self.code, self.text(), self.stderr);
        &self.stderr
    }

    /// Stdout as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout)
            .unwrap_or_else(|_| panic!("no JSON: {}{}", self.text(), self.stderr))
    }
}
