//! The steps that an agent's hooks mark.

use super::*;

/// The id of the one step whose line in `history` has `part`.
#[track_caller]
fn step<'a>(history: &'a str, part: &str) -> &'a str {
    let lines = Vec::from_iter(history.lines().filter(|line| line.contains(part)));
    assert_eq!(lines.len(), 1, "{part:?} in:\n{history}");
    lines[0].split(' ').next().unwrap()
}

#[test]
fn each_tool_is_a_step_that_a_rewind_takes_back_while_the_persons_edits_stay() {
    for (flags, branch) in [("", "--branch puppet"), ("--in-place", "")] {
        each_user(|sandbox| {
            sandbox.tree.commit_file("old", "old\n");
            let mut agent = Puppet::start(sandbox, flags);
            agent.does("tool Write 'echo new > new'; tool Read 'cat new'; tool Bash 'rm old; false'");
            sandbox.tree.write("mine", "mine\n");
            assert_eq!(agent.does("tool Bash 'cat mine; touch last'"), "mine");

            let history = sandbox.ctl(&format!("{branch} history")).ok();
            step(&history, "Write echo new > new  (ok)  A new");
            assert!(!history.contains("Read"), "{history}");
            let removal = step(&history, "Bash rm old; false  (failed)  D old");
            let ran = sandbox.ctl(&format!("{branch} rewind --before {removal}"));
            assert!(!(ran.ok() + &ran.stderr).contains("network"), "{ran:?}");
            assert_eq!(agent.does("ls last mine new old 2> /dev/null"), "mine new old");
            agent.ends();
        });
    }
}

#[test]
fn the_end_of_a_turn_ends_its_steps_and_an_after_hook_alone_makes_one() {
    let sandbox = Sandbox::new(None);
    let mut agent = Puppet::start(&sandbox, "--in-place");
    agent.does("hook before Bash interrupted; touch theirs; execctl hook idle");
    sandbox.ctl("history").ok();
    sandbox.tree.write("mine", "");
    agent.ends();
    let history = sandbox.ctl("history").ok();
    assert!(history.contains("Bash interrupted  (cut off)  A theirs\n"), "{history}");

    let after = r#"touch a; echo '{"tool_name": "Edit", "tool_input": {"file_path": "a"}}' | execctl hook after; touch b"#;
    sandbox.ctl_sh("agent", after).ok();
    step(&sandbox.ctl("--branch sh history").ok(), "Edit a  (ok)  A a");
    assert!(!sandbox.ctl("--branch sh history").ok().contains("A a, A b"));
}

#[test]
fn a_hook_never_fails_and_the_cell_can_ask_for_nothing_else() {
    let sandbox = Sandbox::new(None);
    let mut agent = Puppet::start(&sandbox, "");
    for line in [
        "echo junk | execctl hook before",
        "execctl hook --no-such",
        "EXECD_AGENT_SOCKET=/missing execctl hook idle",
        "yes | execctl hook after",
    ] {
        assert_eq!(agent.does(&format!("{line} 2> /dev/null; echo $?")), "0", "{line}");
    }
    for verb in ["branch commit puppet", "grant allow x", "grant list", "run true", "shutdown"] {
        assert_has(&agent.does(&format!("execctl {verb}")), &["error[unsupported]", "only `grant request`"]);
    }
    assert_has(&agent.does("execctl launch true"), &["started already"]);
    sandbox.ctl("--id theirs grant request --allow-net a.test --why x --detach").ok();
    assert_has(&agent.does("execctl grant wait theirs"), &["error[not_found]"]);
    assert_has(&agent.does("execctl grant request --allow-net a.test --why $(seq -s, 9999)"), &["too long"]);
    // What is missing and what is forbidden look the same.
    let [missing, forbidden] = ["/no/such/path", "/proc"]
        .map(|it| agent.does(&format!("execctl grant request --allow-read {it} --why x")));
    assert!(missing == forbidden && missing.starts_with("error[denied]"), "{missing}\n{forbidden}");
    agent.ends();
}

#[test]
fn what_the_person_saves_after_interrupting_a_tool_stays_theirs() {
    let sandbox = Sandbox::new(None);
    let agent = r#"stty raw; echo '{"tool_name": "Slow"}' | execctl hook before; touch half; echo ready; head -c2 >/dev/null"#;
    install(&sandbox, "tui", &format!("command = ['sh', '-c', '''{agent}''']\nhooks.before_tools = true"));
    let mut person = Person::starts(sandbox.client().words("agent tui --in-place"));
    person.sees("ready");
    // This captures a part of the step.
    sandbox.ctl("checkpoint meanwhile").ok();
    person.types("\x1b");
    eventually("the step has ended", || sandbox.ctl("history").ok().contains("Slow  (cut off)"));
    sandbox.tree.write("mine", "");
    person.types("q");
    assert_eq!(person.waits(), Some(0), "{}", person.seen);
    let history = sandbox.ctl("history").ok();
    sandbox.ctl(&format!("rewind --before {}", step(&history, "A half"))).ok();
    assert_eq!([sandbox.tree.has("half"), sandbox.tree.has("mine")], [false, true]);
}
