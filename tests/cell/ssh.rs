//! ssh in a cell has the owner's hosts, and none of their keys.

use super::*;

#[test]
fn the_systems_config_may_include_roots_files() {
    skip_unless!(has_root() && installed("ssh") && installed("unshare") && installed("setpriv"));
    let sandbox = Sandbox::new(Some(ORDINARY));
    let roots = Tree { owner: None, ..sandbox.outside.clone() }.mkdir("ssh");
    roots.write("ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n");
    roots.write("first", "Include second\nPort 7\n");
    roots.write("second", "User nested\n");
    roots.symlink("ssh_config.d/a.conf", "../first");
    let calls = r#"for how in "" --dry-run; do "$0" run $how -- ssh -G it | grep -E '^(user|port) '; done; "$0" shutdown"#;
    let script = format!(
        r#"mount --bind ../ssh /etc/ssh && setpriv --reuid {ORDINARY} --regid {ORDINARY} --clear-groups sh -c "$CALLS" "$0""#
    );
    let mut shell = Tree { owner: None, ..sandbox.tree.clone() }.command("unshare");
    let ran = sandbox.with_execctl(shell.env("CALLS", calls).args(["--mount", "sh", "-c", &script]));
    assert_eq!(ran.ok(), "user nested\nport 7\n".repeat(2), "{}", ran.stderr);
}

#[test]
fn hosts_and_their_keys_come_along_and_an_agents_socket_is_enough() {
    skip_unless!(installed("ssh") && installed("ssh-agent"));
    each_user(|sandbox| {
        let ssh = sandbox.home.mkdir(".ssh");
        // ssh-keygen wants a user with an account.
        let make =
            "ssh-keygen -q -t ed25519 -N '' -C canary -f id_ed25519; echo box $(cat *.pub) > known_hosts";
        Tree { owner: None, ..ssh.clone() }.sh(&format!("{make}; chown --reference . *"));
        ssh.write(
            "config",
            "Host work\n  Include more/*\n  Port 7 # canary\n  IdentityFile canary\n  ProxyCommand canary\n",
        );
        ssh.write(
            "more/a",
            "HostName box\nMatch exec canary\nUser canary\nHost other\nPort 8\nSetEnv A=canary",
        );
        let line = "ssh -G work | grep -E '^(hostname|port) '; ssh-keygen -F box -f ~/.ssh/known_hosts | grep -c ^box
            ssh-add -L | grep -c ^ssh-ed25519; grep -Rs -e canary -e PRIVATE ~; true";
        sandbox.tree.write("line", line);
        let calls = r#"ssh-agent -a "$HOME/agent" sh -c 'ssh-add -q ~/.ssh/id_ed25519
            "$0" --allow-socket "$SSH_AUTH_SOCK" run -- sh line' "$0""#;
        assert_eq!(sandbox.as_owner(calls), "hostname box\nport 7\n1\n1\n");
    });
}
