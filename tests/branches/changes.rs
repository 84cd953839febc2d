//! What a branch shows of itself.

use super::*;

#[test]
fn a_path_on_both_sides_is_modified_however_that_came_about() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["sed", "over", "again", "mode", "type", "gone", "dir/kept", "dir/lost"]);
        sandbox.stage(
            "sed -i s/e/E/ sed; echo x > t; mv t over; rm again; echo x > again; chmod +x mode; rm type gone
            ln -s sed type; rm -r dir; mkdir dir empty; echo dir/kept > dir/kept; echo x > new",
        );
        let wanted = "M again\nD dir/lost\nA empty/\nD gone\nM mode\nA new\nM over\nM sed\nM type\n";
        assert_eq!(sandbox.changes(), wanted);
    });
}

#[test]
fn what_ends_up_the_same_is_not_listed() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["opened", "rewritten", "dir/moved"]);
        sandbox.stage(": >> opened; echo rewritten > rewritten; mv dir d; mv d dir; touch t; rm t");
        assert_eq!([sandbox.changes(), sandbox.ctl("branch diff b").ok()], ["", ""]);
    });
}

#[test]
fn a_list_of_many_pages_comes_whole() {
    let sandbox = Sandbox::new(None);
    let long = "n".repeat(200);
    sandbox.stage(&format!("for n in $(seq 1000 1999); do : > ${{n}}{long}; done"));
    let wanted: String = (1000..2000).map(|n| format!("A {n}{long}\n")).collect();
    assert_eq!(sandbox.changes(), wanted);
    let listed = &sandbox.ctl("branch changes b --json").json()["changes"];
    assert_eq!((listed["changes"].as_array().unwrap().len(), &listed["total"]), (1000, &"1000".into()));
}

#[test]
fn names_that_a_command_chose_cannot_drive_a_terminal_and_can_be_given_back() {
    let sandbox = Sandbox::new(None);
    sandbox.stage(r#"mkdir "$(printf 'd\033[2J')"; touch "$(printf 'a\nA fake')" "$(printf '\377')""#);
    assert_eq!(sandbox.changes(), "A \"a\\nA fake\"\nA \"d\\033[2J/\"\nA \"\\377\"\n");
    sandbox.execctl(&["branch", "commit", "b", "\"d\\033[2J/\""]).ok();
    assert_eq!(Vec::from_iter(sandbox.tree.snapshot().into_keys()), [PathBuf::from("d\x1b[2J")]);
}

#[test]
fn git_applies_a_piped_diff_to_the_byte() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["edited", "gone", "mode", "type", "dir/moved", "sp ace"]);
        sandbox.tree.write("binary", b"\0old");
        sandbox.stage(
            r"printf 'a\033[2J\r\n\377 no end' >> edited; rm gone type; chmod +x mode; ln -s edited type; : > empty
            mv dir other; echo x >> 'sp ace'; printf '\0new\377' > binary; seq 60000 > pages",
        );
        sandbox.outside.sh("cp -a work copy");
        let copy = sandbox.outside.mkdir("copy");
        sandbox.outside.write("patch", sandbox.ctl("branch diff b").stdout);
        copy.git(&["apply", "../patch"]);
        sandbox.ctl("branch commit b").ok();
        assert!(copy.snapshot() == sandbox.tree.snapshot());
    });
}

#[test]
fn a_diff_leaves_out_git_and_ignored_files_unless_asked() {
    each_user(|sandbox| {
        sandbox.tree.commit_file(".gitignore", "target/\n");
        sandbox.stage("mkdir target src; echo 1 > target/out; echo 2 > src/a; echo 3 > top; git tag v1");
        let files = |words: &str| {
            let patch = sandbox.ctl(words).ok();
            patch.lines().filter_map(|line| line.strip_prefix("+++ b/")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(files("branch diff b"), "src/a top");
        assert_eq!(files("branch diff b src"), "src/a");
        assert_eq!(files(&format!("branch diff b {}", sandbox.tree.path("top").display())), "top");
        assert_eq!(files("branch diff b --all"), ".git/refs/tags/v1 src/a target/out top");
        assert!(sandbox.ctl("branch diff b --json").json()["branch_diff"]["patch"].is_string());
        assert_eq!(sandbox.ctl("--branch b read target/out").ok(), "1\n");
    });
}

#[test]
fn a_summary_folds_ignored_trees_and_shows_what_git_gains() {
    each_user(|sandbox| {
        sandbox.tree.commit_file(".gitignore", "target/\n");
        sandbox.stage("mkdir target; touch target/1 target/2 a; git add a; git commit -qm 'Add a'");
        let summary = sandbox.ctl("branch changes b --summary").ok();
        assert_has(
            &summary,
            &["M .git/ (", "A a\n", "A target/ (3 paths)\n", "ref refs/heads/main: ", " Add a\n"],
        );
        assert_eq!(summary.lines().count(), 5, "{summary}");
    });
}

#[test]
fn writes_outside_the_workspace_are_not_held_and_the_result_says_so() {
    each_user(|sandbox| {
        let (dir, grant) = granted(sandbox);
        let said = format!("not held: writes to {}", dir.root.display());
        let ran = sandbox.ctl_sh(&format!("{grant} run --dry-run"), "touch held ../granted/through");
        assert_has(&ran.stderr, &["A held\n", &said]);
        assert!(dir.has("through") && !sandbox.tree.has("held"));

        sandbox.ctl_sh(&format!("{grant} run --defer b"), "touch held").ok();
        let listed = sandbox.ctl(&format!("{grant} branch changes b"));
        assert_eq!(listed.ok(), "A held\n");
        assert_has(&listed.stderr, &[&said]);
    });
}

#[test]
fn a_reviewer_who_names_no_policy_still_learns_what_was_not_held() {
    let sandbox = Sandbox::new(None);
    let (_, grant) = granted(&sandbox);
    sandbox.ctl_sh(&format!("{grant} run --defer b"), "touch held ../granted/through").ok();
    sandbox.restart();
    assert_has(&sandbox.ctl("branch changes b").stderr, &["not held: "]);
}
