//! The walls that a lone execd builds.

use super::*;

/// An execd that serves what it is given as stdin.
fn command(sandbox: &Sandbox, flags: &[&str]) -> Command {
    let mut shell = sandbox.execd("");
    shell.words("--workspace .").args(flags);
    shell.env("HOME", &sandbox.home.root).env("TMPDIR", &sandbox.outside.root);
    shell
}

impl Lone {
    fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::of(command(sandbox, flags).words("--state ../state"))
    }

    /// What a line prints on both streams.
    async fn sh(&self, line: &str) -> String {
        let ran = self.call(sh(line)).await.unwrap();
        ran.output.iter().map(|chunk| String::from_utf8_lossy(&chunk.data)).collect()
    }

    fn end(Self { client, mut process }: Self) {
        drop(client);
        signal(process.0.id(), Signal::TERM);
        assert!(process.0.wait().unwrap().success());
    }
}

#[test]
fn it_confines_its_commands_unless_told_not_to() {
    with_each_user(async |sandbox| {
        sandbox.outside.write("canary", SECRET);
        for (flags, reads, confined) in [
            (&[][..], false, true),
            (&["--allow-read", "../canary"], true, true),
            (&["--unconfined"], true, false),
        ] {
            let lone = Lone::start(sandbox, flags);
            assert_eq!(lone.sh("cat ../canary").await == SECRET, reads);
            assert_eq!(lone.sh("ls ../state").await.contains("Permission denied"), confined);
            assert_eq!(lone.sh("kill -0 $PPID").await.contains("not permitted"), confined);
            assert_eq!(lone.sh("touch ~/mine $TMPDIR/mine mine").await, "");
            assert_eq!(sandbox.home.has("mine"), !confined);
            let hello = lone.client.call(Hello {}).await.unwrap();
            assert_eq!(hello.protections.contains(&"landlock".into()), confined);
            Lone::end(lone);
        }
    });
}

#[test]
fn a_refusal_names_its_own_flags() {
    let (sandbox, (_near, far)) = (Sandbox::new(None), pair(SocketType::SEQPACKET));
    let ran = command(&sandbox, &["--state", "../state", "--allow-write", ".."]).stdin(far).run();
    assert!(
        ran.code == Some(1) && ran.stderr.contains("--state") && ran.stderr.contains("--unconfined"),
        "{ran:?}"
    );
}

/// As on NFS, and on a container's overlay before Linux 6.10.
#[test]
fn a_large_write_needs_neither_a_state_directory_nor_unnamed_files() {
    use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
    let bits = libc::O_TMPFILE as u64;
    let unnamed =
        SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(bits), bits).unwrap();
    fail_system_call(libc::SYS_openat, vec![SeccompRule::new(vec![unnamed]).unwrap()], libc::EOPNOTSUPP);
    with_each_user(async |sandbox| {
        let (lone, content) = (Lone::of(&mut command(sandbox, &[])), "x".repeat(1 << 20));
        lone.write_from("it", write("large", ""), content.as_bytes()).await.unwrap();
        assert!(sandbox.tree.read("large") == content && sandbox.tree.snapshot().len() == 1);
        Lone::end(lone);
    });
}

#[test]
fn nothing_outlives_either_of_its_processes() {
    skip_unless!(installed("prlimit"));
    with_each_user(async |sandbox| {
        let tether = Tether::new(sandbox);
        for kills_reaper in [false, true] {
            let mut lone = Lone::start(sandbox, &[]);
            let execd = lone.sh(&format!("{}; echo $PPID", Tether::LINE)).await.trim().parse().unwrap();
            assert!(tether.is_held());
            signal(if kills_reaper { lone.pid() } else { execd }, Signal::KILL);
            assert_eq!(lone.process.0.wait().unwrap().signal(), Some(9));
            eventually("every process is gone", || !tether.is_held());
        }
    });
}
