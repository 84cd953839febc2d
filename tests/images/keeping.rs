//! What commands change in an image's root: it lasts, and belongs to history, branches and forks.

use super::rig::Layer;
use super::system::*;
use crate::harness::*;

/// Changes a file, and adds, removes, replaces and moves some.
const CHANGE: &str = "set -e; echo new >> /etc/motd; chmod 600 /etc/group; mkdir -p /usr/lib/pkg; echo lib > /usr/lib/pkg/f
    rm -r /opt/tree; mkdir /opt/tree; echo n > /opt/tree/n; mv /opt/other /opt/moved; ln -sfn opt /link; echo t > /tmp/t
    echo edited >> main.txt";
/// All that it changes.
const STATE: &str =
    "{ find /opt /usr/lib /link /etc/motd /etc/group /tmp/t main.txt -exec stat -c '%N %a' {} +
    find /opt /usr/lib /etc/motd main.txt -type f -exec grep '' {} +; } 2>/dev/null | sort";

fn state(place: &impl Execctl) -> String {
    place.sh(STATE).ok()
}

#[test]
fn changes_last_with_their_workspace_and_reach_no_other_and_not_the_image() {
    each_checkout(|image| {
        let (sandbox, [one, two]) =
            (image.sandbox, ["-w one", "-w two"].map(|it| With::new(image.sandbox, it)));
        image.ctl("workspace create one").ok();
        let pulled = state(&one);
        one.sh(CHANGE).ok();
        let changed = state(&one);
        assert_has(&changed, &["/etc/motd:new", "/opt/moved/c", "main.txt:edited", "/tmp/t"]);
        sandbox.restart();
        image.ctl("workspace create two").ok();
        sandbox.ctl("workspace rebuild one --set-env A=b").ok();
        assert_eq!((state(&one), state(&two)), (changed, pulled.clone()));

        // Only the root starts afresh.
        sandbox.ctl("workspace rebuild one --fresh-home").ok();
        assert_eq!(state(&one).replace("main.txt:edited\n", ""), pulled);
        let own = sandbox.state().join("directories");
        image.ctl("workspace create dry --dry-run").ok();
        image.and("--read-only nosuch").ctl("workspace create failed").refused("not_found");
        sandbox.ctl("workspace destroy one").ok();
        assert_eq!(own.read_dir().unwrap().count(), 1);
        sandbox.home.mkdir(own.join("0000000000000001/tree"));
        assert_has(&sandbox.ctl("gc").ok(), &["a workspace that was never made"]);
        assert_eq!((own.read_dir().unwrap().count(), state(&two)), (1, pulled));
    });
}

#[test]
fn a_checkout_has_a_root_for_each_image_and_a_named_one_keeps_its_image_through_a_pull() {
    each_checkout(|first| {
        let sandbox = first.sandbox;
        let newer = system().unwrap().with(Layer::new().file("etc/motd", "newer\n"), super::rig::gzip);
        let second = With::new(sandbox, "--image").and(&newer.layout(&sandbox.outside, "newer"));
        first.sh("echo mine >> /etc/motd").ok();
        assert_eq!(second.sh("cat /etc/motd").ok(), "newer\n");
        assert_eq!(first.sh("cat /etc/motd").ok(), "hello\nmine\n");

        first.ctl("workspace create named .").ok();
        sandbox.execctl(&["image", "pull", &newer.layout(&sandbox.outside, "image")]).ok();
        sandbox.ctl("workspace rebuild named").ok();
        assert_eq!(sandbox.sh("cat /etc/motd").ok(), "hello\nmine\n");
        first.ctl("workspace rebuild named").ok();
        assert_eq!(sandbox.sh("cat /etc/motd").ok(), "newer\n");
    });
}

#[test]
fn a_rewind_takes_the_root_back_in_place_and_on_a_branch() {
    each_task(|task| {
        task.ctl("branch create b").ok();
        for place in [task.and("--branch b"), task.and("--history")] {
            place.sh("echo early > /etc/early").ok();
            place.ctl("checkpoint start").ok();
            let before = state(&place);
            place.ctl_sh("--id change run", CHANGE).ok();
            let after = state(&place);
            assert_has(&place.ctl("history -n 3").ok(), &["M main.txt", "M /etc/ (2 paths"]);
            task.sandbox.restart();
            let rewound = place.ctl("--id back rewind start");
            assert!(
                rewound.ok().contains("M /link\n") && !rewound.stderr.contains("not restored"),
                "{rewound:?}"
            );
            assert_eq!((state(&place), place.sh("cat /etc/early").ok()), (before, "early\n".into()));
            place.ctl("rewind --before back").ok();
            assert_eq!(state(&place), after);
        }
    });
}

#[test]
fn history_in_place_copies_nothing_of_the_image_and_names_a_root_that_it_cannot_reach() {
    each_checkout(|image| {
        let sandbox = image.sandbox;
        image.ctl("--history checkpoint start").ok();
        image.sh("echo new >> /etc/motd; touch made").ok();
        image.ctl("checkpoint end").ok();
        let kept = sandbox.home.sh("du -sk .local/state/execd/workspaces/*/recorder | cut -f1");
        assert!(kept.trim().parse::<u64>().unwrap() < 500, "{kept}");
        let elsewhere = sandbox.ctl("rewind start");
        assert_has(&(elsewhere.ok() + &elsewhere.stderr), &["D made", "name it with --image"]);
        image.ctl("rewind start").ok();
        assert_eq!(image.sh("cat /etc/motd").ok(), "hello\n");
    });
}

#[test]
fn a_branch_holds_the_root_until_it_is_committed_and_an_undo_takes_that_back() {
    each_task(|task| {
        let (before, branch) = (state(task), task.and("--branch b"));
        task.ctl_sh("run --dry-run", CHANGE).ok();
        task.ctl_sh("run --defer b", CHANGE).ok();
        let after = state(&branch);
        assert_eq!(state(task), before);
        let listed = task.ctl("branch changes b");
        assert_has(&(listed.ok() + &listed.stderr), &["handed on: M /etc/motd", "M main.txt"]);
        task.ctl("branch commit b").ok();
        assert_eq!(state(task), after);
        task.ctl("branch undo b").ok();
        assert_eq!((state(task), state(&branch)), (before, after));

        // It follows the workspace's root too.
        assert_eq!(branch.sh("cat /etc/later; true").ok(), "");
        task.sh("echo later > /etc/later").ok();
        assert_eq!(branch.sh("cat /etc/later").ok(), "later\n");
    });
}

#[test]
fn after_one_attempt_is_undone_another_that_deletes_the_same_files_lands() {
    each_task(|task| {
        task.ctl_sh("run --defer ready", "rm -r /etc/motd /opt/tree").ok();
        task.ctl("--branch ready checkpoint built").ok();
        task.ctl("branch create fork --from ready@built").ok();
        task.ctl_sh("run --defer other", "rm -r /etc/motd /opt/tree").ok();
        let (before, after) = (state(task), state(&task.and("--branch ready")));
        for attempt in ["ready", "fork", "other"] {
            task.ctl(&format!("branch commit {attempt}")).ok();
            assert_eq!(state(task), after);
            task.ctl(&format!("branch undo {attempt}")).ok();
            assert_eq!(state(task), before);
        }
        task.sh("echo HELLO > /etc/motd").ok();
        task.ctl("branch commit other").refused("conflict");
    });
}

#[test]
fn forks_and_pinned_branches_keep_the_root_as_it_was_whatever_the_workspace_does() {
    each_task(|task| {
        task.sh(CHANGE).ok();
        task.ctl_sh("run --defer ready", "echo ready >> /etc/motd; rm /opt/moved/c").ok();
        task.ctl("--branch ready checkpoint built").ok();
        let (prepared, built) = (state(task), state(&task.and("--branch ready")));
        task.ctl_sh("--branch ready run", "rm -r /usr/lib").ok();
        for words in ["one --from ready@built", "two --from ready@built", "pinned --pinned"] {
            task.ctl(&format!("branch create {words}")).ok();
        }
        let [one, two, pinned] = ["one", "two", "pinned"].map(|it| task.and("--branch").and(it));
        one.sh("echo one > /usr/lib/pkg/one; rm /usr/lib/pkg/f /tmp/t").ok();
        task.sh("echo later > /opt/tree/later").ok();
        task.ctl("branch create deeper --from one").ok();
        assert_eq!(state(&task.and("--branch deeper")), state(&one));
        task.ctl("branch commit one").ok();
        assert_eq!(
            task.sh("ls /usr/lib/pkg /tmp; cat /opt/tree/later /etc/motd").ok(),
            "/tmp:\n\n/usr/lib/pkg:\none\nlater\nhello\nnew\nready\n"
        );
        task.sandbox.restart();
        assert_eq!((state(&two), state(&pinned)), (built, prepared));

        // What the workspace has done since is no change of theirs, and a new one has it.
        let listed = task.ctl("branch changes pinned");
        assert!(listed.ok().is_empty() && !listed.stderr.contains("handed on"), "{listed:?}");
        task.ctl("branch create new --pinned").ok();
        assert_eq!(state(&task.and("--branch new")), state(task));
        task.sh("echo last > /opt/last").ok();
        task.ctl("branch create newest --pinned").ok();
        assert_eq!(task.ctl_sh("--branch newest run", "cat /opt/last").ok(), "last\n");
    });
}

#[test]
fn a_branch_keeps_the_system_that_it_was_made_in() {
    each_checkout(|image| {
        let sandbox = image.sandbox;
        sandbox.ctl("branch create plain").ok();
        image.ctl_sh("run --defer inside", "echo new >> /etc/motd; touch made").ok();
        image.ctl_sh("--branch plain run", "true").refused("conflict");
        assert_eq!(sandbox.ctl_sh("--branch inside run", "id -u").ok(), "0\n");
        sandbox.ctl("branch commit inside").ok();
        assert_eq!(image.sh("ls; cat /etc/motd").ok(), "made\nhello\nnew\n");
    });
}

#[test]
fn an_exported_root_goes_only_into_the_same_image() {
    each_checkout(|image| {
        let (sandbox, [from, to]) =
            (image.sandbox, ["-w from", "-w to"].map(|it| With::new(image.sandbox, it)));
        ["from", "to"].iter().for_each(|name| drop(image.execctl(&["workspace", "create", name]).ok()));
        from.ctl_sh("run --defer b", CHANGE).ok();
        from.ctl("branch export b ../stream --home").ok();
        to.ctl("branch import b ../stream").ok();
        assert_eq!(state(&to.and("--branch b")), state(&from.and("--branch b")));
        assert_has(sandbox.ctl("branch import b ../stream").refused("conflict"), &["another system"]);
    });
}

#[test]
fn a_branch_has_each_steps_changes_to_directories_that_hold_only_directories_or_shared_files() {
    each_task(|task| {
        task.ctl_sh("run --defer b", "touch /opt/tree/new /etc/new").ok();
        task.ctl_sh("--branch b run", "echo 2 | tee /opt/tree/deep/b /opt/other/c /etc/motd; rm /etc/group")
            .ok();
        assert!(!task.ctl("branch commit b").stderr.contains("left out"));
        assert_eq!(
            task.sh("cat /opt/tree/deep/b /opt/other/c /etc/motd; ! test -e /etc/group").ok(),
            "2\n2\n2\n"
        );
    });
}

#[test]
fn a_fork_rewinds_the_removal_of_a_directory_that_its_parent_added_to() {
    each_task(|task| {
        task.ctl_sh("run --defer b", "touch /opt/tree/deep/new").ok();
        task.ctl("branch create f --from b").ok();
        let (fork, before) = (task.and("--branch f"), state(&task.and("--branch b")));
        fork.sh("true").ok();
        fork.ctl("--id gone run -- rm -r /opt/tree").ok();
        fork.ctl("rewind --before gone").ok();
        assert_eq!(state(&fork), before);
    });
}

#[test]
fn two_changes_to_one_file_of_the_root_conflict_unless_it_is_a_log() {
    each_task(|task| {
        let install = |name| {
            format!("mkdir -p /var/log; touch /opt/{name}; echo {name} | tee /var/log/log >> /etc/motd")
        };
        task.ctl_sh("run --defer b", &install("one")).ok();
        task.sh(&install("two")).ok();
        let listed = task.ctl("branch changes b").stderr;
        assert!(listed.contains("conflict: /etc/motd: ") && !listed.contains("conflict: /var"), "{listed}");
        assert_eq!(task.ctl("--json branch changes b").json()["changes"]["conflicts"], "1");
        let refused = task.ctl("branch commit b").refused("conflict").to_owned();
        assert!(refused.contains("/etc/motd") && !refused.contains("/var/log"), "{refused}");
        task.all_fail(&[], &["test -e /opt/one"]);
        assert_eq!(task.ctl("branch commit b --force").ok(), "committed b: 2 paths handed on\n");
        assert_eq!(task.sh("cat /etc/motd /var/log/log /opt/one").ok(), "hello\none\ntwo\n");
    });
}

#[test]
fn history_notes_all_that_goes_when_the_root_starts_afresh() {
    each_task(|task| {
        task.and("--history").sh("echo new > /opt/tree/deep/new; rm /opt/other/c").ok();
        task.ctl("checkpoint built").ok();
        task.sandbox.ctl("workspace rebuild task --fresh-home").ok();
        assert_has(&task.ctl("history -n 1").ok(), &["by the owner", "/opt/ (2 paths"]);
    });
}
