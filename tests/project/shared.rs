//! What a call is told of the others in its workspace.

use super::*;

#[test]
fn a_call_that_joins_a_wider_cell_is_told_what_it_inherits() {
    each_user(|sandbox| {
        let holder = sandbox.begin("--allow-net example.com --set-env KEY=hush run", "echo up; cat");
        let joined = sandbox.sh("true");
        let wanted = "execctl: joining the cell in use, which has --allow-net example.com --set-env KEY\n";
        assert_eq!((joined.code, &*joined.stderr), (Some(0), wanted));
        assert_eq!(sandbox.ctl("ls").stderr, "");
        assert_eq!(sandbox.ctl("--allow-net example.com --set-env KEY=hush run -- true").stderr, "");
        finish(holder).ok();
        sandbox.restart();

        sandbox.ctl("--set-env KEY=hush run -- true").ok();
        let alone = sandbox.sh("echo ${KEY-unset}");
        assert_eq!((&*alone.ok(), &*alone.stderr), ("unset\n", ""));
    });
}

#[test]
fn busy_names_the_command_or_the_client_that_holds_the_cell() {
    each_user(|sandbox| {
        sandbox.ctl("branch create b").ok();
        sandbox.ctl("--branch b --id server run --detach -- sleep 600").ok();
        let refused = sandbox.ctl("--allow-net all run -- true");
        let said = refused.refused("busy");
        assert_has(said, &[r#"by the command "server" in the branch b: sleep 600"#]);
        assert_has(sandbox.ctl("workspace create api .").refused("busy"), &[r#""server""#]);
        sandbox.ctl(said.split('`').nth(1).unwrap().strip_prefix("execctl ").unwrap()).ok();

        let (mut forward, _) = first_line(sandbox.client().args(["forward", "3000:0"]));
        let refused = sandbox.ctl("--allow-net all run -- true");
        assert_has(refused.refused("busy"), &[&format!("by the client with pid {}", forward.id())]);
        forward.kill().unwrap();
        forward.wait().unwrap();
    });
}

#[test]
fn ps_and_forward_point_to_the_branch_that_has_the_command() {
    each_user(|sandbox| {
        sandbox.ctl("branch create b").ok();
        assert_eq!(sandbox.ctl("ps").stderr, "");
        sandbox.ctl("--branch b --id server run --detach -- sleep 600").ok();
        let listed = sandbox.ctl("ps");
        let wanted = "execctl: the branch b has 1 command (sleep 600): `execctl --branch b ps`\n";
        assert_eq!((&*listed.ok(), &*listed.stderr), ("", wanted));
        assert_eq!(sandbox.ctl("--branch b ps").stderr, "");
        for verb in ["output", "kill", "wait", "attach"] {
            assert_has(sandbox.execctl(&[verb, "server"]).refused("not_found"), &["`execctl --branch b`"]);
        }
        assert!(!sandbox.ctl("output other").refused("not_found").contains("--branch"));

        let mut forward = sandbox.spawn("forward 3000:0");
        let said = BufReader::new(forward.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        assert_has(&said, &["`execctl --branch b forward 3000`"]);
        forward.kill().unwrap();
        forward.wait().unwrap();
    });
}
