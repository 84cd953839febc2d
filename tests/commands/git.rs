//! The `git` action.

use super::*;

fn git(args: &[&str]) -> Git {
    let identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"];
    Git { args: identity.iter().chain(args).map(|arg| arg.to_string()).collect(), ..Git::default() }
}

#[tokio::test]
async fn options_and_variables_that_move_git_are_refused() {
    let daemon = Daemon::start();
    daemon.tree.commit_all();
    let moving =
        ["-C", "--git-dir=..", "--git-dir", "--work-tree=..", "--exec-path=.", "--namespace=x", "--bare"];
    for option in moving.into_iter().chain(["--config-env=a.b=C", "-p", "--new-in-a-later-git", "--"]) {
        refused(daemon.call(git(&["--no-pager", option, "..", "status"])).await, Code::Denied);
    }
    let env = || [("GIT_DIR".into(), "..".into())].into();
    refused(daemon.call(Git { env: env(), ..git(&["status"]) }).await, Code::Denied);
    let caller = Some(Caller { env: env(), ..Caller::default() });
    refused(daemon.call(Git { caller, ..git(&["status"]) }).await, Code::Denied);
    // After the subcommand, `-C` means something else.
    assert_eq!(
        how(&daemon.call(git(&["--literal-pathspecs", "log", "-C"])).await.unwrap()),
        How::ExitCode(0)
    );
}

#[tokio::test]
async fn no_repository_above_the_workspace_is_found() {
    for parent in ["plain", "with:colon"] {
        let mut sandbox = Sandbox::new(None);
        sandbox.outside.mkdir(parent).commit_all();
        sandbox.tree = sandbox.outside.mkdir(format!("{parent}/work"));
        sandbox.tree.mkdir("sub/deep");
        let lone = lone::unconfined(&sandbox, "");
        let top = async |cwd: &str| {
            lone.client.call(Git { cwd: cwd.into(), ..git(&["rev-parse", "--show-toplevel"]) }).await.unwrap()
        };
        for cwd in ["", "sub/deep"] {
            assert!(text(&top(cwd).await, true).contains("not a git repository"), "{parent} {cwd}");
        }
        sandbox.tree.commit_all();
        assert_eq!(text(&top("sub/deep").await, false), format!("{}\n", sandbox.tree.root.display()));
    }
}

#[tokio::test]
async fn git_reads_no_global_configuration_and_waits_for_nobody() {
    let daemon = Daemon::start();
    daemon.tree.commit_all();
    daemon.tree.write(".gitconfig", "[planted]\nkey = 1\n");
    let env = [("HOME".into(), daemon.tree.root.display().to_string())].into();
    assert_eq!(
        how(&daemon.call(Git { env, ..git(&["config", "planted.key"]) }).await.unwrap()),
        How::ExitCode(1)
    );

    daemon.tree.executable("ask", "#!/bin/sh\ntouch asked\n");
    for key in ["core.editor", "sequence.editor", "core.pager", "core.askPass"] {
        daemon.tree.git(&["config", key, "./ask"]);
    }
    let credential = Git {
        stdin: "protocol=https\nhost=localhost\n".into(),
        ..git(&["-c", "credential.helper=", "credential", "fill"])
    };
    for (request, code) in [
        (git(&["commit", "--allow-empty"]), 1),
        (git(&["commit", "--allow-empty", "--amend"]), 0),
        (git(&["rebase", "-i", "--root"]), 0),
        (git(&["log"]), 0),
        (credential, 128),
    ] {
        let result = daemon.call(request.clone()).await.unwrap();
        assert_eq!(how(&result), How::ExitCode(code), "{request:?}: {}", text(&result, true));
        assert!(!daemon.tree.has("asked"), "{request:?}");
    }
}

#[tokio::test]
async fn status_leaves_the_index_alone_so_it_cannot_block_a_commit() {
    let daemon = Daemon::with_files(&[("file", "same")]);
    daemon.tree.commit_all();
    let file = File::open(daemon.tree.path("file")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let index = || fs::read(daemon.tree.path(".git/index")).unwrap();
    let before = index();
    assert_eq!(how(&daemon.call(git(&["status"])).await.unwrap()), How::ExitCode(0));
    assert!(index() == before);
}

#[test]
fn execctl_git_passes_everything_through() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("sub/file", "old\n");
        sandbox.tree.write("sub/file", "new\n");
        assert_eq!(sandbox.ctl("git --cwd sub -- status -s").ok(), " M file\n");
        assert_eq!(sandbox.ctl("git diff --quiet").code, Some(1));
        let commit = ["git", "--", "-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-aF-"];
        sandbox.execctl_with("from stdin", &commit).ok();
        assert_eq!(sandbox.tree.git(&["log", "-1", "--format=%s"]), b"from stdin\n");
        let refused = sandbox.ctl("git -- -C .. status");
        refused.refused("denied");
        assert_eq!(refused.code, Some(125));
    });
}
