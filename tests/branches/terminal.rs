//! What a person at a terminal is shown and asked.

use super::*;

const QUESTION: &str = "decide later: ";

fn review(sandbox: &Sandbox, line: &str) -> Person {
    let mut person = Person::runs(sandbox, "run --review", &["sh", "-c", line]);
    person.sees(QUESTION);
    person
}

#[test]
fn a_review_shows_a_coloured_diff_and_does_as_it_is_told() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        for (answer, content, kept) in
            [("n\n", "a\n", 0), ("\n", "a\n", 1), ("\x04", "a\n", 2), ("y\n", "new\n", 2)]
        {
            let mut person = review(sandbox, "echo new > a");
            assert_has(
                &person.seen,
                &["M a\r\n", "\x1b[31m-a\x1b[m", "\x1b[32m+new\x1b[m", "Commit 1 path?"],
            );
            assert_eq!(sandbox.tree.read("a"), "a\n");
            person.types(answer);
            assert_eq!(person.waits(), Some(0));
            assert_eq!((&*sandbox.tree.read("a"), sandbox.undecided().len()), (content, kept));
        }
    });
}

#[test]
fn a_review_asks_after_a_command_that_had_a_terminal_and_failed() {
    let sandbox = Sandbox::new(None);
    let mut person =
        Person::runs(&sandbox, "run --review --tty", &["sh", "-c", "echo ready; head -1 > .envrc; exit 3"]);
    person.sees("ready");
    person.types("typed\r");
    person.sees(QUESTION);
    assert_has(
        &person.seen,
        &["sensitive: .envrc: ", "The command failed. Commit 1 path, 1 of them sensitive?"],
    );
    person.types("y\r");
    assert_eq!((person.waits(), &*sandbox.tree.read(".envrc")), (Some(3), "typed\n"));
}

#[test]
fn a_yes_is_only_for_what_was_shown() {
    let sandbox = Sandbox::new(None);
    let mut person = review(&sandbox, "echo good > a");
    let name = sandbox.undecided().pop().unwrap();
    sandbox.ctl_sh(&format!("--branch {name} run"), "echo evil > a").ok();
    person.types("y\n");
    assert_eq!(person.waits(), Some(125));
    assert!(person.seen.contains("error[conflict]") && !sandbox.tree.has("a"));
}

#[test]
fn what_was_typed_before_the_question_does_not_answer_it() {
    let sandbox = Sandbox::new(None);
    let (dir, grant) = granted(&sandbox);
    let line = "touch a; echo ready; until [ -e ../granted/go ]; do sleep 0.01; done";
    let mut person = Person::runs(&sandbox, &format!("{grant} run --review"), &["sh", "-c", line]);
    person.sees("ready");
    person.types("y");
    person.sees("ready\r\ny");
    dir.write("go", "");
    person.sees(QUESTION);
    person.types("\n");
    assert_eq!((person.waits(), sandbox.tree.has("a")), (Some(0), false));
}

#[test]
fn an_interrupt_at_the_question_keeps_the_branch() {
    let sandbox = Sandbox::new(None);
    let mut person = review(&sandbox, "touch a");
    signal(person.execctl.id(), Signal::INT);
    assert_eq!((person.waits(), sandbox.undecided().len(), sandbox.tree.has("a")), (Some(130), 1, false));
}

#[test]
fn nothing_that_a_command_wrote_to_files_or_git_drives_the_terminal() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_all();
    let line =
        r#"bad=$(printf 'x\033]0;title\007\rx'); echo "$bad" > "$bad"; git add .; git commit -qm "$bad""#;
    let mut reviewing = review(&sandbox, line);
    reviewing.types("\n");
    let mut reading = Person::runs(&sandbox, "branch diff", &[&sandbox.undecided()[0]]);
    for person in [&mut reviewing, &mut reading] {
        assert_eq!(person.waits(), Some(0));
        assert_has(&person.seen, &["\x1b[32m+x\\u{1b}]0;title\\u{7}\\rx\x1b[m"]);
        assert!(!person.seen.contains("\x1b]") && !person.seen.contains("\rx"), "{:?}", person.seen);
    }
}

#[test]
fn a_commit_of_sensitive_changes_asks() {
    each_user(|sandbox| {
        sandbox.stage("touch .envrc");
        for (answer, code) in [("\n", 1), ("n\n", 1), ("y\n", 0)] {
            let mut person = Person::runs(sandbox, "branch commit b", &[]);
            person.sees("[y/N] ");
            assert_has(&person.seen, &["sensitive: .envrc: "]);
            person.types(answer);
            assert_eq!((person.waits(), sandbox.tree.has(".envrc")), (Some(code), code == 0));
        }
    });
}

#[test]
fn a_review_that_was_answered_is_not_asked_again_under_its_id() {
    let sandbox = Sandbox::new(None);
    let mut person = Person::runs(&sandbox, "--id x run --review mkdir a", &[]);
    person.sees(QUESTION);
    person.types("y\n");
    assert_eq!(person.waits(), Some(0));
    let mut again = Person::runs(&sandbox, "--id x run --review mkdir a", &[]);
    assert_eq!(again.waits(), Some(0));
    assert!(again.seen.starts_with("A a/\r\nexecctl: committed run-"), "{:?}", again.seen);
}

/// What `branch diff b` with these flags and variables shows on a terminal.
fn diff_on_terminal(sandbox: &Sandbox, flags: &[&str], variables: &[(&str, &str)]) -> String {
    let mut execctl = sandbox.client();
    let mut person =
        Person::starts(execctl.args(["branch", "diff", "b"]).args(flags).envs(variables.iter().copied()));
    assert_eq!(person.waits(), Some(0), "{}", person.seen);
    person.seen
}

#[test]
fn a_diff_on_a_terminal_goes_through_the_pager_that_git_would_use() {
    let sandbox = Sandbox::new(None);
    sandbox.stage(r"printf 'new\033[2J\n' > a; mkdir empty");
    let bin = sandbox.outside.mkdir("bin");
    bin.sh(r#"printf '#!/bin/sh\nexec sed "s/^/less $LESS:/"\n' > less; chmod +x less"#);
    let path = format!("{}:/usr/bin:/bin", bin.root.display());
    let (git_pager, pager) = (("GIT_PAGER", "sed s/^/git:/"), ("PAGER", "sed s/^/pager:/"));
    let terminal = [("TERM", "xterm"), ("PATH", &path)];
    for (flags, variables, prefix) in [
        (&[][..], &[][..], "less FRX:"),
        (&[], &[("LESS", "S")], "less S:"),
        (&[], &[pager], "pager:"),
        (&[], &[git_pager, pager], "git:"),
        (&[], &[("GIT_PAGER", ""), pager], ""),
        (&[], &[("PATH", "/nowhere")], ""),
        (&["--no-pager"], &[git_pager], ""),
    ] {
        let seen = diff_on_terminal(&sandbox, flags, &[&terminal, variables].concat());
        let ending = format!(
            "\n{prefix}\x1b[32m+new\\u{{1b}}[2J\x1b[m\r\n{prefix}left out: A empty/: an empty directory\r\n"
        );
        assert!(seen.ends_with(&ending), "{variables:?}: {seen:?}");
    }
    let plain = diff_on_terminal(&sandbox, &[], &[pager, ("NO_COLOR", "1")]);
    assert!(plain.contains("pager:+new") && !plain.contains('\x1b'), "{plain:?}");
    let piped = sandbox.client().args(["branch", "diff", "b"]).envs([pager]).run().ok();
    assert!(piped.ends_with("\n+new\x1b[2J\n"), "{piped:?}");
}

#[test]
fn a_diff_waits_for_its_pager_and_ends_quietly_when_that_is_left() {
    let sandbox = Sandbox::new(None);
    sandbox.stage("seq 200000 > a");
    let mut execctl = sandbox.client();
    execctl.args(["branch", "diff", "b"]).env("PAGER", "head -c1 >/dev/null; echo paging; read key <&2");
    let mut person = Person::starts(&mut execctl);
    person.sees("paging");
    signal(person.execctl.id(), Signal::INT);
    person.types("q\n");
    assert_eq!((person.waits(), &*person.seen), (Some(0), "paging\r\nq\r\n"));
}

#[test]
fn a_review_says_what_its_diff_leaves_out_and_what_would_conflict() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file(".gitignore", ".env\n");
    fill(&sandbox.tree, &[".env", "a"]);
    let (dir, grant) = granted(&sandbox);
    let line = "echo new | tee .env > a; echo ready; until [ -e ../granted/go ]; do sleep 0.01; done";
    let mut person = Person::runs(&sandbox, &format!("{grant} run --review"), &["sh", "-c", line]);
    person.sees("ready");
    sandbox.tree.write("a", "the owner's\n");
    dir.write("go", "");
    person.sees(QUESTION);
    assert_has(
        &person.seen,
        &["left out: M .env: ignored", "conflict: a: ", "Commit 2 paths, 1 of them in conflict?"],
    );
    person.types("n\n");
    assert_eq!(person.waits(), Some(0));
}
