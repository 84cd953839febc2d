//! The private home, the owner's toolchains in it, and the environment.

use super::*;

#[test]
fn the_home_is_private_to_its_workspace_and_lasts() {
    each_user(|sandbox| {
        let home = sandbox.sh("mkdir ~/.cache && echo kept > ~/.cache/file && echo $HOME").ok();
        assert_eq!(home.trim_end(), path_str(&sandbox.home));
        assert!(!sandbox.home.has(".cache"));
        sandbox.restart();
        assert_eq!(sandbox.sh("cat ~/.cache/file").ok(), "kept\n");
        sandbox.all_fail(&["-C", &path_str(sandbox.outside.mkdir("other").root)], &["cat ~/.cache/file"]);
    });
}

#[test]
fn a_workspace_in_the_home_is_the_real_one() {
    each_user(|sandbox| {
        sandbox.home.write("src/other/file", SECRET);
        let project = sandbox.home.mkdir("src/project");
        let flags = ["-C", &path_str(&project)];
        sandbox.sh_with(&flags, "echo x > ~/src/project/file").ok();
        assert_eq!(project.read("file"), "x\n");
        sandbox.all_fail(&flags, &["cat ../other/file"]);
    });
}

#[test]
fn toolchains_can_be_used_and_changed_while_the_real_ones_stay_as_they_are() {
    each_user(|sandbox| {
        let (usual, moved) = (sandbox.home.mkdir(".local/bin"), sandbox.outside.mkdir("moved-cargo/bin"));
        for tools in [&usual, &moved] {
            tools.write("tool", "#!/bin/sh\necho works\n");
            tools.chmod("tool", 0o700);
            tools.write("old", "");
        }
        let before = (usual.snapshot(), moved.snapshot());
        let env = [("CARGO_HOME", &*path_str(sandbox.outside.path("moved-cargo")))];
        let in_each = |line| {
            let line = format!("set -e; for dir in ~/.local/bin $CARGO_HOME/bin; do cd $dir; {line}; done");
            sh_in(sandbox, &env, &line).ok()
        };
        assert_eq!(in_each("sh tool; echo 'echo more' >> tool; rm old; touch new"), "works\nworks\n");
        sandbox.restart();
        assert_eq!(in_each("./tool; ls"), "works\nmore\nnew\ntool\n".repeat(2));
        assert_eq!((usual.snapshot(), moved.snapshot()), before);
    });
}

#[test]
fn a_toolchains_credentials_are_hidden_also_when_they_come_later() {
    each_user(|sandbox| {
        let files =
            [".cargo/credentials.toml", ".m2/settings.xml", ".gradle/gradle.properties", ".gem/credentials"];
        sandbox.home.write_each(&files, SECRET);
        sandbox.home.write(".cargo/config.toml", "shown");
        let holder = sandbox.hold();
        sandbox.home.write(".cargo/credentials", SECRET);
        sandbox.home.write(".cargo/new", SECRET);
        fs::rename(sandbox.home.path(".cargo/new"), sandbox.home.path(files[0])).unwrap();
        let search = "cat ~/.cargo/config.toml ~/.cargo/credentials*; grep -rh canary ~; true";
        assert_eq!(sandbox.sh(search).ok(), "shown");
        // Removing a file of one's own does not uncover the owner's.
        sandbox.sh("cd ~/.cargo; echo own > credentials.toml && rm credentials.toml").ok();
        finish(holder).ok();
        sandbox.restart();
        assert_eq!(sandbox.sh(search).ok(), "shown");
    });
}

#[test]
fn a_toolchain_variable_cannot_bring_in_the_whole_home() {
    each_user(|sandbox| {
        sandbox.home.write(".ssh/key", SECRET);
        sandbox.outside.symlink("link", "home");
        // With the state in it, the home would be refused for that alone.
        sandbox.home.symlink(".local/state", sandbox.outside.mkdir("state").root);
        for path in ["home", "", "link", "home/.ssh/..", "state"] {
            let env = [("GOPATH", &*path_str(sandbox.outside.path(path)))];
            let line = "cat ~/.ssh/key $GOPATH/.ssh/key; ls $GOPATH/execd; true";
            assert_eq!(sh_in(sandbox, &env, line).ok(), "", "{path}");
        }
    });
}

#[test]
fn a_command_cannot_point_a_toolchain_at_a_secret() {
    each_user(|sandbox| {
        sandbox.home.write(".ssh/key", SECRET);
        sandbox.outside.symlink("link", "work");
        sandbox.sh("ln -s ~/.ssh .venv").ok();
        sandbox.outside.symlink("other/.venv", sandbox.home.path(".ssh"));
        for path in ["work/.venv", "link/.venv", "other/.venv"] {
            let env = [("VIRTUAL_ENV", &*path_str(sandbox.outside.path(path)))];
            assert_eq!(sh_in(sandbox, &env, "cat $VIRTUAL_ENV/key ~/.ssh/key; true").ok(), "", "{path}");
        }
    });
}

#[test]
fn a_symlink_planted_in_the_private_home_leads_the_next_cell_nowhere() {
    each_user(|sandbox| {
        let target = sandbox.outside.mkdir("target");
        target.write("file", SECRET);
        let before = target.snapshot();
        sandbox
            .sh(&format!("for name in .cargo .local data; do ln -s {} ~/$name; done", path_str(&target)))
            .ok();
        sandbox.restart();
        sandbox.home.write_each(&[".cargo/env", ".local/bin/file", "data/sub/file"], "real\n");
        let flags = ["--allow-read", &path_str(sandbox.home.path("data/sub"))];
        let seen = sandbox.sh_with(&flags, "cd; cat .cargo/env .local/bin/file data/sub/file").ok();
        assert_eq!(seen, "real\n".repeat(3));
        sandbox.all_fail(&flags, &["cat ../target/file"]);
        assert_eq!(target.snapshot(), before);
    });
}

#[test]
fn the_environment_is_declared_and_comes_from_each_call() {
    each_user(|sandbox| {
        let first = [("API_TOKEN", SECRET), ("SSH_AUTH_SOCK", SECRET), ("TERM", "first"), ("LC_TIME", "C")];
        let seen = sh_in(sandbox, &first, "env").ok();
        assert!(
            !seen.contains(SECRET) && seen.contains("TERM=first\n") && seen.contains("LC_TIME=C\n"),
            "{seen}"
        );
        let second = [("PATH", "/second:/usr/bin:/bin"), ("RUSTUP_TOOLCHAIN", "nightly")];
        let seen = sh_in(sandbox, &second, "echo $PATH $RUSTUP_TOOLCHAIN $LC_TIME").ok();
        assert_eq!(seen, "/second:/usr/bin:/bin nightly\n");
        assert_eq!(sandbox.sh(r#"echo $RUSTUP_TOOLCHAIN; test "$USER" = "$(id -un)""#).ok(), "\n");
    });
}

#[test]
fn a_command_cannot_lock_later_cells_out_of_the_private_home() {
    each_user(|sandbox| {
        let flags = ["-C", &path_str(sandbox.home.mkdir("src/project").root)];
        sandbox.sh_with(&flags, "chmod 0 ~/src ~").ok();
        sandbox.restart();
        sandbox.sh_with(&flags, "true").ok();
    });
}

#[test]
fn git_settings_that_commands_can_write_bring_in_no_file_of_the_owners() {
    each_user(|sandbox| {
        sandbox.outside.write("private", SECRET);
        let plant =
            format!("git config -f dotfile core.excludesFile {}", path_str(sandbox.outside.path("private")));
        sandbox.sh(&format!("{plant} && git config -f dotfile user.name Dotted")).ok();
        let dotfile = sandbox.tree.path("dotfile");
        let peek = || {
            sandbox.restart();
            sandbox.sh("git config user.name; cat \"$(git config core.excludesFile)\"; true").ok()
        };
        sandbox.home.write("ignored", "*.log\n");
        sandbox.home.write(
            "more",
            format!("[core]\nexcludesFile = ~/ignored\n[include]\npath = {}\n", path_str(&dotfile)),
        );
        sandbox.home.write(".gitconfig", "[include]\npath = more\n");
        assert_eq!(peek(), "Dotted\n*.log\n");

        fs::remove_file(sandbox.home.path(".gitconfig")).unwrap();
        sandbox.home.symlink(".gitconfig", dotfile);
        assert_eq!(peek(), "Dotted\n");
    });
}
