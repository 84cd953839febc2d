//! A directory that a test fills and inspects from outside.

use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::sync::mpsc::{RecvTimeoutError, channel};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::*;

/// Where the programs that tests start look for others.
pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

#[derive(Clone)]
pub struct Tree {
    pub root: PathBuf,
    /// The uid and gid that new entries are given, if not the test's own.
    pub owner: Option<u32>,
}

impl Tree {
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    /// Makes a directory and its parents.
    pub fn mkdir(&self, path: impl AsRef<Path>) -> Tree {
        let root = self.path(path);
        let missing: Vec<_> = root.ancestors().take_while(|dir| !dir.exists()).collect();
        for dir in missing.into_iter().rev() {
            // Another thread may have made it meanwhile.
            fs::create_dir_all(dir).unwrap();
            lchown(dir, self.owner, self.owner).unwrap();
        }
        Tree { root, owner: self.owner }
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        self.make(path.as_ref(), |path| fs::write(path, content));
    }

    pub fn write_each(&self, paths: &[&str], content: impl AsRef<[u8]>) {
        paths.iter().for_each(|path| self.write(path, &content));
    }

    pub fn executable(&self, path: &str, content: impl AsRef<[u8]>) {
        self.write(path, content);
        self.chmod(path, 0o755);
    }

    pub fn symlink(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.make(path.as_ref(), |path| symlink(target, path));
    }

    fn make(&self, path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) {
        self.mkdir(path.parent().unwrap());
        make(&self.path(path)).unwrap();
        lchown(self.path(path), self.owner, self.owner).unwrap();
    }

    pub fn chmod(&self, path: impl AsRef<Path>, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    #[track_caller]
    pub fn mode(&self, path: impl AsRef<Path>) -> u32 {
        fs::symlink_metadata(self.path(path)).unwrap().mode() & 0o7777
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        fs::symlink_metadata(self.path(path)).is_ok()
    }

    /// Every entry with its type and mode, and its content or target.
    pub fn snapshot(&self) -> Snapshot {
        let (mut found, mut dirs) = (BTreeMap::new(), vec![self.root.clone()]);
        while let Some(dir) = dirs.pop() {
            for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
                let meta = fs::symlink_metadata(&path).unwrap();
                let content = match () {
                    _ if meta.is_file() => fs::read(&path).unwrap(),
                    _ if meta.is_symlink() => {
                        fs::read_link(&path).unwrap().into_os_string().into_encoded_bytes()
                    }
                    _ => Vec::new(),
                };
                found.insert(path.strip_prefix(&self.root).unwrap().into(), (meta.mode(), content));
                dirs.extend(meta.is_dir().then_some(path));
            }
        }
        found
    }

    /// Runs a program here as the owner, outside any cell and with no configuration of the machine's user.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        stop_passing_on_ignored_signals();
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear().env("PATH", PATH);
        if let Some(owner) = self.owner {
            command.uid(owner).gid(owner);
        }
        command
    }

    /// Runs a shell line here that must succeed, and gives its stdout.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        self.command("sh").args(["-c", line]).run().ok()
    }

    pub fn succeeds(&self, line: &str) -> bool {
        self.command("sh").args(["-c", line]).works()
    }

    /// Builds a C program here, or a library to preload if `name` ends in `.so`.
    pub fn compile(&self, name: &str, source: &str) -> PathBuf {
        self.write(format!("{name}.c"), source);
        let kind = if name.ends_with(".so") { "-shared -fPIC" } else { "" };
        self.sh(&format!("cc {kind} -o {name} {name}.c"));
        self.path(name)
    }

    /// Runs real git here, which must succeed, and gives its output.
    #[track_caller]
    pub fn git(&self, args: &[&str]) -> Vec<u8> {
        let settings =
            ["user.name=Test", "user.email=test@example.com", "init.defaultBranch=main", "gc.auto=0"];
        let output =
            self.command("git").args(settings.iter().flat_map(|it| ["-c", it])).args(args).output().unwrap();
        assert!(output.status.success(), "git {args:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    pub fn git_text(&self, args: &[&str]) -> String {
        String::from_utf8_lossy(&self.git(args)).into()
    }

    /// Writes a file, and commits all.
    pub fn commit_file(&self, path: &str, content: impl AsRef<[u8]>) {
        self.write(path, content);
        self.commit_all();
    }

    /// Commits all that is here, making the repository if there is none.
    pub fn commit_all(&self) {
        self.git(&["init", "-q"]);
        self.git(&["add", "-A"]);
        self.git(&["commit", "-q", "--allow-empty", "-m", "all"]);
    }
}

impl AsRef<Path> for Tree {
    fn as_ref(&self) -> &Path {
        &self.root
    }
}

/// Keeps exchanging the directory `dir` with a symlink to `../private`, until the function that it returns is called.
pub fn keep_swapping(tree: &Tree, pause_us: u64) -> impl FnOnce() {
    tree.symlink("link", "../private");
    let (dir, link, (running, stopped)) = (tree.mkdir("dir").root, tree.path("link"), channel::<()>());
    // It also stops when the test panics.
    let swapper = std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_micros(pause_us)) == Err(RecvTimeoutError::Timeout) {
            renameat_with(CWD, &dir, CWD, &link, RenameFlags::EXCHANGE).unwrap();
        }
    });
    move || {
        drop(running);
        swapper.join().unwrap();
    }
}
