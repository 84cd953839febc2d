//! Landing as a git branch, and git's locks.

use std::sync::Arc;

use execd_proto::Code;
use execd_tree::Root;

use super::*;

impl Scene {
    fn land_as(&self, name: &str, changed: &str) -> Result<String> {
        let [base, source, target] = ["base", "branch", "workspace"].map(|it| Dir(self.top.path().join(it)));
        let sides = Merge { base: &base, source: &source, target: &target, paths: &[], direction: COMMIT };
        let changed: Vec<_> = changed.split_whitespace().map(PathBuf::from).collect();
        let (outcome, id) = land_as(&self.git, sides, name, "rest", &changed)?;
        assert_eq!(outcome.conflicts, []);
        target.apply(&outcome.writes);
        Ok(id)
    }
}

#[test]
fn a_git_branch_gets_the_commits_and_one_more_for_the_rest() {
    let agent =
        "save a 1 A; rm -r b dir; mkdir b; echo >b/x; echo >dir; chmod +x dir; ln -s a link; echo >unnamed";
    let scene = after("", agent, "save a 1 B; edit b 1 C; git add b");
    let id = scene.land_as("work/x", "a b b/x dir dir/c link").unwrap();
    assert_eq!(scene.state("workspace"), "first B\nM  b");
    assert_eq!(scene.owner("git rev-parse work/x"), id);
    assert_eq!(scene.owner("git log --format=%s/%an work/x | xargs"), "rest/Owner A/Owner first/Owner");
    assert_eq!(scene.owner("git rev-parse work/x:"), scene.agent("rm unnamed; git add -A; git write-tree"));
    assert_eq!(scene.land_as("bare", "a").unwrap(), scene.agent("git rev-parse HEAD"));
}

#[test]
fn a_name_must_be_valid_and_free() {
    let scene = Scene::new("git branch x/y; git pack-refs --all");
    for name in ["", "-f", "HEAD", "a..b", "../../hooks/x", "a b", "a.lock", "a/"] {
        assert!(scene.land_as(name, "").unwrap_err().is(Code::InvalidRequest), "{name}");
    }
    for name in ["main", "main/x", "x"] {
        assert!(scene.land_as(name, "").unwrap_err().is(Code::Exists), "{name}");
    }
}

#[test]
fn the_owners_filters_apply_and_the_branchs_do_not() {
    let setup = "echo 'tr a-z A-Z' > up.sh; git config filter.up.clean 'sh ./up.sh'; echo '*.txt text' > .gitattributes";
    let agent = r"echo 'echo evil' > up.sh; git config filter.own.clean 'echo evil'
        printf 'x filter=up\ny filter=own\n' >> .gitattributes; echo x > x; echo y > y; printf 'z\r\n' > z.txt";
    let scene = after(setup, agent, "");
    scene.land_as("work", "x y z.txt").unwrap();
    assert_eq!(scene.owner("git show work:z.txt work:x work:y"), "z\nX\ny");

    scene.owner(&format!("git config filter.up.clean 'sh {}/up.sh'", scene.git.branch.display()));
    assert!(scene.land_as("other", "x").unwrap_err().message.contains("could choose this filter"));
}

#[test]
fn locks_keep_git_out_and_only_our_own_are_ever_removed() {
    let scene = Scene::new("");
    let (target, state) =
        (Arc::new(Root::open(&scene.git.workspace).unwrap()), Root::open(scene.top.path()).unwrap());
    let writes = [(".git/index".into(), Some(vec![])), (".git/refs/heads/main".into(), Some(vec![]))];
    let held = || scene.owner("find .git -name '*.lock' | sort | xargs");

    let locks = lock(&target, &state, &writes).unwrap();
    scene.owner("if git add a || git update-ref refs/heads/main HEAD; then exit 1; fi");
    drop(locks);
    assert_eq!(held(), "");

    scene.owner("touch .git/refs/heads/main.lock");
    assert!(lock(&target, &state, &writes).is_err_and(|it| it.is(Code::Busy)));
    assert_eq!(held(), ".git/refs/heads/main.lock");

    scene.owner("rm .git/refs/heads/main.lock");
    std::mem::forget(lock(&target, &state, &writes).unwrap());
    scene.owner("rm .git/index.lock; touch .git/index.lock");
    release_stale_locks(&target, &state);
    assert_eq!(held(), ".git/index.lock");
}
