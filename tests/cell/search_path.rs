//! The owner's tools, as their PATH leads to them, and what they install while a cell runs.

use super::*;

const B: &[&str] = &["--branch", "b"];

/// A program that prints `word`.
fn tool(tree: &Tree, path: &str, word: &str) {
    tree.executable(path, format!("#!/bin/sh\necho {word}\n"));
}

/// Runs a shell line with these directories first on the PATH.
fn with_path(on: &impl Execctl, flags: &[&str], dirs: &[PathBuf], line: &str) -> Ran {
    let path = String::from_iter(dirs.iter().map(|dir| path_str(dir) + ":")) + PATH;
    on.client().env("PATH", path).args(flags).args(["run", "--", "sh", "-c", line]).run()
}

fn notes(sandbox: &Sandbox) -> String {
    sandbox.hello()["notes"].to_string()
}

#[test]
fn programs_run_from_wherever_the_path_leads() {
    crate::backends::each_backend(|on| {
        let (home, outside) = (&on.home, &on.outside);
        tool(home, "bin/plain", "plain");
        tool(home, "src/built/target/release/built", "built");
        home.write("src/built/Cargo.toml", SECRET);
        home.symlink("bin/built", "../src/built/target/release/built");
        tool(home, "dotfiles/scripts/dotted", "dotted");
        home.symlink("scripts", "dotfiles/scripts");

        let reads = |path: &str| format!("#!/bin/sh\ncat \"$(dirname \"$(readlink -f \"$0\")\")/{path}\"\n");
        home.executable("opt/made/bin/made", reads("../share/made/word"));
        home.write("opt/made/share/made/word", "made\n");
        outside.executable("brew/Cellar/brewed/1/bin/brewed", reads("../../../../opt/data/word"));
        outside.write("brew/opt/data/word", "brewed\n");
        outside.symlink("brew/bin/brewed", "../Cellar/brewed/1/bin/brewed");
        outside.executable("envs/e/bin/conda-tool", reads("../lib/word"));
        outside.write_each(&["envs/e/lib/word", "envs/e/conda-meta/history"], "conda\n");

        // As `uv tool install` leaves it: a link to a script, whose interpreter is a link to a Python elsewhere.
        outside.executable("pythons/3/bin/python3", reads("../lib/word"));
        outside.write_each(&["pythons/3/lib/word", "pythons/3/bin/pydoc3"], "python\n");
        home.write("venvs/t/pyvenv.cfg", "");
        home.symlink("venvs/t/bin/python", outside.path("pythons/3/bin/python3"));
        home.executable("venvs/t/bin/scripted", format!("#!{}/venvs/t/bin/python\n", path_str(home)));
        home.symlink(".local/bin/scripted", home.path("venvs/t/bin/scripted"));

        let in_home = ["bin", "scripts", "opt/made/bin", ".local/bin", "missing"].map(|it| home.path(it));
        let dirs = [&in_home[..], &["brew/bin", "envs/e/bin"].map(|it| outside.path(it))].concat();
        let line = format!(
            "plain; built; dotted; made; brewed; conda-tool; scripted; ! cat {}/src/built/Cargo.toml",
            path_str(home)
        );
        let wanted = "plain\nbuilt\ndotted\nmade\nbrewed\nconda\npython\n";
        let ran = with_path(on, &[], &dirs, &line);
        assert_eq!(ran.ok(), wanted, "{}", ran.stderr);
        // Not every backend has branches.
        if on.ctl("branch create b").code == Some(0) {
            assert_eq!(with_path(on, B, &dirs, &line).ok(), wanted);
        }
    });
}

#[test]
fn a_directory_on_the_path_shows_its_programs_and_no_source_or_secret() {
    each_user(|sandbox| {
        let home = &sandbox.home;
        let dirs =
            ["", "tools", ".local/bin", "src/a/bin", "src/b/bin", "src/c/bin", "src/a/node_modules/.bin"];
        for (index, dir) in dirs.iter().enumerate() {
            tool(&home.mkdir(dir), &format!("tool{index}"), "runs");
        }
        let secrets = "notes .ssh/key tools/.env tools/token tools/sub/key .local/bin/.env src/a/.git/config \
            src/a/lib/a.rb src/a/bin/.env src/a/node_modules/it/index.js src/b/.env src/b/lib/b.rb src/c/src/c.c \
            src/c/lib/c.rb";
        // Some filesystems call every file executable.
        secrets.split_whitespace().for_each(|path| home.executable(path, SECRET));
        let dirs = dirs.map(|dir| home.path(dir));
        let line = "for n in 0 1 2 3 4 5 6; do tool$n; done; grep -Rsh canary ~; true";
        assert_eq!(with_path(sandbox, &[], &dirs, line).ok(), "runs\n".repeat(7));

        let holder = sandbox.hold();
        ["later", "tools/later", "src/a/bin/later"].iter().for_each(|path| home.write(path, SECRET));
        assert_eq!(with_path(sandbox, &[], &dirs, line).ok(), "runs\n".repeat(7));
        let project = path_str(home.path("src/a"));
        assert_has(&notes(sandbox), &[&format!("{project}/bin is on"), &format!("`--allow-read {project}`")]);
        finish(holder).ok();
    });
}

#[test]
fn no_link_that_a_command_can_make_is_followed() {
    each_user(|sandbox| {
        let home = &sandbox.home;
        home.executable("private/deploy", format!("#!/bin/sh\n# {SECRET}\n"));
        let plant = "mkdir bin; ln -s ~/private linked; ln -s ~/private/deploy bin/it
            echo \"#!$HOME/private/deploy\" > bin/script; chmod +x bin/script";
        let mut dirs = Vec::new();
        for project in [sandbox.tree.clone(), home.mkdir("src/other"), home.mkdir("go/src/other")] {
            if project.root != sandbox.tree.root {
                project.commit_all();
            }
            sandbox.sh_with(&["-C", &path_str(&project)], plant).ok();
            dirs.extend([project.path("bin"), project.path("linked")]);
        }
        sandbox.restart();
        let line = "cat ~/private/deploy; true";
        assert_eq!(with_path(sandbox, &[], &dirs, line).ok(), "");
        let said = notes(sandbox);
        assert_has(&said, &[&format!("{} leads through a symlink", path_str(&dirs[3]))]);
        assert!(!said.contains("private"), "{said}");
    });
}

#[test]
fn a_program_that_is_not_shown_says_so_and_the_systems_does_not_run_in_its_place() {
    each_user(|sandbox| {
        let other = sandbox.home.mkdir("src/other");
        other.write("package.json", "{}");
        tool(&other, "node_modules/it/cli", "theirs");
        other.symlink("node_modules/.bin/uname", "../it/cli");
        let (dirs, flags) = ([other.path("node_modules/.bin")], ["--allow-read", &path_str(&other)]);
        let ran = with_path(sandbox, &[], &dirs, "uname");
        assert_eq!(ran.code, Some(127));
        assert_has(&ran.stderr, &["not in the cell", &flags.join(" ")]);
        assert_eq!(with_path(sandbox, &flags, &dirs, "uname").ok(), "theirs\n");
    });
}

#[test]
fn a_toolchain_that_the_owner_removes_and_installs_again_is_seen() {
    each_user(|sandbox| {
        let dirs = [sandbox.home.path("sdk/go/bin")];
        sandbox.ctl("branch create b").ok();
        let holders = [sandbox.hold(), sandbox.begin("--branch b run", "echo up; cat")];
        for version in ["1", "2", "3"] {
            let _ = fs::remove_dir_all(sandbox.home.path("sdk/go"));
            sandbox.home.write_each(&["sdk/go/pkg/tool/it", "sdk/go/.env"], "");
            tool(&sandbox.home, "sdk/go/bin/it", version);
            for flags in [&[], B] {
                assert_eq!(
                    with_path(sandbox, flags, &dirs, "it && ! cat ~/sdk/go/.env").ok().trim(),
                    version
                );
            }
        }
        holders.into_iter().for_each(|holder| _ = finish(holder).ok());
    });
}

#[test]
fn an_agents_path_shows_nothing_more() {
    let (host, operator) = Served::ready();
    tool(&host.outside, "private/bin/it", "runs");
    let env = [("PATH".into(), format!("{}/private/bin:{PATH}", path_str(&host.outside)))].into();
    let exec = Exec { caller: Some(Caller { env, ..Caller::default() }), ..sh("it") };
    let agent = host.connect();
    agent.call(Narrow { name: "w".into() }).unwrap();
    assert_eq!(how(&agent.to("w").call(exec.clone()).unwrap()), How::ExitCode(127));
    assert_eq!(how(&operator.call(exec).unwrap()), How::ExitCode(0));
}

#[test]
fn each_terminal_has_its_own_node_of_fnms_in_one_cell() {
    each_user(|sandbox| {
        let version =
            |name: &str| sandbox.home.mkdir(format!(".local/share/fnm/node-versions/{name}/installation"));
        for name in ["v20", "v22"] {
            tool(&version(name), "bin/node", name);
            version(name).write("etc/npmrc", SECRET);
        }
        let shells = [
            sandbox.outside.mkdir("run/fnm_multishells"),
            sandbox.home.mkdir(".local/state/fnm_multishells"),
        ];
        let node = |flags: &[&str], shell: &Tree| {
            with_path(sandbox, flags, &[shell.path("1/bin")], "node; grep -Rsh canary ~/.local/share; true")
                .ok()
        };
        shells[0].symlink("1", version("v20"));
        shells[1].symlink("1", version("v22"));
        assert_eq!(node(&[], &shells[0]), "v20\n");
        sandbox.ctl("branch create b").ok();
        let pid = sandbox.execd_pid();
        for flags in [&[], B] {
            assert_eq!(shells.each_ref().map(|shell| node(flags, shell)), ["v20\n", "v22\n"]);
        }
        // `fnm use`
        for (shell, name) in shells.iter().zip(["v22", "v20"]) {
            fs::remove_file(shell.path("1")).unwrap();
            shell.symlink("1", version(name));
        }
        for flags in [&[], B] {
            assert_eq!(shells.each_ref().map(|shell| node(flags, shell)), ["v22\n", "v20\n"]);
        }
        assert_eq!(sandbox.execd_pid(), pid);
    });
}

#[test]
fn poetry_corepack_playwright_and_gos_moved_cache_are_there() {
    each_user(|sandbox| {
        let needed = ".local/share/pypoetry/venv/lib/it .cache/pypoetry/virtualenvs/it-py3/lib/it \
            .cache/node/corepack/v1/pnpm/9/it .cache/ms-playwright/chromium-1/it modules/example.com/it@v1/it";
        needed.split_whitespace().for_each(|path| sandbox.home.write(path, "needed\n"));
        sandbox.home.write(".config/go/env", format!("GOMODCACHE={}/modules\n", path_str(&sandbox.home)));
        sandbox.home.symlink(".local/state/mise/trusted-configs/other", "/other");
        assert_has(&sandbox.sh("cat ~/.config/mise/conf.d/*").ok(), &[&path_str(&sandbox.tree)]);
        let private = [".cache/ms-playwright/mcp-chrome-profile/Cookies", "modules/cache/vcs/it/config"];
        sandbox.home.write_each(&private, SECRET);
        assert_eq!(
            sandbox.sh(&format!("cd; cat {needed}; grep -Rsh canary .; true")).ok(),
            "needed\n".repeat(5)
        );
    });
}

#[test]
fn what_the_owner_installs_meanwhile_is_seen_by_the_next_command() {
    each_user(|sandbox| {
        let home = &sandbox.home;
        home.write_each(&[".cargo/registry/cache/old", ".pyenv/versions/3/lib/it/old"], "old\n");
        tool(home, "src/built/it", "first");
        home.symlink(".local/bin/built", home.path("src/built/it"));
        let dirs = [".local/bin", "bin", "go/bin"].map(|dir| home.path(dir));
        sandbox.ctl("branch create b").ok();
        let holders = [sandbox.hold(), sandbox.begin("--branch b run", "echo up; cat")];
        let look = "cd; cat .cargo/registry/cache/new .cargo/registry/src/index/it .pyenv/versions/3/lib/it/*
            built; one; two; three; true";
        let seen = || [B, &[], B].map(|flags| with_path(sandbox, flags, &dirs, look).ok());
        // As a build that failed for want of a package leaves it.
        for flags in [B, &[]] {
            sandbox.sh_with(flags, "mkdir -p ~/.cargo/registry/src/index").ok();
        }
        assert_eq!(seen(), ["old\nfirst\n"; 3]);

        home.write_each(&[".cargo/registry/cache/new", ".cargo/registry/src/index/it"], "fetched\n");
        fs::remove_dir_all(home.path(".pyenv/versions/3/lib/it")).unwrap();
        home.write(".pyenv/versions/3/lib/it/new", "new\n");
        assert_eq!(seen(), ["fetched\nfetched\nnew\nfirst\n"; 3]);

        fs::remove_file(home.path("src/built/it")).unwrap();
        for (path, word) in
            [("src/built/it", "second"), (".local/bin/one", "1"), ("bin/two", "2"), ("go/bin/three", "3")]
        {
            tool(home, path, word);
        }
        home.write("go/src/other/.env", SECRET);
        assert_eq!(seen(), ["fetched\nfetched\nnew\nsecond\n1\n2\n3\n"; 3]);

        sandbox.sh_with(B, "touch ~/go/bin/own && ! cat ~/go/src/other/.env").ok();
        sandbox.all_fail(&[], &["cat ~/go/bin/own", "cat ~/go/src/other/.env"]);
        holders.into_iter().for_each(|holder| _ = finish(holder).ok());
        sandbox.restart();
        sandbox.ctl("branch commit b").ok();
        sandbox.sh("cat ~/go/bin/own").ok();
        assert!(!home.has("go/bin/own"));
    });
}
