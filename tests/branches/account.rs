//! The review accounts for all that a commit would land: it shows each change, or says that it does not.

use super::*;

/// What a diff of `b` ends by saying, without the words that start each line.
#[track_caller]
fn left_out(sandbox: &Sandbox, words: &str) -> Vec<String> {
    let ran = sandbox.ctl(words);
    ran.ok();
    ran.stderr.lines().map(|line| line.strip_prefix("left out: ").unwrap().into()).collect()
}

#[test]
fn a_branch_cannot_hide_a_change_with_ignore_rules() {
    each_user(|sandbox| {
        sandbox.tree.commit_file(".gitignore", "dev.db\n.env\n");
        fill(&sandbox.tree, &["dev.db", ".env"]);
        sandbox.stage(
            "rm dev.db; echo x > .env; mkdir t; echo '*' > t/.gitignore; echo planted > t/conftest.py",
        );
        let listed = "M .env\nD dev.db\nA t/\nA t/.gitignore\nA t/conftest.py\n";
        assert_eq!([sandbox.changes(), sandbox.ctl("branch changes b --summary").ok()], [listed; 2]);
        assert_has(&sandbox.ctl("branch diff b").ok(), &["+++ b/t/conftest.py\n@@ -0,0 +1 @@\n+planted\n"]);
        assert_eq!(left_out(sandbox, "branch diff b"), ["M .env: ignored", "D dev.db: ignored"]);
        assert_eq!(left_out(sandbox, "branch diff b --all"), [""; 0]);
        assert_eq!(left_out(sandbox, "branch diff b t .env"), [""; 0]);
    });
}

#[test]
fn what_the_base_tracks_is_shown_whatever_the_branch_tells_git() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("out/kept", "old\n");
        sandbox.tree.commit_file(".gitignore", "out/\n");
        sandbox.stage(
            "git rm -q --cached out/kept; echo new | tee out/kept out/forced out/other > mine
            echo mine >> .git/info/exclude; git add -f out/forced",
        );
        let stat = "A mine +1 -0\nA out/forced +1 -0\nM out/kept +1 -1\n3 files changed, +3 -1\n";
        assert_eq!(sandbox.ctl("branch diff b --stat").ok(), stat);
        let left_out = left_out(sandbox, "branch diff b");
        assert_eq!(left_out[0], "M out/ (1 path: 1 added): ignored");
        assert!(
            left_out[1].starts_with("M .git/ (") && left_out[1].ends_with(" paths): git's state"),
            "{left_out:?}"
        );
    });
}

#[test]
fn the_owners_global_excludes_apply() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "");
        sandbox.home.write(".config/git/ignore", "*.swp\n");
        sandbox.stage("touch a.swp a.bak");
        assert_eq!(left_out(sandbox, "branch diff b"), ["A a.swp: ignored"]);
        sandbox.ctl("branch abort b").ok();
        sandbox.home.write("mine", "*.bak\n");
        sandbox.as_owner("git config --global core.excludesFile '~/mine'");
        sandbox.stage("touch a.swp a.bak");
        assert_eq!(left_out(sandbox, "branch diff b"), ["A a.bak: ignored"]);
    });
}

#[test]
fn caches_fold_to_a_line_and_a_few_losses_in_an_ignored_tree_are_named() {
    each_user(|sandbox| {
        sandbox.tree.commit_file(".gitignore", "data/\nmany/\ntarget/\n__pycache__/\n");
        sandbox.tree.sh("mkdir data many target __pycache__; touch data/1 data/2 target/1 target/2 __pycache__/1
            echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG; cd many; touch $(seq 11)");
        sandbox.stage(
            "echo x | tee data/1 data/3 data/4 target/1 target/3 __pycache__/1; rm data/2 target/2
            cd many; rm $(seq 10)",
        );
        let named = || sandbox.ctl("branch changes b --summary").ok().matches("D many/").count();
        assert_eq!(named(), 10);
        sandbox.ctl("--branch b rm many/11").ok();
        let summary = [
            "M __pycache__/ (1 path: 1 changed)",
            "M data/ (2 paths: 2 added)",
            "M data/1",
            "D data/2",
            "M many/ (11 paths: 11 deleted)",
            "M target/ (3 paths: 1 added, 1 changed, 1 deleted)",
        ];
        assert_eq!(sandbox.ctl("branch changes b --summary").ok(), summary.join("\n") + "\n");
        assert_eq!(left_out(sandbox, "branch diff b"), summary.map(|it| format!("{it}: ignored")));
    });
}

#[test]
fn a_diff_ends_with_what_no_patch_can_say_and_git_still_applies_it() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["private", "script", "dir/a"]);
        sandbox.tree.sh("mkdir gone; chmod 644 private script; chmod 755 dir");
        sandbox.stage(
            "mkdir -p deep/empty full; echo x > full/a; rmdir gone; mkfifo pipe; chmod 600 private; chmod 755 script
            chmod 700 dir; touch open; chmod 666 open",
        );
        let wanted = [
            "A deep/empty/: an empty directory",
            "M dir/: mode 755 -> 700",
            "D gone/: an empty directory",
            "A open: mode 666",
            "A pipe: a FIFO or another special file",
            "M private: mode 644 -> 600",
        ];
        assert_eq!(left_out(sandbox, "branch diff b"), wanted);
        assert_eq!(left_out(sandbox, "branch diff b --stat"), wanted);
        sandbox.outside.write("patch", sandbox.ctl("branch diff b").stdout);
        sandbox.tree.sh("git apply --check ../patch");
        let json = sandbox.ctl("branch diff b --json").json();
        assert_eq!(json["branch_diff"]["left_out"][4]["reason"], "REASON_SPECIAL");
    });
}

#[test]
fn a_file_too_large_to_show_is_named_and_git_refuses_the_patch() {
    let sandbox = Sandbox::new(None);
    fill(&sandbox.tree, &["large"]);
    sandbox.stage("truncate -s 33M large");
    assert_eq!(left_out(&sandbox, "branch diff b"), ["M large: too large to show"]);
    sandbox.outside.write("patch", sandbox.ctl("branch diff b").stdout);
    assert_has(&sandbox.tree.sh("git apply ../patch 2>&1; true"), &["cannot apply binary patch to 'large'"]);
}

#[test]
fn counts_and_what_is_left_out_come_whole_over_many_pages() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file(".gitignore", "*.o\n");
    sandbox.stage(
        "for n in $(seq -f %0200g 700); do echo x > $n; mkdir $n.d; : > $n.o; done; printf '\\0' > bin",
    );
    assert!(sandbox.ctl("branch diff b --stat").ok().ends_with("A bin binary\n701 files changed, +700 -0\n"));
    let said = left_out(&sandbox, "branch diff b");
    assert_eq!((said.len(), &*said[720]), (721, "680 more new paths: ignored"));
    let json = sandbox.ctl("branch diff b --json").json();
    assert_eq!(json["branch_diff"]["left_out"].as_array().unwrap().len(), 1400);
}

#[test]
fn a_conflict_is_marked_beside_the_list() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["both", "mine"]);
        sandbox.stage("echo branch | tee both > mine");
        sandbox.tree.write("both", "owner\n");
        let listed = sandbox.ctl("branch changes b");
        assert_eq!(listed.ok(), "M both\nM mine\n");
        assert!(
            listed.stderr.starts_with("conflict: both: ") && !listed.stderr.contains("mine"),
            "{}",
            listed.stderr
        );
        assert_eq!(sandbox.ctl("branch changes b --json").json()["changes"]["conflicts"], "1");
    });
}

#[test]
fn a_readers_hidden_paths_are_counted_and_never_named() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("vault/key", SECRET);
        sandbox
            .stage("echo more >> vault/key; echo x > a; git add a; git commit -qm subject; git tag tagged");
        let said = |hide: &str, words: &str| {
            let ran = sandbox.ctl(&format!("--hide {hide} branch {words}"));
            ran.ok() + &ran.stderr
        };
        for words in ["changes b", "changes b --summary", "diff b --all", "diff b --stat", "diff b --json"] {
            let said = said("vault", words);
            assert!(!said.contains("vault/") && !said.contains(SECRET), "{words}: {said}");
        }
        assert_has(
            &said("vault", "changes b --summary"),
            &["hidden: 1 changed path ", " subject\n", "tagged"],
        );
        assert_has(&said("vault", "diff b"), &["left out: 1 path: hidden by the policy\n"]);
        assert!(!said("vault", "diff b a").contains("hidden"));
        for (hide, word) in [(".git", "subject"), (".git/objects", "subject"), (".git/refs/tags", "tagged")] {
            let said = said(hide, "changes b --summary");
            assert!(said.contains("A a\n") && !said.contains(word), "{hide}: {said}");
        }
    });
}

#[test]
fn a_merge_is_marked_and_the_diff_shows_only_the_branchs_side() {
    each_user(|sandbox| {
        sandbox.tree.sh("seq 20 > a");
        sandbox.stage("sed -i s/20/branch/ a");
        sandbox.tree.sh("sed -i 1s/1/owner/ a");
        let listed = sandbox.ctl("branch changes b");
        assert_eq!(listed.ok(), "M a\n");
        assert!(listed.stderr.starts_with("merge: a: "), "{}", listed.stderr);
        assert_eq!(sandbox.ctl("branch diff b --stat").ok(), "M a +1 -1\n1 file changed, +1 -1\n");
    });
}

#[test]
fn the_ignore_rules_are_the_bases_whatever_the_owner_writes_later() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file(".gitignore", "old\n");
    sandbox.ctl("branch create b --pinned").ok();
    sandbox.ctl("--branch b run touch old new").ok();
    sandbox.tree.write(".gitignore", "new\n");
    assert_eq!(left_out(&sandbox, "branch diff b"), ["A old: ignored"]);
}

#[test]
fn a_diff_says_when_a_files_earlier_content_is_gone() {
    let sandbox = Sandbox::new(None);
    // A one-shot run's branch has no copy of the workspace.
    sandbox.tree.sh("seq 3000000 > a");
    sandbox.ctl_sh("run --review", "echo branch > a").ok();
    sandbox.tree.write("a", "owner\n");
    let diff = format!("branch diff {}", sandbox.undecided()[0]);
    assert_eq!(left_out(&sandbox, &diff), ["M a: its earlier content is not known, so read it whole"]);
    assert!(!sandbox.ctl(&diff).ok().contains("@@"));
}

#[test]
fn what_is_handed_on_to_the_home_is_said_wherever_changes_are() {
    each_user(|sandbox| {
        let (line, note) = ("touch a ~/note", sandbox.sh("echo ~/note").ok());
        let handed_on = format!("handed on: A {note}");
        assert_has(&sandbox.ctl_sh("run --dry-run", line).stderr, &[&handed_on]);
        sandbox.stage(line);
        assert_eq!(sandbox.changes(), "A a\n");
        let said = format!("A {}: handed on to the workspace's home, or its image's root", note.trim_end());
        assert_eq!(left_out(sandbox, "branch diff b"), [said]);
        for words in ["branch changes b", "branch changes b --summary", "branch commit b"] {
            assert_has(&sandbox.ctl(words).stderr, &[&handed_on]);
        }
    });
}
