//! A granted path in the live cell.

use super::*;

fn hiding_env() -> Policy {
    Policy { hide: vec![".env".into()], ..Policy::default() }
}

fn tree_in(dir: &tempfile::TempDir, host: &Served) -> Tree {
    let tree = Tree { root: dir.path().canonicalize().unwrap(), owner: host.tree.owner };
    tree.chmod("", 0o755);
    tree
}

#[test]
fn a_grant_reaches_running_and_later_commands_and_restarts_nothing() {
    each_host(|host| {
        let (wire, data, out) = (host.with_workspace(), beside(host, "data"), beside(host, "out"));
        let before = wire.describe();
        wire.start_held("true", "cat ../data/file");
        wire.ask("r", Policy { allow_write: vec![path_str(&out)], ..reading(&data) });
        assert!(!wire.succeeds("cat ../data/file"));

        let allowed = wire.call(allow("r")).unwrap();
        assert_eq!(wire.sh("cat ../data/file; echo new > ../out/new"), "data");
        assert!(!wire.succeeds("touch ../data/new") && !wire.succeeds("touch ../new"));
        assert_eq!((wire.finish_held(), out.read("new")), ("data".into(), "new\n".into()));
        let after = wire.describe();
        assert_eq!((after.pid, after.policy_revision), (before.pid, before.policy_revision + 1));
        assert_eq!((after.policy, after.policy_revision), (allowed.granted, allowed.policy_revision));
    });
}

#[test]
fn a_path_is_granted_and_revoked_wherever_it_lies() {
    each_host(|host| {
        // Beneath the cell's root, in its /tmp and in its private home.
        let far = tempfile::tempdir_in("/run").or_else(|_| tempfile::tempdir_in("/var/tmp")).unwrap();
        let wire = host.workspace(Create { caller: at_home(&host.home), ..create("w", &host.tree) });
        for top in [&tree_in(&far, host), &host.outside, &host.home] {
            top.write("a/b/file", "text");
            for path in [top.path("a/b"), top.path("a/b/file")] {
                let id = fresh_id();
                wire.grant(&id, reading(&path));
                assert_eq!(wire.sh(&format!("cat {}", path_str(top.path("a/b/file")))), "text");
                assert_eq!(wire.call(revoke(&id)).unwrap().still_held, [""; 0]);
                assert!(!wire.succeeds(&format!("test -e {}", path_str(&path))), "{path:?}");
            }
        }
        assert!(wire.succeeds("test -d /.execd/attic"));
        assert!(!wire.succeeds("touch /new || ls /.execd/attic || chmod 777 /.execd/attic"));
    });
}

#[test]
fn revoking_says_what_running_commands_still_hold() {
    each_host(|host| {
        let (wire, data) = (host.with_workspace(), beside(host, "data"));
        wire.grant("r", reading(&data));
        wire.start_held("exec 5< ../data/file", "cat <&5; cat ../data/file || echo ' and no more'");
        let (before, revoked) = (wire.describe(), wire.call(revoke("r")).unwrap());
        let says = |it: &String| it.contains("(bash)") && it.contains(&path_str(data.path("file")));
        assert!(revoked.still_held.iter().any(says), "{revoked:?}");
        assert!(!wire.succeeds("cat ../data/file"));
        assert_eq!(wire.finish_held(), "data and no more\n");
        let after = wire.describe();
        assert_eq!((after.pid, after.policy_revision), (before.pid, before.policy_revision + 1));
        assert_eq!(after.policy, Some(Policy::default()));
        assert_eq!(wire.call(revoke("r")).unwrap().grant, revoked.grant);
        assert_eq!(wire.describe().policy_revision, after.policy_revision);
    });
}

#[test]
fn a_grant_is_revoked_wherever_a_command_has_moved_it() {
    each_host(|host| {
        let (wire, dir) = (host.with_workspace(), tempfile::tempdir_in("/tmp").unwrap());
        let top = tree_in(&dir, host);
        top.write("data/file", "moved");
        // The cell's user owns what it makes in its /tmp before the grant does.
        wire.sh(&format!("mkdir {}", path_str(&top)));
        wire.grant("r", reading(top.path("data")));
        assert_eq!(wire.sh(&format!("mv {} /tmp/kept; cat /tmp/kept/data/file", path_str(&top))), "moved");
        wire.call(revoke("r")).unwrap();
        assert!(!wire.succeeds("cat /tmp/kept/data/file"));
    });
}

#[test]
fn nested_grants_come_and_go_in_any_order() {
    each_host(|host| {
        let (wire, outer, inner) =
            (host.with_workspace(), beside(host, "outer"), beside(host, "outer/inner"));
        let wanted = [reading(&outer), writing(&inner), writing(&outer)];
        let lines = ["cat ../outer/file", "touch ../outer/inner/file", "touch ../outer/file"];
        for (allowing, revoking) in
            [([0, 1, 2], [0, 1, 2]), ([1, 0, 2], [2, 1, 0]), ([1, 0, 2], [1, 2, 0]), ([2, 1, 0], [2, 0, 1])]
        {
            let (ids, mut given) = ([fresh_id(), fresh_id(), fresh_id()], [false; 3]);
            (0..3).for_each(|n| drop(wire.ask(&ids[n], wanted[n].clone())));
            for n in allowing.into_iter().chain(revoking) {
                given[n] = !given[n];
                match given[n] {
                    true => drop(wire.call(allow(&ids[n])).unwrap()),
                    false => drop(wire.call(revoke(&ids[n])).unwrap()),
                }
                assert_eq!(
                    lines.map(|line| wire.succeeds(line)),
                    given.map(|it| it || given[2]),
                    "{given:?}"
                );
            }
        }
        assert_eq!(wire.describe().restarts, 0);
    });
}

#[test]
fn a_grant_of_the_workspaces_parent_keeps_the_workspace_and_hides_the_hosts_files() {
    each_host(|host| {
        host.tree.commit_all();
        host.tree.write(".env", "SECRET");
        beside(host, "data");
        let wire = host.workspace(Create { policy: Some(hiding_env()), ..create("w", &host.tree) });
        wire.grant("r", reading(&host.outside));

        let (work, store) = (path_str(&host.tree), path_str(host.store()));
        assert_eq!(wire.sh("cat ../data/file; ls ../home/.local/state"), "dataexecd\n");
        // `ln` fails between two mounts of one directory.
        let as_before =
            format!("touch a; ln a {work}/b && rm b && ! cat {work}/.env && ! touch {work}/.git/hooks/x");
        assert!(wire.succeeds(&as_before));
        assert!(!wire.succeeds(&format!("cat {store}")) && !wire.succeeds("test -S ../socket"));
        host.tree.write("new", "SECRET");
        fs::rename(host.tree.path("new"), host.tree.path(".env")).unwrap();
        assert!(wire.succeeds(&as_before));

        // Whoever has the parent open finds no more in it after the revoke than before.
        let peek = "d=/proc/self/fd/5; cat $d/data/file $d/work/.env $d/home/.local/state/execd/store.db";
        wire.start_held("exec 5< ..", peek);
        wire.call(revoke("r")).unwrap();
        assert!(wire.succeeds(&as_before) && !wire.succeeds("cat ../data/file"));
        assert_eq!((wire.finish_held(), wire.describe().restarts), ("data".into(), 0));
    });
}

#[test]
fn a_writable_grant_above_the_workspace_cannot_move_it() {
    each_host(|host| {
        let top = beside(host, "top");
        let work = top.mkdir("between/work");
        work.write(".env", "SECRET");
        let wire = host.workspace(Create {
            policy: Some(Policy { allow_read: vec![path_str(&top)], ..hiding_env() }),
            ..create("w", &work)
        });
        // This command has the policy's read-only mount open, which the workspace is about to leave.
        wire.start_held("exec 5< ../..", "cat /proc/self/fd/5/file /proc/self/fd/5/between/work/.env");
        wire.grant("r", writing(&top));
        assert!(wire.succeeds("touch ../../new ../new") && top.has("between/new"));
        assert!(!wire.succeeds("mv ../../between ../../moved") && !wire.succeeds("mv ../work ../moved"));
        assert_eq!(wire.finish_held(), "top");
        wire.call(revoke("r")).unwrap();
        assert!(wire.succeeds("cat ../../file && touch mine && ! touch ../../file && ! cat .env"));
    });
}

#[test]
fn what_is_granted_is_what_was_shown() {
    each_host(|host| {
        let (wire, data, private) = (host.with_workspace(), beside(host, "data"), beside(host, "private"));
        let link = host.outside.path("link");
        host.outside.symlink("link", "data");
        assert_eq!(wire.ask("link", reading(&link)).resolved, Some(reading(&data)));
        fs::remove_file(&link).unwrap();
        host.outside.symlink("link", "private");
        wire.call(allow("link")).unwrap();
        assert_eq!(wire.sh("cat ../link/file ../data/file; ! cat ../private/file"), "datadata");

        let swapped = beside(host, "swapped");
        wire.ask("swap", reading(&swapped));
        fs::rename(&swapped.root, host.outside.path("was")).unwrap();
        host.outside.symlink("swapped", "private");
        refused(wire.call(allow("swap")), Code::Conflict);
        fs::remove_file(&swapped.root).unwrap();
        fs::rename(&private.root, &swapped.root).unwrap();
        refused(wire.call(allow("swap")), Code::Conflict);
        refused(wire.call(allow_part("swap", reading(swapped.path("file")))), Code::Conflict);
        wire.call(deny("swap")).unwrap();

        // Nor does a later cell show what has taken a granted directory's place, until that is granted too.
        fs::rename(&data.root, host.outside.path("old")).unwrap();
        fs::rename(&swapped.root, &data.root).unwrap();
        wire.call(rebuild("w")).unwrap();
        assert!(!wire.succeeds("cat ../data/file"));
        assert!(wire.call(Hello {}).unwrap().notes.iter().any(|note| note.contains(&path_str(&data))));
        wire.grant("again", reading(&data));
        assert_eq!(wire.sh("cat ../data/file"), "private");
    });
}

#[test]
fn a_grant_reaches_branches_and_their_reviewer_hears_of_it() {
    each_host(|host| {
        let (wire, out) = (host.with_workspace(), beside(host, "out"));
        let run =
            |branch, line| host.execctl(&["-w", "w", "--branch", branch, "run", "--", "sh", "-c", line]).code;
        let create =
            |name: &str| wire.call(CreateBranch { name: name.into(), ..CreateBranch::default() }).unwrap();
        let show = |name: &str| wire.call(ShowBranch { name: name.into() }).unwrap();
        create("live");
        host.ctl("-w w --branch live run --detach -- sleep 600").ok();
        let pid = show("live").pid;
        wire.grant("r", writing(&out));
        create("later");
        for branch in ["live", "later"] {
            assert_eq!(show(branch).not_held, [path_str(&out)]);
            assert_eq!(run(branch, "touch ../out/file"), Some(0));
        }
        wire.call(revoke("r")).unwrap();
        assert_eq!([run("live", "cat ../out/file"), run("later", "cat ../out/file")], [Some(1); 2]);
        assert_eq!(show("live").pid, pid);
    });
}

#[test]
fn a_branch_holds_its_changes_under_a_writable_grant_of_its_parent() {
    each_host(|host| {
        let top = beside(host, "top");
        let (work, run) = (top.mkdir("work"), ["-w", "w", "--branch", "b", "run", "--", "sh", "-c"]);
        let wire = host.workspace(Create { policy: Some(Policy::default()), ..create("w", &work) });
        wire.grant("r", writing(&top));
        wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
        host.execctl(&[&run[..], &["touch ../beside ../work/held"]].concat()).ok();
        assert!(top.has("beside") && !work.has("held"));
        host.ctl("-w w branch commit b").ok();
        assert!(work.has("held"));
    });
}
