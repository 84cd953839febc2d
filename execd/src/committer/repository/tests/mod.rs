//! Merges between three plain copies of a repository, checked with git.

mod committing;
mod landing;
mod updating;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use execd_proto::Result;
use tempfile::TempDir;

use super::*;

const COMMIT: Direction = Direction::Commit { force: false };
const UPDATE: Direction = Direction::Update { markers: false };
const UNDO: Direction = Direction::Undo { force: false };

/// `edit FILE N TEXT` replaces a line. `save FILE N TEXT` also commits it, with TEXT as the message.
const PRELUDE: &str = r#"set -e
edit() { sed -i "$2s/.*/$3/" $1; }
save() { edit "$@"; git commit -qm $3 $1; }
"#;

struct Dir(PathBuf);

impl Side for Dir {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(fs::read(self.0.join(path)).ok())
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let entries = fs::read_dir(self.0.join(dir)).into_iter().flatten().flatten();
        Ok(entries.map(|it| (it.file_name(), it.path().is_dir())).collect())
    }
}

impl Dir {
    fn files(&self) -> BTreeSet<PathBuf> {
        let (mut files, mut ahead) = (BTreeSet::new(), vec![PathBuf::new()]);
        while let Some(dir) = ahead.pop() {
            for (name, is_dir) in self.list(&dir).unwrap() {
                if is_dir { ahead.push(dir.join(name)) } else { _ = files.insert(dir.join(name)) }
            }
        }
        files
    }

    fn get(&self, path: &Path) -> Option<Vec<u8>> {
        self.read(path).unwrap()
    }

    fn apply(&self, writes: &[Write]) {
        for (path, _) in writes.iter().rev() {
            let path = self.0.join(path);
            if path.is_dir() { fs::remove_dir(path).unwrap() } else { _ = fs::remove_file(path) }
        }
        for (path, bytes) in
            writes.iter().filter_map(|(path, bytes)| Some((self.0.join(path), bytes.as_ref()?)))
        {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }
}

/// A `workspace` with the files `a`, `b` and `dir/c` of twenty lines each, and its copies `base` and `branch`.
struct Scene {
    top: TempDir,
    git: Git,
}

impl Scene {
    fn new(setup: &str) -> Self {
        Self::init("", setup)
    }

    fn init(options: &str, setup: &str) -> Self {
        let top = TempDir::new().unwrap();
        let [workspace, branch, config] = ["workspace", "branch", "config"].map(|it| top.path().join(it));
        fs::write(&config, "[user]\nname = Owner\nemail = owner@example.com\n[maintenance]\nauto = false\n")
            .unwrap();
        let env =
            [("PATH", std::env::var("PATH").unwrap()), ("GIT_CONFIG_SYSTEM", config.display().to_string())];
        let (workspace_git, branch_git) = (workspace.join(GIT), branch.join(GIT));
        let env = env.map(|(name, value)| (name.into(), value)).into();
        let scene =
            Self { top, git: Git { env, workspace, branch, workspace_git, branch_git, own: GIT.into() } };
        scene.sh(".", &format!("git init -q --template= -b main {options} workspace"));
        scene.owner("mkdir dir; seq 20 | tee a b > dir/c; git add .; git commit -qm first");
        scene.owner(setup);
        scene.sh(".", "cp -a workspace base; cp -a workspace branch");
        scene
    }

    #[track_caller]
    fn sh(&self, dir: &str, script: &str) -> String {
        let mut sh = Command::new("sh");
        sh.arg("-c").arg(format!("{PRELUDE}{script}")).current_dir(self.top.path().join(dir));
        let output = sh.env_clear().envs(&self.git.env).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    #[track_caller]
    fn owner(&self, script: &str) -> String {
        self.sh("workspace", script)
    }

    #[track_caller]
    fn agent(&self, script: &str) -> String {
        self.sh("branch", script)
    }

    /// The subjects in HEAD's history, oldest first, and then the status. Checks that the repository is sound.
    #[track_caller]
    fn state(&self, dir: &str) -> String {
        assert_eq!(self.sh(dir, "git fsck --strict --no-dangling 2>&1 | grep -v ^notice || :"), "");
        self.sh(dir, "git log --reverse --first-parent --format=%s | xargs; git status --porcelain")
    }

    /// Merges as a committer does: git's state here, objects by adding them, and files by line.
    fn merge(&self, direction: Direction) -> Outcome {
        let names = match direction {
            Direction::Commit { .. } | Direction::Import => ["base", "branch", "workspace"],
            Direction::Update { .. } | Direction::Follow => ["base", "workspace", "branch"],
            Direction::Undo { .. } | Direction::Rewind { .. } => ["after", "before", "workspace"],
        };
        let [base, source, target] = names.map(|it| Dir(self.top.path().join(it)));
        let is_changed = |it: &PathBuf| base.get(it) != source.get(it);
        let changed: Vec<_> = (&base.files() | &source.files()).into_iter().filter(is_changed).collect();
        let is_new =
            |it: &PathBuf| role(it) == Role::Object && source.get(it).is_some() && target.get(it).is_none();
        let paths: Vec<_> =
            changed.iter().filter(|it| role(it) == Role::State || is_new(it)).cloned().collect();
        let sides = Merge { base: &base, source: &source, target: &target, paths: &paths, direction };
        let outcome = merge(&self.git, sides).unwrap();
        if !outcome.conflicts.is_empty() {
            assert_eq!(outcome.writes, []);
            return outcome;
        }
        if let Direction::Commit { .. } = direction {
            self.sh(".", "rm -rf before; cp -a workspace before");
        }
        for path in changed.iter().filter(|it| role(it) == Role::File || is_new(it)) {
            if target.get(path) == base.get(path)
                || [&base, &source, &target].iter().any(|it| it.get(path).is_none())
            {
                target.apply(&[(path.clone(), source.get(path))]);
            } else {
                let [base, source, target] = names.map(|it| format!("{it}/{}", path.display()));
                self.sh(".", &format!("git merge-file --theirs {target} {base} {source}"));
            }
        }
        target.apply(&outcome.writes);
        let copy = if direction.is_into_branch() { "base" } else { "after" };
        self.sh(".", &format!("rm -rf {copy}; cp -a workspace {copy}"));
        outcome
    }

    #[track_caller]
    fn lands(&self, direction: Direction) -> Outcome {
        let outcome = self.merge(direction);
        assert_eq!(outcome.conflicts, []);
        outcome
    }

    #[track_caller]
    fn conflicts(&self, direction: Direction, path: &str, words: &str) {
        let conflicts = self.merge(direction).conflicts;
        assert!(conflicts.iter().any(|(at, why)| at == path && why.contains(words)), "{conflicts:?}");
    }
}

/// A scene in which each side has run a script.
fn after(setup: &str, agent: &str, owner: &str) -> Scene {
    let scene = Scene::new(setup);
    scene.agent(agent);
    scene.owner(owner);
    scene
}

#[test]
fn each_name_has_its_role() {
    let table = [
        (
            Role::File,
            "a.lock x.git/HEAD .git .git/config .git/hooks/x.lock .git/refs .git/worktrees/w/gitdir",
        ),
        (
            Role::File,
            ".git/objects/info/alternates .git/modules/a/refs/config .git/modules/a/logs/hooks/pre-commit",
        ),
        (Role::File, ".git/modules/a/objects/config .git/modules/index .git/modules/a/b/config"),
        (
            Role::Object,
            ".git/objects .git/objects/ab/cd .git/objects/pack/p.idx s/.git/modules/a/b/objects/ab",
        ),
        (
            Role::Local,
            ".git/index.lock .git/refs/heads/x.lock .git/objects/ab/tmp_obj_1 .git/objects/info/packs",
        ),
        (
            Role::State,
            ".git/HEAD .git/refs/heads/tmp_x .git/refs/heads/config .git/logs a/b/.git/packed-refs",
        ),
        (
            Role::State,
            ".git/worktrees/w/index .git/modules/a/b/refs/heads/x .git/modules/a/worktrees/w/logs/HEAD",
        ),
    ];
    for (expected, paths) in table {
        paths.split(' ').for_each(|path| assert_eq!(role(path.as_ref()), expected, "{path}"));
    }
    TRANSIENT.iter().for_each(|name| assert_ne!(role(&Path::new(GIT).join(name)), Role::File, "{name}"));
}

#[test]
fn a_copied_work_tree_matches_its_index_except_where_the_original_did_not() {
    for options in ["", "--object-format=sha256"] {
        let scene =
            Scene::init(options, "touch -d 2020-01-01 a b; touch -d 2099-01-01 dir/c; git add .; echo >> b");
        let meta = |top: &Path, path: &[u8]| {
            execd_tree::Meta::from(rustix::fs::lstat(top.join(execd_tree::path::as_path(path))).unwrap())
        };
        let Git { workspace, branch, .. } = &scene.git;
        let (old, written) =
            (fs::read(workspace.join(".git/index")).unwrap(), meta(workspace, b".git/index"));
        let copy_of = |path: &[u8]| Some((meta(workspace, path), meta(branch, path)));
        let new = crate::git::index::restat(&old, written.modified_ns, copy_of).unwrap();
        fs::write(branch.join(".git/index"), new).unwrap();
        // This goes by stat data alone.
        assert_eq!(scene.agent("git diff-files --name-only"), "b\ndir/c");
        assert_eq!(scene.state("branch"), "first\n M b");
    }
}
