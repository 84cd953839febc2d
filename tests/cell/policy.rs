//! `--allow-read` and `--allow-write`.

use super::*;

#[test]
fn a_grant_shows_what_it_names_in_the_way_it_says_for_that_call_only() {
    each_user(|sandbox| {
        sandbox.outside.write_each(&["read/file", "write/file", "lone/file", "lone/other"], "x");
        let flags = ["--allow-read", "../read", "--allow-write", "../write", "--allow-read", "../lone/file"];
        let line = "cat ../read/file ../write/file ../lone/file && echo y > ../write/new";
        assert_eq!(sandbox.sh_with(&flags, line).ok(), "xxx");
        assert_eq!(sandbox.outside.read("write/new"), "y\n");
        let lines = [
            "echo y > ../read/file",
            "touch ../read/new",
            "chmod 777 ../read/file",
            "ln ../read/file ../write/link",
            "echo y > ../lone/file",
            "cat ../lone/other",
        ];
        sandbox.all_fail(&flags, &lines);
        sandbox.ctl("--allow-read ../read read ../read/file").refused("outside_workspace");
        sandbox.all_fail(&[], &["cat ../read/file", "cat ../write/file"]);
    });
}

#[test]
fn grants_before_and_after_the_verb_add_up() {
    each_user(|sandbox| {
        ["a", "b", "c", "d"].iter().for_each(|name| sandbox.outside.write(name, name));
        let args = "--allow-read ../a --allow-write ../b run --allow-read ../c --allow-write ../d -- sh -c";
        let line = "cd ..; cat a b c d && echo x | tee b d";
        let args: Vec<_> = args.split(' ').chain([line]).collect();
        assert_eq!(sandbox.execctl(&args).ok(), "abcdx\n");
        // After the command's name they are the command's own.
        let line = ["run", "--", "sh", "-c", "cat ../a; echo $0", "--allow-read", "../a"];
        assert_eq!(sandbox.execctl(&line).ok(), "--allow-read\n");
    });
}

#[test]
fn a_readable_parent_leaves_the_workspace_writable() {
    each_user(|sandbox| {
        sandbox.outside.write("top/file", "x");
        sandbox.outside.write("top/project/sub/file", "");
        let flags = ["-C", "../top/project", "--allow-read", "../top", "--allow-read", "../top/project/sub"];
        assert_eq!(sandbox.sh_with(&flags, "cp ../file sub/file && cat sub/file").ok(), "x");
        sandbox.all_fail(&flags, &["touch ../new"]);
    });
}

#[test]
fn a_path_is_shown_under_the_name_that_was_given_for_it() {
    each_user(|sandbox| {
        sandbox.outside.write("real, odd: name/file", "x");
        sandbox.outside.symlink("link", "real, odd: name");
        let link = path_str(sandbox.outside.path("link"));
        assert_eq!(sandbox.sh_with(&["--allow-read", &link], &format!("cat {link}/file")).ok(), "x");
    });
}

#[test]
fn a_command_cannot_point_a_grant_at_a_secret() {
    each_user(|sandbox| {
        sandbox.home.write(".ssh/key", SECRET);
        sandbox.tree.mkdir("data");
        sandbox.outside.mkdir("cache/data");
        for path in ["data", "../cache/data"] {
            let flags = ["--allow-write", "../cache", "--allow-read", path];
            sandbox.sh_with(&flags, &format!("rmdir {path} && ln -s ~/.ssh {path}")).ok();
            sandbox.sh_with(&flags, "cat ~/.ssh/key").refused("denied");
        }
    });
}

#[test]
fn a_policy_that_cannot_be_kept_is_refused_and_nothing_runs() {
    each_user(|sandbox| {
        sandbox.outside.write("file", "");
        for (flags, code) in [
            (["--allow-read", "../missing"], "not_found"),
            (["--allow-read", "/"], "denied"),
            (["--allow-read", "/proc"], "denied"),
            (["--allow-read", "/dev/null"], "denied"),
            (["--backend", "none"], "unsupported"),
            (["-C", "../missing"], "not_found"),
            (["-C", "../file"], "wrong_type"),
        ] {
            sandbox.sh_with(&flags, "touch ran").refused(code);
        }
        let limit = sandbox.limit("policy_paths");
        let flags: Vec<_> = (0..=limit)
            .map(|n| format!("--allow-read={}", path_str(sandbox.outside.mkdir(n.to_string()).root)))
            .collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        sandbox.sh_with(&flags, "touch ran").refused("too_large");
        assert!(!sandbox.tree.has("ran"));
        sandbox.sh_with(&flags[1..], &format!("ls ../1 ../{limit}")).ok();
    });
}
