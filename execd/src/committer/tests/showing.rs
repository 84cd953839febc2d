//! Listings, summaries and patches.

use execd_proto::{BranchDiff, Changes, Code, Commit};

use super::scene::{REPOSITORY, Scene, in_scene, lines, on_overlays};
use crate::committer::review::{MAX_COMMITS, MAX_FILE, MAX_REFS};

fn patch(scene: &Scene, mut diff: BranchDiff) -> Vec<u8> {
    let mut patch = Vec::new();
    loop {
        let page = scene.call(diff.clone()).unwrap();
        patch.extend(page.patch);
        diff.cursor = page.cursor;
        if diff.cursor.is_empty() {
            return patch;
        }
    }
}

fn patched_files(scene: &Scene, paths: &[&str], all: bool) -> String {
    let paths = paths.iter().map(|it| it.to_string()).collect();
    let patch = patch(scene, BranchDiff { paths, all, ..BranchDiff::default() });
    let text = String::from_utf8_lossy(&patch);
    let names = text.lines().filter_map(|line| line.strip_prefix("diff --git a/")?.split(' ').next());
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn git_applies_the_patch_both_ways() {
    on_overlays(|| {
        let scene = Scene::new(
            r"seq 40 >text; printf 'a\r\nb\rc' >ends; printf '\0a' >binary; : >empty; echo 1 >mode; echo 1 >kind
              ln -s text link; mkdir dir; echo 1 >dir/f; echo 1 >file; printf '\377\n' >latin; echo 1 >emptied",
        );
        scene.branch(
            r#"sed -i '1d; 9s/$/x/; 20a new
               40d' text; printf 'a\r\nb\rd' >ends; head -c 300000 /dev/urandom >binary
               rm empty; : >new; chmod +x mode
               ln -sf text kind; ln -sf ends link; rm -r dir file; echo 2 >dir; mkdir file; echo 2 >file/f; : >emptied
               printf '\376\n' >>latin; seq 50000 >'a b'; echo 2 >"$(printf 'q"\n\303\251')""#,
        );
        std::fs::write(scene.path("patch"), patch(&scene, BranchDiff::default())).unwrap();
        scene.sh(".", "cp -a base copy; cd copy; git apply ../patch; diff -r --no-dereference . ../merged0; test -x mode");
        scene.sh("copy", "git apply -R ../patch; diff -r --no-dereference . ../base");
    });
}

#[test]
fn a_patch_goes_on_after_a_restart_unless_its_file_has_changed() {
    in_scene("", |scene| {
        scene.branch("seq 30000 >long");
        let next =
            BranchDiff { cursor: scene.call(BranchDiff::default()).unwrap().cursor, ..BranchDiff::default() };
        let second = scene.call(next.clone()).unwrap();
        scene.restart();
        assert_eq!(scene.call(next.clone()).unwrap(), second);
        scene.branch("seq 2 30001 >long");
        assert!(scene.call(next).unwrap_err().is(Code::Conflict));
    });
}

#[test]
fn a_file_past_the_limit_is_only_said_to_differ() {
    in_scene("", |scene| {
        scene.branch(&format!("truncate -s {} big", MAX_FILE + 1));
        assert!(patch(scene, BranchDiff::default()).ends_with(b"Binary files /dev/null and b/big differ\n"));
        scene.branch(&format!("yes $(printf %01023d 0) | head -c {MAX_FILE} >big"));
        assert!(patch(scene, BranchDiff::default()).len() as u64 > MAX_FILE);
    });
}

#[test]
fn ignored_trees_and_git_are_folded_but_hide_nothing_sensitive() {
    on_overlays(|| {
        let scene = Scene::new(&format!(
            r"printf 'target/\nold/\n*.o\n.envrc\n' >.gitignore; mkdir old; echo 1 >old/x; echo 1 >kept.o; {REPOSITORY}
              git add -f kept.o; git commit -qm kept; git branch gone; git pack-refs --all"
        ));
        scene.branch(
            "echo 2 >a; git commit -qam second; git commit -q --allow-empty -m third; git branch -qD gone
             mkdir -p target/debug; echo 2 >target/debug/x; echo 2 >target/.envrc; rm -r old
             echo 2 >kept.o; echo 2 >:x.o
             echo 2 >.git/hooks/pre-push",
        );
        let summary = scene.call(Changes { summary: true, ..Changes::default() }).unwrap();
        let shown = lines(&summary);
        let (git, rest) = shown.split_once(", ").unwrap();
        assert!(git.starts_with("M .git/*"), "{shown}");
        let others =
            "A .git/hooks/pre-push!, A :x.o, M a, M kept.o, D old/, D old/x, A target/*3, A target/.envrc!";
        assert_eq!((rest, summary.sensitive), (others, 2));
        assert_eq!(summary.changes.iter().map(|it| it.folded.max(1)).sum::<u64>(), summary.total);
        let refs: Vec<_> =
            summary.refs.iter().map(|it| (&*it.name, it.old.clone(), it.new.clone())).collect();
        let (old, new) = (scene.owner("git rev-parse HEAD"), scene.branch("git rev-parse HEAD"));
        assert_eq!(refs, [("refs/heads/gone", old.clone(), String::new()), ("refs/heads/main", old, new)]);
        assert_eq!(summary.commits.iter().map(|it| &*it.subject).collect::<Vec<_>>(), ["third", "second"]);

        assert_eq!(patched_files(&scene, &[], false), "a kept.o target/.envrc");
        assert_eq!(patched_files(&scene, &["old", ".git/hooks"], false), ".git/hooks/pre-push old/x");
        assert!(
            patched_files(&scene, &[], true).ends_with(":x.o a kept.o old/x target/.envrc target/debug/x")
        );
    });
}

#[test]
fn a_summary_is_cut_at_its_limits_and_outlasts_a_git_that_hangs() {
    in_scene(REPOSITORY, |scene| {
        let summary = || scene.call(Changes { summary: true, ..Changes::default() }).unwrap();
        let commit = r"commit refs/heads/b%s\ncommitter t <t> 1 +0000\ndata 2\n%s\n";
        scene.branch(&format!("for n in $(seq 10 60); do printf '{commit}' $n $n; done | git fast-import"));
        assert_eq!((summary().refs.len(), summary().commits.len()), (MAX_REFS, MAX_COMMITS));
        scene.branch("mkfifo .gitignore");
        assert!(lines(&summary()).ends_with("A .gitignore"));
    });
}

#[test]
fn what_the_bases_hooks_and_settings_lead_to_is_sensitive() {
    on_overlays(|| {
        let scene = Scene::new(&format!(
            "{REPOSITORY}; git config include.path ../shared; git config -f shared core.hooksPath \"tools/my hooks\"
             ln -s ../../b .git/hooks/pre-commit; ln -s $(dirname $PWD)/merged0/c .git/hooks/pre-push; mkdir tools"
        ));
        scene.branch(
            "echo 2 >a; echo 2 >b; : >c; : >shared; mkdir 'tools/my hooks'; echo 2 >'tools/my hooks/x'",
        );
        assert_eq!(scene.changes(), "M a, M b!, A c!, M shared!, A tools/my hooks/, A tools/my hooks/x!");
        scene.branch("rm -r tools; ln -s . tools");
        assert_eq!(scene.commit().unwrap_err().details["paths"], "b\nc\nshared\ntools");
        scene.call(Commit { allow_sensitive: true, ..Commit::default() }).unwrap();
    });
}

#[test]
fn pages_show_one_look_at_the_branch() {
    in_scene("", |scene| {
        scene.branch("seq -f %0200g 1000 | xargs touch");
        let first = scene.call(Changes::default()).unwrap();
        let next = Changes { cursor: first.cursor.clone(), ..Changes::default() };
        scene.branch("touch late");
        let second = scene.call(next.clone()).unwrap();
        assert_eq!((first.changes.len() + second.changes.len(), &*second.cursor), (1000, ""));
        assert_eq!((second.digest, second.total), (first.digest, 1000));
        scene.restart();
        assert!(scene.call(next).unwrap_err().is(Code::Conflict));
        let made_up = Changes { cursor: "x".into(), ..Changes::default() };
        assert!(scene.call(made_up).unwrap_err().is(Code::InvalidRequest));
    });
}
