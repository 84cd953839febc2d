//! What a command takes from its caller: the umask, the priority and the resource limits.

use crate::harness::{Ran, Sandbox, each_user};

/// Runs a shell line outside the cell, in which `$0` is execctl.
fn outside(sandbox: &Sandbox, line: &str) -> Ran {
    let mut shell = sandbox.tree.command("bash");
    shell.env("HOME", &sandbox.home.root).args(["-ec", line]).arg(sandbox.program("execctl").get_program());
    shell.stdin(std::process::Stdio::null()).output().unwrap().into()
}

#[test]
fn a_command_has_its_callers_umask() {
    each_user(|sandbox| {
        let line = r#"
            umask 077; $0 run -- touch closed; $0 git -- init -q
            echo '{"exec": {"argv": ["touch", "called"]}}' | $0 call >/dev/null
            PATH=${0%/*}:$PATH $0 --via 'umask 002; env' run -- touch carried
            umask 002; $0 run -- touch open
            PATH=${0%/*}:$PATH $0 --via 'umask 077; env' run -- touch far
            stat -c %a closed .git/HEAD called carried open far"#;
        assert_eq!(outside(sandbox, line).ok(), "600\n600\n600\n600\n664\n600\n");
    });
}
