//! How much later an agent starts in a cell than outside.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::harness::{Execctl, Launch, finish, first_line};
use crate::host::Host;
use crate::measure::{Race, Team, row};

/// Claude Code's profile is used, with its key, files, instructions and hooks, for a program that only prints a line.
const PROGRAM: &str = "#!/bin/sh\necho started\n";

pub fn run() {
    let host = Host::start();
    let sandbox = &host.sandbox;
    sandbox.tree.commit_file("README.md", "hello\n");
    sandbox.home.executable(".local/bin/claude", PROGRAM);
    sandbox.home.write(".claude/CLAUDE.md", "Be brief.\n");
    let path = format!("{}:/usr/bin:/bin", sandbox.home.path(".local/bin").display());
    let execctl = |words: &str| {
        let mut command = sandbox.client();
        command.env("PATH", &path).env("ANTHROPIC_API_KEY", "made-up-key").words(words);
        command
    };
    let on_a_branch_just_made = || {
        execctl("branch create made").run().ok();
        let took = to_first_line(execctl("--branch made agent claude"));
        execctl("branch abort made").run().ok();
        took
    };
    let outside = || to_first_line(sandbox.command(sandbox.home.path(".local/bin/claude")));
    let race = Race::new("start an agent, to its first line", "outside", outside)
        .with(Team::Ours, "on a branch that was just made", on_a_branch_just_made)
        .with(Team::Ours, "in place", || to_first_line(execctl("agent claude --in-place")))
        .with(Team::Ours, "with the making of its branch", || to_first_line(execctl("agent claude")));
    let sides = race.run(100).sides;
    let later = sides[1].2.median().saturating_sub(sides[0].2.median());
    row("later than outside, apart from making its branch", format_args!("{later:.1?}"));
}

fn to_first_line(mut command: Command) -> Duration {
    let start = Instant::now();
    let (child, _) = first_line(command.stdout(Stdio::piped()));
    let took = start.elapsed();
    finish(child).ok();
    took
}
