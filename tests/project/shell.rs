//! `shell`, and `run` at a terminal.

use super::*;

#[test]
fn the_shell_is_the_owners_and_its_prompt_names_the_workspace_and_branch() {
    each_user(|sandbox| {
        project(sandbox);
        sandbox.ctl("branch create b").ok();
        for (shell, flags, prompt) in
            [("/bin/bash", "shell", "(execd work) "), ("/bin/sh", "--branch b shell", "(execd work@b) ")]
        {
            let mut person = Person::starts(at(sandbox, "web").client().env("SHELL", shell).words(flags));
            person.sees(prompt);
            person.types("echo \"$0 $(cat page) $(stty size)\"; exit 7\r");
            person.sees(&format!("{shell} below 40 120"));
            assert_eq!(person.waits(), Some(7));
        }
        assert_eq!(sandbox.execctl_with("cat top", &["shell"]).ok(), "above\n");
    });
}

#[test]
fn run_gives_a_terminal_only_when_all_three_streams_are_one() {
    const LINE: &str = "[ -t 0 ] && echo has-one || echo has-none";
    each_user(|sandbox| {
        for (flags, redirection, wanted) in [
            ("", "", "has-one"),
            ("--no-tty", "", "has-none"),
            ("", "</dev/null", "has-none"),
            ("", "2>/dev/null", "has-none"),
            ("", "| cat", "has-none"),
        ] {
            let line = format!("$0 run {flags} -- sh -c '{LINE}' {redirection}");
            let mut person =
                Person::starts(sandbox.command("sh").args(["-c", &line]).arg(sandbox.path_of("execctl")));
            assert_eq!((person.waits(), person.seen.trim()), (Some(0), wanted), "{line}");
        }
        // The terminal is no part of the request, so a retry from a script gets the answer.
        Person::runs(sandbox, "--id once run -- sh -c", &[LINE]).waits();
        assert_eq!(sandbox.ctl_sh("--id once run", LINE).ok(), "has-one\r\n");
    });
}
