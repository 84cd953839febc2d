//! Grants beside the rest of what a cell shows: the private home, toolchains and the policy's own paths.

use super::*;

fn grant(sandbox: &Sandbox, id: &str, flag: &str, path: impl AsRef<Path>) {
    sandbox.execctl(&["--id", id, "grant", "request", flag, &path_str(path), "--why", "x", "--detach"]).ok();
    sandbox.execctl(&["grant", "allow", id]).ok();
}

#[test]
fn a_revoke_leaves_the_private_home_whole() {
    each_user(|sandbox| {
        sandbox.home.write("real", "real");
        sandbox.ctl("run --detach -- sleep 600").ok();
        grant(sandbox, "r", "--allow-read", &sandbox.home.root);
        assert_eq!(sandbox.sh("cat ~/real").ok(), "real");
        sandbox.ctl("grant revoke r").ok();
        sandbox.sh("touch ~/mine && ! cat ~/real").ok();
    });
}

#[test]
fn a_revoke_leaves_a_toolchain_in_place() {
    each_user(|sandbox| {
        sandbox.home.write(".cargo/bin/tool", "tool");
        sandbox.home.write(".cargo/credentials.toml", "SECRET");
        sandbox.ctl("run --detach -- sleep 600").ok();
        grant(sandbox, "r", "--allow-write", sandbox.home.path(".cargo"));
        sandbox.sh("touch ~/.cargo/kept").ok();
        sandbox.ctl("grant revoke r").ok();
        grant(sandbox, "home", "--allow-read", &sandbox.home.root);
        let peek = "cat ~/.cargo/bin/tool; ! cat ~/.cargo/credentials.toml && ! ls ~/.local/state/execd";
        assert_eq!(sandbox.sh(peek).ok(), "tool");
        assert!(sandbox.home.has(".cargo/kept"));

        // The same in a policy.
        sandbox.ctl("grant revoke home").ok();
        sandbox.restart();
        let home = path_str(&sandbox.home);
        assert_eq!(sandbox.execctl(&["--allow-read", &home, "run", "--", "sh", "-c", peek]).ok(), "tool");
    });
}

#[test]
fn a_symlink_in_a_granted_directory_does_not_steer_the_policy() {
    each_user(|sandbox| {
        sandbox.outside.mkdir("data/small");
        sandbox.outside.write("private/file", "SECRET");
        grant(sandbox, "r", "--allow-write", "../data");
        let run = |line| sandbox.ctl_sh("--allow-read ../data/small run", line);
        sandbox.sh("rmdir ../data/small && ln -s ../private ../data/small").ok();
        let refused = run("cat ../private/file");
        assert!(refused.stderr.contains("a symlink that commands can change"), "{}", refused.text());
    });
}

#[test]
fn a_symlink_in_a_granted_directory_is_no_toolchain_or_ignore_file() {
    each_user(|sandbox| {
        sandbox.outside.write("private/file", "SECRET");
        let private = path_str(sandbox.outside.path("private"));
        for (id, dir) in [("a", ".local/share"), ("b", ".config/git")] {
            grant(sandbox, id, "--allow-write", sandbox.home.mkdir(dir).root);
        }
        let plant = format!("ln -s {private} ~/.local/share/uv && ln -s {private}/file ~/.config/git/ignore");
        sandbox.sh(&plant).ok();
        sandbox.restart();
        // With the grant gone, whatever this cell has mounted beneath it comes into sight.
        sandbox.ctl("run --detach -- sleep 600").ok();
        sandbox.ctl("grant revoke a").ok();
        let peek = "cat ~/.local/share/uv/file; cat \"$(git config core.excludesFile)\"; true";
        assert_eq!(sandbox.sh(peek).ok(), "");
    });
}
