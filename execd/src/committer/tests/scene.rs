//! A base, an overlay on it, and a committer in this process.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use execd_proto::{
    Call, Changes, ChangesResult, Channel, Commit, CommitResult, Message, Reply, Request, Result, fresh_id,
};
use rustix::thread::{self, CapabilitySet};
use rustix::time::{ClockId, clock_gettime};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::committer::{Layer, Layers, serve};
use crate::workspace::Options;

/// Set in a test that has a mount namespace of its own, to the options of its overlays.
const OVERLAY: &str = "EXECD_TEST_OVERLAY";

/// Runs the calling test again in private namespaces: as a rootless host mounts overlays, and as root does.
pub fn on_overlays(test: impl FnOnce()) {
    if std::env::var_os(OVERLAY).is_some() {
        // A committer has none. The programs that the test runs get them back.
        let held = thread::capabilities(None).unwrap();
        thread::set_capabilities(None, thread::CapabilitySets { effective: CapabilitySet::empty(), ..held })
            .unwrap();
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    for (namespaces, options) in [("-Urm", "userxattr"), ("-m", "redirect_dir=on")] {
        let dir = TempDir::new().unwrap();
        let probe = format!(
            "mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,{options} x l && rmdir w/work"
        );
        let unshare = || {
            let mut command = Command::new("unshare");
            command.arg(namespaces).env(OVERLAY, options);
            command
        };
        let probed = unshare().args(["sh", "-c", &probe]).current_dir(&dir).output();
        if !probed.is_ok_and(|it| it.status.success()) {
            writeln!(std::io::stderr(), "SKIPPED {name}: cannot mount an overlay with {options}").unwrap();
            continue;
        }
        let run = unshare().arg(std::env::current_exe().unwrap()).args(["--exact", &name]).output().unwrap();
        let said = String::from_utf8_lossy(&run.stdout);
        assert!(run.status.success() && said.contains("1 passed"), "with {options}: {said}");
    }
}

/// The same, for a test of one scene, whose base `setup` fills.
pub fn in_scene(setup: &str, test: impl FnOnce(&mut Scene)) {
    on_overlays(|| test(&mut Scene::new(setup)));
}

pub struct Scene {
    dir: TempDir,
    /// `base`, and `repo/.git` if the base is a linked worktree of that.
    lowers: Vec<&'static str>,
    runtime: Runtime,
    committer: Option<(Channel, JoinHandle<std::io::Result<()>>)>,
}

impl Scene {
    /// Runs `setup` in the base, and makes a branch.
    pub fn new(setup: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut scene = Self { dir: TempDir::new().unwrap(), lowers: vec!["base"], runtime, committer: None };
        scene.sh(".", "mkdir base state upper0 upper1 work0 work1 merged0 merged1");
        scene.sh("base", setup);
        scene.lowers.extend(scene.path("repo").exists().then_some("repo/.git"));
        scene.mount();
        scene
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    pub fn sh(&self, dir: &str, script: &str) -> String {
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("umask 22; {script}")]).current_dir(self.path(dir)).env_clear();
        let output = command.envs(environment()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    /// Runs a script in the base, late enough for file times to show that it came after the mount.
    pub fn owner(&self, script: &str) -> String {
        let now = clock_gettime(ClockId::Realtime);
        while clock_gettime(ClockId::RealtimeCoarse) <= now {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.sh("base", script)
    }

    /// Runs a script in the branch, as an action would.
    pub fn branch(&self, script: &str) -> String {
        let output = self.sh("merged0", script);
        self.call(execd_proto::Sync::default()).unwrap();
        output
    }

    fn mount(&mut self) {
        let options = std::env::var(OVERLAY).unwrap();
        let open = |path: &str| File::open(self.path(path)).unwrap().into();
        let mounted = SystemTime::now();
        let mut layers = self.lowers.iter().enumerate().map(|(n, lower)| {
            let dirs = format!("lowerdir={lower},upperdir=upper{n},workdir=work{n}");
            self.sh(".", &format!("mount -t overlay -o {dirs},{options},index=off,metacopy=off x merged{n}"));
            let (path, upper) = (self.path(&format!("merged{n}")), open(&format!("upper{n}")));
            Layer {
                path,
                real: self.path(lower),
                base: open(lower),
                upper,
                merged: open(&format!("merged{n}")),
            }
        });
        let layers = Layers {
            tree: layers.next().unwrap(),
            git: layers.next(),
            home: Vec::new(),
            image: None,
            frozen: None,
            own_git: ".git".into(),
            state: open("state"),
            mounted,
            protects_git: true,
        };
        let options =
            Options { root: self.path("merged0"), env: environment().collect(), ..Options::default() };
        let (ours, theirs) = self.runtime.block_on(async { Channel::pair() }).unwrap();
        self.committer = Some((ours, self.runtime.spawn(serve(theirs, layers, options))));
        self.call(execd_proto::Sync::default()).unwrap();
    }

    fn unmount(&mut self) {
        if let Some((channel, served)) = self.committer.take() {
            drop(channel);
            let _ = self.runtime.block_on(served);
            (0..self.lowers.len()).for_each(|n| _ = self.sh(".", &format!("umount -l merged{n}")));
        }
    }

    /// Mounts afresh and starts another committer, as a host does before a commit.
    pub fn restart(&mut self) {
        self.unmount();
        self.mount();
    }

    /// Throws the upper layers away, as a host does after a commit.
    pub fn discard_upper(&mut self) {
        self.unmount();
        self.sh(".", "rm -r upper? work? && mkdir upper0 upper1 work0 work1");
        self.mount();
    }

    pub fn call<C: Call>(&self, action: C) -> Result<C::Result> {
        self.call_as(&fresh_id(), action)
    }

    pub fn call_as<C: Call>(&self, id: &str, action: C) -> Result<C::Result> {
        let channel = &self.committer.as_ref().unwrap().0;
        let request = Request { id: id.into(), action: Some(action.into()), ..Request::default() };
        self.runtime.block_on(channel.send(&request)).unwrap();
        let packet = self.runtime.block_on(channel.recv()).unwrap().unwrap();
        C::unwrap(Reply::decode(packet.bytes).unwrap().result.unwrap())
    }

    pub fn commit(&self) -> Result<CommitResult> {
        self.call(Commit::default())
    }

    pub fn changes(&self) -> String {
        lines(&self.call(Changes::default()).unwrap())
    }

    /// Each entry's type, mode, time and target, and each file's checksum.
    pub fn tree(&self, dir: &str) -> String {
        let list =
            r"find . -mindepth 1 ! -type s -printf '%p %y %m %T@ %l\n' -type f -exec cksum {} + | sort";
        self.sh(dir, list)
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        self.unmount();
        self.sh(".", "rm -rf ./*");
    }
}

fn environment() -> impl Iterator<Item = (String, String)> {
    let path = std::env::var("PATH").unwrap();
    let identity = ["AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"];
    identity.map(|name| (format!("GIT_{name}"), "test".into())).into_iter().chain([("PATH".into(), path)])
}

/// `A dir/, M file, D gone`, with `!` after what is sensitive and `*N` after what is folded.
pub fn lines(page: &ChangesResult) -> String {
    let line = |it: &execd_proto::PathChange| {
        let (slash, mark) =
            (if it.directory { "/" } else { "" }, if it.sensitive.is_empty() { "" } else { "!" });
        let folded = if it.folded > 0 { format!("*{}", it.folded) } else { String::new() };
        format!("{} {}{slash}{mark}{folded}", ["?", "A", "M", "D"][it.kind as usize], it.path)
    };
    page.changes.iter().map(line).collect::<Vec<_>>().join(", ")
}

/// Makes the current directory a repository with one commit.
pub const REPOSITORY: &str =
    "git init -qb main . && echo 1 >a && echo 1 >b && git add . && git commit -qm first";
