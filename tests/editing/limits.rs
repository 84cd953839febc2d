//! Large, hostile and damaged input: an answer, never a crash or a hang.

use super::*;

#[tokio::test]
async fn a_patch_may_be_as_large_as_the_limit() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "patch_bytes").await;
    // Nearly all of it is one line of a commit message, which is the quickest thing to read.
    let diff = "\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+a\n";
    let text = |size: usize| ["Subject: ", &"x".repeat(size - 9 - diff.len()), diff].concat();
    refused(&daemon, text(most + 1), "too_large").await;
    patch(&daemon, text(most)).await.unwrap();
    assert_eq!(daemon.tree.read("f"), "a\n");
}

#[tokio::test]
async fn too_many_files_are_refused_and_a_long_list_is_cut() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "patch_files").await;
    let files = |count| envelope(&(0..count).map(|n| format!("*** Add File: {n}\n")).collect::<String>());
    refused(&daemon, files(most + 1), "too_large").await;
    let result = send(&daemon, files(most).as_bytes(), true).await.unwrap();
    assert!(result.files_omitted > 0);
    assert_eq!(result.files.len() + result.files_omitted as usize, most);
}

#[tokio::test]
async fn too_many_hunks_are_refused() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "patch_hunks").await;
    let hunks =
        |count| envelope(&format!("*** Update File: f\n+x\n{}", "@@\n*** End of File\n".repeat(count - 1)));
    refused(&daemon, hunks(most + 1), "too_large").await;
    refused(&daemon, hunks(most), "not_found").await;
}

#[tokio::test]
async fn a_file_over_the_limit_is_moved_but_not_changed() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "edited_file_bytes").await as u64;
    let file = File::create(daemon.tree.path("f")).unwrap();
    file.set_len(most).unwrap();
    let copies = |count| {
        (0..count).map(|n| format!("diff --git a/f b/{n}\ncopy from f\ncopy to {n}\n")).collect::<String>()
    };
    // Each copy counts twice: it is read, and it is made.
    let fitting = limit(&daemon, "edit_work_bytes").await as u64 / most / 2;
    send(&daemon, copies(fitting).as_bytes(), true).await.unwrap();
    says(&send(&daemon, copies(fitting + 1).as_bytes(), true).await.unwrap_err(), &["in all"]);
    file.set_len(most + 1).unwrap();
    assert_eq!(send(&daemon, copies(1).as_bytes(), true).await.unwrap_err().code, "too_large");
    assert_eq!(daemon.call(edit("f", "a", "b")).await.unwrap_err().code, "too_large");
    patch(&daemon, "diff --git a/f b/g\nrename from f\nrename to g\n").await.unwrap();
    assert!(daemon.tree.has("g") && !daemon.tree.has("f"));
}

#[tokio::test]
async fn a_file_may_have_as_many_lines_as_the_limit() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "edited_file_lines").await;
    for (lines, code) in [(most, "ambiguous"), (most + 1, "too_large")] {
        daemon.tree.write("f", "aa".to_owned() + &"\n".repeat(lines));
        assert_eq!(daemon.call(edit("f", "a", "b")).await.unwrap_err().code, code);
    }
}

#[tokio::test]
async fn many_hunks_off_their_lines_all_land_and_their_report_is_cut() {
    let daemon = Daemon::start();
    let text = |word: &str| (0..5000).map(|n| format!("}}\n{word} {n}\n")).collect::<String>();
    daemon.tree.write("f", text("old"));
    let hunks: String = (0..5000).map(|n| format!("@@ -2,2 +2,2 @@\n }}\n-old {n}\n+new {n}\n")).collect();
    let result = patch(&daemon, of_f(&hunks)).await.unwrap();
    assert!(result.tolerances_omitted > 0 && daemon.tree.read("f") == text("new"));
    assert_eq!(result.tolerances.len() + result.tolerances_omitted as usize, 5000);
}

#[tokio::test]
async fn a_search_that_would_take_quadratic_time_is_given_up() {
    let hunk = format!("@@\n{}-b\n+c\n", " a\n b\n".repeat(2000));
    refused_on("a\nb\n".repeat(4000), of_f(&hunk), "too_large").await;
}

#[tokio::test]
async fn a_damaged_patch_is_applied_or_refused_but_never_crashes() {
    let daemon = Daemon::with_files(&[("f", "\u{feff}a\r\n\nb\nb")]);
    let samples = [
        of_f("@@ -1,3 +1,3 @@\n a\n\n-b\n+c\n@@ -4 +4,2 @@\n-b\n\\ No newline\n+d\n+e\n@@ -0,0 +1 @@\n+z\n"),
        envelope("*** Update File: f\n*** Move to: g\n@@ a\n@@ b\n+x\n@@\n-b\n*** End of File\n*** Add File: h\n+y\n"),
        "diff --git a/f \"b/g\"\nold mode 100644\nnew mode 100755\ncopy from f\ncopy to \"g\"\nindex 1..2\n@@\n-a\n".into(),
        format!("diff --git a/n b/n\nnew file mode 100644\nindex {0}..{0}\nGIT binary patch\ndelta 4\nLcmZQzWMT#Y01f~L\n\n", "0".repeat(40)),
    ];
    let (mut rng, mut applied) = (StdRng::seed_from_u64(0), 0);
    for _ in 0..4000 {
        let mut text = samples.choose(&mut rng).unwrap().clone().into_bytes();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..text.len());
            let end = text.len().min(at + rng.random_range(0..6));
            let piece = ["", "\n", "\r", " ", "-", "+", "\\", "\"", "@@\n", "0", "4294967295", "\u{feff}"]
                .choose(&mut rng);
            text.splice(at..end, piece.unwrap().bytes());
        }
        match send(&daemon, &text, true).await {
            Ok(_) => applied += 1,
            Err(error) => assert_ne!(error.code, "internal", "{}", text.escape_ascii()),
        }
    }
    assert!(applied > 0);
}
