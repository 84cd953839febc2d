//! What every backend does alike, and what one lacks it refuses.

use super::*;

#[test]
fn actions_and_commands_see_the_same_files() {
    each_backend(|on| {
        on.execctl_with("red\n", &["write", "a.txt"]).ok();
        on.ctl("edit a.txt --old red --new green").ok();
        on.execctl_with("--- a/a.txt\n+++ b/a.txt\n@@ -1 +1,2 @@\n green\n+blue\n", &["patch"]).ok();
        on.sh("mkdir dir && cp a.txt dir/b.txt").ok();
        on.ctl("mv dir/b.txt c.txt").ok();
        on.ctl("rm a.txt").ok();
        assert_eq!(on.ctl("read c.txt").ok(), "green\nblue\n");
        assert!(on.ctl("search blue").ok().contains("c.txt"));
        on.ctl("read ../home/.gitconfig").refused("outside_workspace");
        let owner = |path| on.tree.path(path).metadata().unwrap().uid();
        assert_eq!([owner("c.txt"), owner("dir")], [owner(""); 2]);
    });
}

#[test]
fn a_command_has_its_streams_its_status_and_its_time_limit() {
    each_backend(|on| {
        let ran = on.execctl_with("in", &["run", "--", "sh", "-c", "cat; echo err >&2; exit 7"]);
        assert_eq!((ran.code, &*ran.text(), &*ran.stderr), (Some(7), "in", "err\n"));
        assert_eq!(on.sh("kill -9 $$").code, Some(137));
        assert_eq!(on.sh("sleep 300 & kill $!; wait $!").code, Some(143));
        assert_eq!(on.ctl("run -- no-such-tool").code, Some(127));
        assert_eq!(on.ctl("run --timeout 0.2 -- sleep 300").code, Some(124));
    });
}

#[test]
fn a_command_can_have_a_terminal_and_open_it_by_name() {
    each_backend(|on| {
        let name = if on.is_gvisor() { "$(tty)" } else { "/dev/tty" };
        let line = &format!("test -t 0 && echo one > {name} && echo two > /dev/stderr");
        assert_eq!(on.ctl_sh("run --tty", line).ok().replace('\r', ""), "one\ntwo\n");
    });
}

#[test]
fn an_id_runs_once_also_across_a_restart() {
    each_backend(|on| {
        for _ in 0..2 {
            on.ctl_sh("--id once run", "echo x >> count").ok();
            on.restart();
        }
        assert_eq!(on.tree.read("count"), "x\n");
    });
}

#[test]
fn modes_and_times_can_be_set_in_the_workspace() {
    each_backend(|on| {
        on.sh("mkdir d && cd d && echo > a && chmod 751 a && touch -d @1000 a && ln -s a link && touch -hd @2000 link
               cp -p a copy && tar cf t.tar a && mkdir out && tar xf t.tar -C out && ! chmod u+s a").ok();
        for path in ["d/a", "d/copy", "d/out/a"] {
            assert_eq!((on.tree.mode(path), on.tree.path(path).metadata().unwrap().mtime()), (0o751, 1000));
        }
        assert_eq!(on.tree.path("d/link").symlink_metadata().unwrap().mtime(), 2000);
    });
}

#[test]
fn git_commits_as_the_owner() {
    each_backend(|on| {
        on.tree.commit_all();
        on.home.write(".config/git/ignore", "ignored\n");
        on.sh("echo > new && echo > ignored").ok();
        let status = on.ctl("repo status").ok();
        assert!(status.contains("new") && !status.contains("ignored"), "{status}");
        on.sh("git add -A && git commit -qm new").ok();
        assert_eq!(on.tree.git(&["show", "--format=%an", "--name-only"]), b"Owner\n\nnew\n");
    });
}

#[test]
fn the_home_is_private_and_lasts_and_temporary_files_do_not() {
    each_backend(|on| {
        let file = on.sh("echo kept > ~/mine && mktemp").ok();
        on.sh(&format!("test -f {file}")).ok();
        on.restart();
        assert_eq!(on.sh(&format!("cat ~/mine && test ! -e {file}")).ok(), "kept\n");
        assert!(!on.home.has("mine") && !Path::new(file.trim()).exists());
    });
}

#[test]
fn a_directory_moves_from_one_backend_to_another() {
    each_backend(|on| {
        on.sandbox.execctl_with("one", &["write", "file"]).ok();
        on.restart();
        on.ctl("edit file --old one --new two").ok();
        on.restart();
        on.sandbox.ctl("edit file --old two --new three").ok();
        assert_eq!(on.tree.read("file"), "three");
    });
}

#[test]
fn the_callers_path_does_not_override_the_policys() {
    each_backend(|on| {
        let mut run = on.client();
        run.words("--set-env PATH=/bin:/policy run -- printenv PATH");
        assert_eq!(run.env("PATH", "/usr/bin:/caller").run().ok(), "/bin:/policy\n");
    });
}

#[test]
fn hello_names_what_a_backend_lacks() {
    each_backend(|on| {
        let notes = on.hello()["notes"].to_string();
        for what in ["branches", "network rules", "limits on memory", "grants", "forwarded ports"] {
            assert_eq!(notes.contains(what), on.backend.name != NAMESPACES.name, "{notes}");
        }
    });
}

#[test]
fn a_backend_without_grants_takes_none_and_inherits_none() {
    each_of(&[LANDLOCK, RUNSC], |on| {
        on.outside.write("data/file", "data");
        let ask = ["grant", "request", "--allow-read", "../data", "--why", "it is needed", "--detach"];
        on.execctl(&ask).refused("unsupported");
        on.ctl("forward 3000:0").refused("unsupported");
        on.restart();

        let usual = |args: &[&str]| on.sandbox.execctl(&[on.backend.flags, args].concat()).ok();
        let id = usual(&ask);
        usual(&["grant", "allow", id.trim()]);
        let refused = |args: &[&str]| assert!(on.execctl(args).refused("unsupported").contains("revoke"));
        refused(&["run", "touch", "ran"]);
        refused(&["workspace", "create", "w", "."]);
        on.restart();
        usual(&["workspace", "create", "w", "."]);
        refused(&["workspace", "rebuild", "w"]);
        assert_eq!(usual(&["run", "cat", "../data/file"]), "data");
        assert!(!on.tree.has("ran"));
        usual(&["grant", "revoke", id.trim()]);
        on.ctl("workspace rebuild w").ok();
    });
}

/// Holds the docs to the truth: each row of their table that starts with a flag is tried.
#[test]
fn what_a_backend_lacks_is_refused_before_any_work_as_the_docs_say() {
    let cells = |row: &'static str| row.split('|').skip(1).map(str::trim).collect::<Vec<_>>();
    let rows = || include_str!("../../docs/backends.md").lines().map(cells).filter(|row| row.len() > 2);
    let names = rows().next().unwrap();
    each_backend(|on| {
        let column = names.iter().position(|name| name.trim_matches('`') == on.backend.name).unwrap();
        let tried: Vec<_> = rows().filter(|row| row[0].starts_with("`--")).collect();
        assert!(tried.len() > 5);
        for row in tried.iter().filter(|row| row[column] == "no") {
            let flags: Vec<_> = row[0].split('`').nth(1).unwrap().split(' ').collect();
            let ran = on.execctl(&[&["run"], &flags[..], &["--", "touch", "ran"]].concat());
            assert!(ran.refused("unsupported").contains("--backend namespaces"), "{ran:?}");
            assert!(!on.tree.has("ran"));
        }
    });
}
