//! Names that look the same and differ in their bytes.

use crate::harness::*;

/// On disk, and as it is typed.
const PAIRS: [(&str, &str); 6] = [
    ("shot 9.41\u{202f}AM.png", "shot 9.41 AM.png"),
    ("a\u{a0}b", "a b"),
    ("c d", "c\u{3000}d"),
    ("cafe\u{301}", "caf\u{e9}"),
    ("\u{d55c}", "\u{1112}\u{1161}\u{11ab}"),
    ("d\u{2019}e\u{301}cran", "d'\u{e9}cran"),
];

fn envelope(body: String) -> Patch {
    patch(format!("*** Begin Patch\n{body}\n*** End Patch\n"))
}

fn absent() -> Option<Precondition> {
    Some(Precondition { require: Some(precondition::Require::Absent(true)) })
}

#[tokio::test]
async fn every_action_gives_the_near_name_of_any_part_of_a_missing_path() {
    for (real, typed) in PAIRS {
        let daemon = Daemon::start();
        daemon.tree.symlink("link", "in");
        for shape in ["top/@", "@/f", "link/@/@"] {
            let (real, path) = (shape.replace('@', real), &shape.replace('@', typed));
            daemon.tree.write(real.replace("link", "in"), "a\n");
            for error in [
                daemon.call(read(path)).await.unwrap_err(),
                daemon.call(stat(path)).await.unwrap_err(),
                daemon.call(edit(path, "a", "b")).await.unwrap_err(),
                daemon.call(envelope(format!("*** Update File: {path}\n-a\n+b"))).await.unwrap_err(),
                daemon.call(envelope(format!("*** Delete File: {path}"))).await.unwrap_err(),
                daemon.call(remove(path)).await.unwrap_err(),
                daemon.call(rename(path, "new")).await.unwrap_err(),
                daemon.call(List { path: path.into(), ..List::default() }).await.unwrap_err(),
                daemon.call(Search { path: path.into(), ..search("a") }).await.unwrap_err(),
            ] {
                assert!(
                    error.is(Code::NotFound) && error.message.contains(&error.details["near"]),
                    "{error}"
                );
                let quoted = &error.next[error.next.find('"').unwrap()..error.next.len() - 1];
                assert_eq!(daemon.call(read(quoted)).await.unwrap().data, "a\n");
            }
        }
    }
}

#[tokio::test]
async fn no_twin_is_made_unless_it_is_asked_for() {
    for (real, typed) in PAIRS {
        let daemon = Daemon::with_files(&[("other", ""), (real, "a\n"), (&format!("d/{real}/f"), "a\n")]);
        let before = daemon.tree.snapshot();
        for path in [typed, &format!("d/{typed}/new/g")] {
            for error in [
                daemon.call(write(path, "b")).await.unwrap_err(),
                daemon.call(mkdir(path)).await.unwrap_err(),
                daemon.call(Rename { overwrite: true, ..rename("other", path) }).await.unwrap_err(),
                daemon.call(envelope(format!("*** Add File: {path}\n+b"))).await.unwrap_err(),
            ] {
                assert!(error.is(Code::Exists) && error.details["near"].contains(real), "{error}");
                assert_has(&error.next, &["--if-absent"]);
            }
        }
        assert!(daemon.tree.snapshot() == before);

        // A name may be corrected.
        daemon.call(rename(real, typed)).await.unwrap();
        daemon.call(envelope(format!("*** Update File: {typed}\n*** Move to: {real}"))).await.unwrap();

        daemon.call(Write { only_if: absent(), ..write(typed, "b") }).await.unwrap();
        daemon.call(write(typed, "c")).await.unwrap();
        assert_eq!([daemon.tree.read(real), daemon.tree.read(typed)], ["a\n", "c"]);
        daemon.call(Mkdir { only_if: absent(), ..mkdir(&format!("d/{typed}")) }).await.unwrap();
    }
}

#[test]
fn a_hidden_name_is_never_given_as_a_near_one() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["key\u{a0}1", "shown\u{a0}1"], "");
        for branch in [&[][..], &["--branch", "b"]] {
            if !branch.is_empty() {
                sandbox.execctl(&["--hide", "key\u{a0}1", "branch", "create", "b"]).ok();
            }
            let read = |name| sandbox.execctl(&[branch, &["--hide", "key\u{a0}1", "read", name]].concat());
            assert_has(read("shown 1").refused("not_found"), &["shown\u{a0}1", r#""shown\302\2401""#]);
            assert!(!read("key 1").refused("not_found").contains("looks"));
        }
    });
}

#[test]
fn the_form_to_send_back_counts_from_the_callers_directory() {
    each_user(|sandbox| {
        sandbox.tree.git(&["init", "-q"]);
        sandbox.tree.write("sub/a\u{a0}b", "real");
        let read = |name| sandbox.client().current_dir(sandbox.tree.path("sub")).args(["read", name]).run();
        let quoted = r#""a\302\240b""#;
        assert_has(read("a b").refused("not_found"), &[quoted]);
        assert_eq!(read(quoted).ok(), "real");
    });
}
