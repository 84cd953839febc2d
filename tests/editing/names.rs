//! Which file a patch's names mean.

use super::*;

const HUNK: &str = "@@ -1 +1 @@\n-a\n+b\n";

fn lay_out(tree: &Tree, new: bool) {
    tree.write("src/f", if new { "b\n" } else { "a\n" });
    tree.write("src/same", "same\n");
    tree.write(if new { "src/added" } else { "src/gone" }, if new { "1\n" } else { "2\n" });
    tree.write(if new { "src/to" } else { "src/from" }, "it moves\n");
}

#[tokio::test]
async fn a_diff_of_two_directories_applies_wherever_it_was_made() {
    for line in [
        "git diff --no-index old new",
        "git diff --no-index --no-prefix old new",
        "git diff --no-index --no-renames $PWD/old $PWD/new",
        "git diff --no-index $PWD/old $PWD/new",
        "cd work; git diff --no-index . ../new",
        "diff -ruN old new",
        "diff -ruN $PWD/work $PWD/new",
        "cd work; diff -ruN src ../new/src",
        "cd work; mv ../new/src ../draft; diff -ruN src ../draft",
        "cd new; cp -r ../old/src src.orig; diff -ruN src.orig src; rm -r src.orig",
        "mkdir v1 v2; cp -r old v1/project; cp -r new v2/project; diff -ruN v1/project v2/project",
    ] {
        let daemon = Daemon::start();
        let [old, new, wanted] = ["old", "new", "wanted"].map(|name| daemon.outside.mkdir(name));
        [&old, &daemon.tree].into_iter().for_each(|tree| lay_out(tree, false));
        [&new, &wanted].into_iter().for_each(|tree| lay_out(tree, true));
        let diff = daemon.outside.command("sh").args(["-c", line]).output().unwrap();
        if diff.status.code() == Some(127) {
            return skip("diff is not installed");
        }
        patch(&daemon, diff.stdout).await.unwrap_or_else(|error| panic!("{line}: {error}"));
        assert_eq!(daemon.tree.snapshot(), wanted.snapshot(), "{line}");
    }
}

#[tokio::test]
async fn a_file_compared_with_a_copy_elsewhere_is_the_one_in_the_workspace() {
    for (old, new, told) in [
        ("src/f", "/tmp/f", true),
        ("../f", "src/f", true),
        ("src/f", "-", false),
        ("/dev/fd/63", "src/f", false),
        ("a/src/f", "a/src/f", false),
        ("a/src/f.orig", "b/src/f", false),
    ] {
        let daemon = Daemon::with_files(&[("src/f", "a\n")]);
        let text = format!("--- {old}\t2024-05-01 10:00:00\n+++ {new}\t2024-05-01 10:00:00\n{HUNK}");
        let result = patch(&daemon, text).await.unwrap_or_else(|error| panic!("{old} {new}: {error}"));
        assert_eq!(daemon.tree.read("src/f"), "b\n");
        assert_eq!(result.tolerances.iter().any(|it| it.kind() == Kind::Names), told, "{old} {new}");
    }
}

#[tokio::test]
async fn names_that_fit_two_files_change_neither() {
    let daemon = Daemon::start();
    daemon.tree.write_each(&["f", "src/f", "src/only"], "a\n");
    for header in [
        "--- src/f\n+++ /tmp/f\n",
        "--- src/f\n+++ lib/f\n",
        "--- src/only\n+++ lib/only\n",
        "diff --git a/src/f b/lib/f\nindex 1111111..2222222\n",
    ] {
        says(&refused(&daemon, [header, HUNK].concat(), "ambiguous").await, &["src/"]);
    }
    let created = "--- src.orig/g\t1970-01-01 00:00:00\n+++ src/g\t2024-05-01 10:00:00\n@@ -0,0 +1 @@\n+a\n";
    refused(&daemon, created, "ambiguous").await;
    refused(&daemon, format!("--- lib/f\n+++ lib/f\n{HUNK}"), "not_found").await;
}

#[tokio::test]
async fn an_absolute_name_under_the_root_is_a_path_in_the_workspace() {
    let daemon = Daemon::start();
    let root = daemon.tree.root.display();
    for text in [
        format!("--- {root}/d/f\n+++ {root}/d/f\n{HUNK}"),
        format!("--- {root}/d/f.orig\n+++ d/f\n{HUNK}"),
        envelope(&format!("*** Update File: {root}/d/f\n-a\n+b\n")),
    ] {
        daemon.tree.write("d/f", "a\n");
        assert_eq!(patch(&daemon, text).await.unwrap().files[0].path, "d/f");
        assert_eq!(daemon.tree.read("d/f"), "b\n");
    }
    for outside in ["/../planted", "shop/planted", "//planted"] {
        refused(&daemon, envelope(&format!("*** Add File: {root}{outside}\n+x\n")), "outside_workspace")
            .await;
    }
}
