//! Relative paths count from where the user is.

use super::*;

#[test]
fn file_verbs_take_and_give_paths_from_the_subdirectory() {
    each_user(|sandbox| {
        project(sandbox);
        let (web, tree) = (at(sandbox, "web"), &sandbox.tree);
        web.execctl_with("below too\n", &["write", "src/new"]).ok();
        web.ctl("edit ../top --old above --new below").ok();
        web.ctl("mv page src/page").ok();
        assert_eq!(
            tree.read("web/src/new") + &tree.read("top") + &tree.read("web/src/page"),
            "below too\nbelow\nbelow\n"
        );

        assert_eq!(web.ctl("ls -R").ok(), "src/\nsrc/new\nsrc/page\n");
        assert_eq!(web.ctl("ls -R -g src/n*").ok(), "src/new\n");
        assert_eq!(web.ctl("search -l below ..").ok(), "../top\nsrc/new\nsrc/page\n");
        assert_eq!(web.ctl("stat --json ../top").json()["stat"]["path"], "../top");
        assert_has(&web.ctl("repo status").ok(), &[" M ../top\n", " D page\n", "?? src/new\n"]);
        assert_has(&web.ctl("repo diff page").ok(), &["--- a/web/page\n"]);
        assert_eq!(web.execctl(&["read", tree.path("top").to_str().unwrap()]).ok(), "below\n");
        web.ctl("read ../../home/.gitconfig").refused("outside_workspace");

        web.execctl_with(r#"{"remove": {"path": "src/new"}}"#, &["call"]).ok();
        assert!(!tree.has("web/src/new"));
        for path in ["", ".", "./", ".."] {
            assert_eq!(web.execctl(&["rm", "-r", path]).code.map(|code| code != 0), Some(true), "{path:?}");
        }
        assert!(tree.has("web/src/page"));
    });
}

#[test]
fn a_commit_of_some_paths_counts_them_from_the_subdirectory() {
    each_user(|sandbox| {
        project(sandbox);
        let web = at(sandbox, "web");
        web.ctl_sh("run --defer b", "echo new | tee top ../top").ok();
        web.ctl("branch commit b top").ok();
        assert_eq!(sandbox.tree.read("web/top") + &sandbox.tree.read("top"), "new\nabove\n");
    });
}

#[test]
fn policy_flags_count_from_the_subdirectory_and_a_policy_file_is_protected() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["[id]/keys/a", "[id]/b", "[id]/c", ".env"], SECRET);
        sandbox.tree.write("policy.toml", "hide = ['.env']\n");
        project(sandbox);
        let sub = at(sandbox, "[id]");
        let flags = ["--hide", "keys/a", "--hide", "./b", "--hide", "/c", "--policy", "../policy.toml"];
        sub.all_fail(&flags, &["cat keys/a", "cat b", "cat c", "cat ../.env", "echo >../policy.toml"]);
        sub.all_fail(&["--read-only", "keys", "--read-only", "../top"], &["touch keys/new", "echo >../top"]);
        sub.sh_with(&["--read-only", "keys"], "touch ../other").ok();
        sub.all_fail(&["--read-only", "."], &["touch new", "touch ../new"]);
    });
}

#[test]
fn a_model_is_told_where_it_is_and_works_from_there() {
    each_user(|sandbox| {
        project(sandbox);
        let mut server = at(sandbox, "web").client().arg("mcp").converse();
        let mut answers = BufReader::new(server.stdout.take().unwrap()).lines();
        let mut ask = |method: &str, params: Value| {
            let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
            writeln!(server.stdin.as_mut().unwrap(), "{request}").unwrap();
            answers.next().unwrap().unwrap()
        };
        let client = json!({ "name": "test", "version": "1" });
        let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        assert_has(&ask("initialize", hello), &["relative to its directory web"]);
        let mut tool =
            |name: &str, arguments| ask("tools/call", json!({ "name": name, "arguments": arguments }));
        assert_has(&tool("read", json!({ "path": "page" })), &["below"]);
        assert_has(&tool("read", json!({ "path": sandbox.tree.path("top") })), &["above"]);
        assert_has(&tool("run", json!({ "command": "cat page ../top" })), &["below\\nabove"]);
        assert_has(&tool("git", json!({ "args": ["rev-parse", "--show-prefix"] })), &["web/"]);
        drop(server.stdin.take());
        assert!(server.wait().unwrap().success());
    });
}

#[test]
fn a_patch_counts_from_the_subdirectory_and_a_git_diff_from_where_its_files_are() {
    each_user(|sandbox| {
        let (web, tree) = (at(sandbox, "web"), &sandbox.tree);
        let plain = |name: &str| format!("--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-old\n+new\n");
        let git = |name: &str| format!("diff --git a/{name} b/{name}\n{}", plain(name));
        let envelope =
            |name: &str| format!("*** Begin Patch\n*** Update File: {name}\n-old\n+new\n*** End Patch\n");
        let all = ["top", "both", "web/page", "web/both"];
        tree.write_each(&all, "old\n");
        tree.commit_all();
        for (patch, changed, shown) in [
            (plain("both"), "web/both", "both"),
            (envelope("both"), "web/both", "both"),
            (envelope("../both"), "both", "../both"),
            (envelope(tree.path("both").to_str().unwrap()), "both", "../both"),
            (git("top"), "top", "../top"),
            (git("web/both"), "web/both", "both"),
            (git("page"), "web/page", "page"),
        ] {
            tree.write_each(&all, "old\n");
            let applied = web.execctl_with(&patch, &["patch", "--json"]).json();
            assert_eq!(applied["patch"]["files"][0]["path"], shown, "{patch}{applied}");
            assert_eq!(
                Vec::from_iter(all.into_iter().filter(|it| tree.read(it) != "old\n")),
                [changed],
                "{patch}"
            );
        }
        assert_has(
            web.execctl_with(git("both"), &["patch"]).refused("invalid_request"),
            &["both or web/both"],
        );
        assert_eq!(tree.read("both") + &tree.read("web/both"), "old\nold\n");
    });
}

#[test]
fn an_edit_larger_than_a_frame_counts_from_the_subdirectory_too() {
    let sandbox = Sandbox::new(None);
    let (old, new) = ("o".repeat(100_000), "n".repeat(100_000));
    sandbox.tree.write_each(&["both", "web/both"], &old);
    sandbox.tree.commit_all();
    at(&sandbox, "web").execctl(&["edit", "both", "--old", &old, "--new", &new]).ok();
    assert!(sandbox.tree.read("web/both") == new && sandbox.tree.read("both") == old);
}

#[test]
fn a_path_that_a_list_of_changes_shows_can_be_sent_back() {
    each_user(|sandbox| {
        project(sandbox);
        let web = at(sandbox, "web");
        web.ctl_sh("run --defer b", "echo new | tee page ../top").ok();
        assert_eq!(web.ctl("branch changes b").ok(), "M ../top\nM page\n");
        assert_has(&web.ctl("branch diff b ../top").ok(), &["--- a/top\n"]);
        assert_has(&web.ctl_sh("run --dry-run", "rm page").stderr, &["D page\n"]);

        web.ctl_sh("--history --id step run", "echo secret >key").ok();
        let listed = web.ctl("history --json").json();
        assert_eq!(listed["history"]["steps"][0]["changes"]["entries"][0]["path"], "key");
    });
}

#[test]
fn a_named_workspace_hides_a_path_that_was_typed_in_a_subdirectory() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["keys/a", "keys/b", "web/keys/a", "web/keys/b"], SECRET);
        let web = at(sandbox, "web");
        web.ctl("workspace create api .. --hide keys/a").ok();
        web.all_fail(&[], &["cat keys/a", "cat ../keys/a"]);
        web.ctl("workspace rebuild api --hide keys/b").ok();
        web.all_fail(&[], &["cat keys/b", "cat ../keys/b"]);

        sandbox.as_owner("git init -q; git init -q web");
        assert_has(at(sandbox, "web/keys").ctl("repo status").refused("invalid_request"), &["`execctl git`"]);
    });
}
