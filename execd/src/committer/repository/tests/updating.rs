//! From the workspace to the branch.

use super::*;

#[test]
fn following_takes_commits_switches_and_deletions_without_running_git() {
    let owner = "save b 1 B; git checkout -qb other; git branch -qD old; edit a 1 C; git add a; git gc -q";
    let mut scene = after("git branch old; git gc -q", "git status; git tag mine", owner);
    let path = scene.git.env.insert("PATH".into(), "/nowhere".into()).unwrap();
    let [base, source, target] = ["base", "workspace", "branch"].map(|it| Dir(scene.top.path().join(it)));
    let paths = &Vec::from_iter(&base.files() | &source.files());
    let sides = Merge { base: &base, source: &source, target: &target, paths, direction: Direction::Follow };
    assert_eq!(merge(&scene.git, sides).unwrap().conflicts, []);
    scene.git.env.insert("PATH".into(), path);

    let outcome = scene.lands(Direction::Follow);
    assert!(outcome.moved && outcome.switched);
    assert_eq!(scene.state("branch"), "first B\nM  a");
    assert_eq!(scene.agent("git branch | xargs; git tag"), "main * other\nmine");
    let names: Vec<_> = scene.lands(COMMIT).writes.into_iter().map(|(path, _)| path).collect();
    assert_eq!(names, [Path::new(".git/refs/tags/mine")]);
}

#[test]
fn following_stops_where_both_have_changed_the_checkout() {
    for agent in ["save a 1 A", "edit a 1 A; git add a", "git checkout -qb topic"] {
        after("", agent, "save b 1 B").conflicts(Direction::Follow, ".git/HEAD", "branch update");
    }
    after("", "save a 1 A", "git branch other; git gc -q; git status").lands(Direction::Follow);
}

#[test]
fn an_update_replays_so_that_the_commit_need_not() {
    let table = [
        ("save a 1 A", "save b 1 B", "main"),
        ("git checkout -qb topic; save a 1 A", "save b 1 B", "topic"),
        ("save a 1 A", "git checkout -qb other; save b 1 B", "other"),
        ("git checkout -qb topic; save a 1 A", "git checkout -qb other; save b 1 B", "topic"),
    ];
    for (agent, owner, git_branch) in table {
        let scene = after("", agent, owner);
        assert_eq!(scene.lands(UPDATE).replayed, 1);
        assert_eq!(scene.state("branch"), "first B A");
        assert_eq!(scene.lands(COMMIT).replayed, 0);
        assert_eq!(scene.state("workspace"), "first B A");
        assert_eq!(scene.owner("git branch --contains HEAD"), format!("* {git_branch}"));
    }
}

#[test]
fn with_markers_commits_that_conflict_are_set_aside_in_the_branch_alone() {
    for agent in ["save a 1 A; save b 1 A2", "git checkout -qb topic; save a 1 A; save b 1 A2"] {
        let scene = after("", agent, "save a 1 B");
        assert!(!scene.merge(UPDATE).conflicts.is_empty());
        let outcome = scene.lands(Direction::Update { markers: true });
        assert_eq!(scene.state("branch"), "first B\n M b");
        assert_eq!(scene.agent(&format!("git log --format=%s {} | xargs", outcome.set_aside)), "A2 A first");
        scene.agent("git commit -qam resolved; git gc -q");
        scene.lands(COMMIT);
        assert_eq!(scene.state("workspace"), "first B resolved");
        assert_eq!(scene.owner("git for-each-ref refs/execd"), "");
    }
}
