//! Policy files, hidden and read-only paths, devices and variables, through execctl.

mod branches;
mod devices;
mod file;
mod hidden;
mod read_only;

use crate::harness::*;

/// Makes the sandbox's directory the named workspace `w`, so that every later call has this policy and one cell.
#[track_caller]
fn govern(sandbox: &Sandbox, flags: &str) {
    sandbox.ctl(&format!("workspace create w . {flags}")).ok();
}

/// Governs the sandbox's directory as a linked worktree of `../main`, which has the file `a`.
fn linked_worktree(sandbox: &Sandbox, flags: &str) {
    let main = sandbox.outside.mkdir("main");
    main.commit_file("a", "old\n");
    main.git(&["worktree", "add", "-q", "../work"]);
    govern(sandbox, flags);
}

/// Runs a test in the workspace, and again in its branch `b`. It is given the flags that say which.
fn here_and_in_a_branch(prepare: impl Fn(&Sandbox), test: impl Fn(&Sandbox, &[&str])) {
    for place in [&[][..], &["--branch", "b"]] {
        println!("with {place:?}:");
        each_user(|sandbox| {
            prepare(sandbox);
            if !place.is_empty() {
                sandbox.ctl("branch create b").ok();
            }
            test(sandbox, place);
        });
    }
}

/// Requires that execctl denies each of these calls, and lets no secret out.
#[track_caller]
fn all_denied(sandbox: &Sandbox, place: &[&str], calls: &[&str]) {
    for call in calls {
        println!("{call}");
        let ran = sandbox.execctl(&[place, &Vec::from_iter(call.split(' '))].concat());
        assert!(!ran.refused("denied").contains(SECRET) && ran.stdout.is_empty());
    }
}
