//! Through a real sshd on loopback, with keys and settings of the test's own.

use std::net::Shutdown;
use std::sync::{Arc, Mutex};

use super::*;

const SSHD: &str = "/usr/sbin/sshd";

/// A listener that gives each connection to an sshd, as inetd does, and so can cut it.
struct Sshd {
    via: String,
    sessions: Arc<Mutex<Vec<(TcpStream, Child)>>>,
    listener: TcpListener,
}

impl Sshd {
    fn start(keys: &Tree, login: &Login) -> Self {
        for key in ["host", "user"] {
            keys.sh(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}"));
        }
        let (at, listener) = (keys.root.display(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (port, login) = (listener.local_addr().unwrap().port(), login.command());
        keys.write(
            "sshd_config",
            format!(
                "HostKey {at}/host\nAuthorizedKeysFile {at}/user.pub\nStrictModes no\nUsePAM no\nPermitUserRC no\n\
                 AuthenticationMethods publickey\nSetEnv HOME={at}\nForceCommand {login} $SSH_ORIGINAL_COMMAND\n"
            ),
        );
        keys.write("known_hosts", format!("box {}", keys.read("host.pub")));
        keys.write(
            "ssh_config",
            format!(
                "Host box\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias box\nUserKnownHostsFile {at}/known_hosts\n\
                 IdentityFile {at}/user\nIdentitiesOnly yes\nBatchMode yes\n"
            ),
        );
        let sshd = format!("exec {SSHD} -i -f {at}/sshd_config -E {at}/log");
        let (sessions, accepting) = (Arc::new(Mutex::new(Vec::new())), listener.try_clone().unwrap());
        let noted = sessions.clone();
        std::thread::spawn(move || {
            while let Ok((socket, _)) = accepting.accept() {
                let end = || OwnedFd::from(socket.try_clone().unwrap());
                let mut noted = noted.lock().unwrap();
                let child = shell(&sshd).stdin(end()).stdout(end()).stderr(Stdio::null()).spawn().unwrap();
                noted.push((socket, child));
            }
        });
        Self { via: format!("ssh -F {at}/ssh_config box"), sessions, listener }
    }

    fn cut(&self) {
        for (socket, _) in self.sessions.lock().unwrap().iter() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Root's sshd insists on an empty /run/sshd, which is made where only it can see it.
fn shell(line: &str) -> Command {
    let mut command = Command::new(if is_root() { "unshare" } else { "sh" });
    let private = if is_root() { "mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && " } else { "" };
    command
        .args(is_root().then_some(["-m", "sh"]).into_iter().flatten())
        .args(["-c", &format!("{private}{line}")]);
    command
}

impl Drop for Sshd {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.cut();
        for (_, mut sshd) in self.sessions.lock().unwrap().drain(..) {
            let _ = (sshd.kill(), sshd.wait());
        }
    }
}

#[test]
fn a_command_runs_once_and_gives_all_its_output_though_the_line_is_cut() {
    skip_unless!(Path::new(SSHD).exists(), "it needs sshd");
    skip_unless!(Command::new("whoami").works(), "ssh needs a user who has an account");
    each_user(|far| {
        let (near, login) = (Sandbox::new(None), Login::new(far));
        let sshd = Sshd::start(&near.outside.mkdir("keys"), &login);
        // A host that sshd started would share its private /run.
        far.ctl("workspace create kept .").ok();
        let mut run = near.client();
        let line = format!("{HALTING}; cat; echo late >&2; exit 7");
        run.args(["--via", &sshd.via, "-C", "../work", "run", "--", "sh", "-c", &line]);
        let mut run = run.converse();
        let mut stdin = run.stdin.take().unwrap();
        stdin.write_all(b"typed before\n").unwrap();

        // Nobody reads yet, so this cut finds output on its way.
        eventually("the command starts", || {
            assert!(run.try_wait().unwrap().is_none(), "{}", near.outside.read("keys/log"));
            far.tree.has("runs")
        });
        sshd.cut();
        let reader = std::thread::spawn(|| finish(run));
        eventually("the command is halfway", || far.tree.has("halfway") || reader.is_finished());

        // The command goes on while the line is down.
        login.await_count(2);
        login.close();
        sshd.cut();
        stdin.write_all(b"typed meanwhile\n").unwrap();
        drop(stdin);
        far.tree.write("go", "");
        login.await_count(3);
        login.open();

        let ran = reader.join().unwrap();
        assert_eq!((ran.code, &*ran.stderr), (Some(7), "late\n"));
        assert!(ran.text() == all_output() + "typed before\ntyped meanwhile\n", "{} bytes", ran.stdout.len());
        assert_eq!(far.tree.read("runs"), "run\n");
    });
}
