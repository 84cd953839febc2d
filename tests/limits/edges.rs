//! Sizes and counts that no test of their own topic takes to the edge: the limit passes, and one more does not.

use super::*;

/// Each of the two sizes, and whether it is within the limit.
fn edge(most: usize) -> [(usize, bool); 2] {
    [(most, true), (most + 1, false)]
}

#[track_caller]
fn fits<T>(result: Result<T>, refusal: Code) -> bool {
    result.inspect_err(|error| assert!(error.is(refusal), "{error:?}")).is_ok()
}

#[tokio::test]
async fn a_file_is_hashed_up_to_the_limit() {
    let daemon = Daemon::start();
    for (size, within) in edge(limit(&daemon, "file_bytes").await) {
        File::create(daemon.tree.path("f")).unwrap().set_len(size as u64).unwrap();
        let stat = Stat { path: "f".into(), hash: true, ..Stat::default() };
        assert_eq!(fits(daemon.call(stat).await, Code::TooLarge), within);
    }
}

#[tokio::test]
async fn a_full_payload_goes_both_ways_beside_the_longest_path_and_id() {
    let daemon = Daemon::start();
    let (most, longest) = (limit(&daemon, "payload_bytes").await, limit(&daemon, "path_bytes").await);
    let mut path = format!("{}/", "d".repeat(254)).repeat(longest / 255 + 1);
    path.truncate(longest);
    daemon.call_as(&"w".repeat(MAX_ID), write(&path, vec![7; most])).await.unwrap();
    daemon.tree.write("longer", vec![7; most + 1]);
    for (path, size) in [(path, most), ("longer".into(), most + 1)] {
        let page = daemon.call_as(&format!("{size:0MAX_ID$}"), Read { path, ..Read::default() }).await;
        let page = page.unwrap().result;
        assert_eq!((page.data.len(), page.end), (most, size as u64));
    }
}

#[tokio::test]
async fn handles_and_writers_are_as_long_as_ids() {
    let daemon = Daemon::start();
    let cat = Exec { keep_stdin: true, detach: true, ..argv(&["cat"]) };
    daemon.call_as("it", cat).await.unwrap();
    for (length, within) in edge(MAX_ID) {
        let upload = Upload { handle: "h".repeat(length), ..Upload::default() };
        assert_eq!(fits(daemon.call(upload).await, Code::InvalidRequest), within);
        let input = Input { command: "it".into(), writer: "w".repeat(length), ..Input::default() };
        assert_eq!(fits(daemon.call(input).await, Code::InvalidRequest), within);
    }
}

#[tokio::test]
async fn a_waits_pattern_is_bounded() {
    let daemon = Daemon::start();
    daemon.call_as("it", sh("true")).await.unwrap();
    for (length, within) in edge(limit(&daemon, "wait_pattern_bytes").await) {
        let wait = Wait { command: "it".into(), pattern: "a".repeat(length), ..Wait::default() };
        assert_eq!(fits(daemon.call(wait).await, Code::TooLarge), within);
    }
}

#[tokio::test]
async fn a_line_is_shown_whole_and_is_searched_up_to_the_limits() {
    let daemon = Daemon::start();
    let search = async |length: usize| {
        daemon.tree.write("f", "x".repeat(length - "needle".len()) + "needle\n");
        daemon.all(Search { pattern: "needle".into(), ..Search::default() }).await.unwrap()
    };
    for (length, within) in edge(limit(&daemon, "search_shown_line_bytes").await) {
        assert_eq!(search(length).await.files[0].lines[0].cut, !within);
    }
    // Here the line's ending counts too.
    for (length, within) in edge(limit(&daemon, "search_line_bytes").await) {
        let found = search(length - 1).await;
        assert_eq!((found.files.len(), found.skipped.len()), (within.into(), (!within).into()));
    }
}

#[tokio::test]
async fn a_watch_holds_names_up_to_the_limit() {
    let daemon = Daemon::start();
    let cost = |path: &Path| path.as_os_str().len() + 64;
    let dir = PathBuf::from(vec!["d".repeat(255); 14].join("/"));
    let name = |n: usize| dir.join(format!("{n:0255}"));
    let above: usize = dir.ancestors().take(14).map(cost).sum();
    let room = limit(&daemon, "watch_bytes").await - above;
    // Names at the top fill what is left, the last of them to the byte.
    let long = room / cost(&name(0)) - 1;
    let rest = room - long * cost(&name(0)) - 100;
    daemon.tree.write(name(0), "");
    (1..long).for_each(|n| fs::hard_link(daemon.tree.path(name(0)), daemon.tree.path(name(n))).unwrap());
    (0..rest / 100).for_each(|n| daemon.tree.write(format!("{n:036}"), ""));
    for (length, within) in edge(36 + rest % 100) {
        daemon.tree.write("n".repeat(length), "");
        assert_eq!(fits(daemon.call(Watch::default()).await, Code::TooLarge), within);
        fs::remove_file(daemon.tree.path("n".repeat(length))).unwrap();
    }
}

#[tokio::test]
async fn gits_output_is_taken_up_to_the_limit() {
    let daemon = Daemon::start();
    daemon.tree.commit_file("f", "");
    // With attributes it is git that answers, and its output that counts.
    daemon.tree.write(".git/info/attributes", "");
    let diff = async |length: usize| {
        daemon.tree.write("f", "x".repeat(length));
        daemon.all(RepoDiff::default()).await.unwrap()
    };
    let most = limit(&daemon, "repo_answer_bytes").await;
    // What git says beside the patch is less than this.
    let headers = diff(1).await.files[0].patch.len() - 1;
    let whole = diff(most - headers - 200).await;
    assert_eq!((whole.truncated, whole.files[0].patch.len()), (false, most - 200));
    assert!(diff(most - headers + 1).await.truncated);
}

#[test]
fn a_policy_file_is_read_up_to_a_mebibyte() {
    let sandbox = Sandbox::new(None);
    let with = |size: usize| {
        sandbox.outside.write("policy.toml", "#".repeat(size));
        sandbox.ctl("--policy ../policy.toml ls")
    };
    with(1 << 20).ok();
    with((1 << 20) + 1).refused("too_large");
}

#[test]
fn the_proxy_takes_a_hundred_headers() {
    skip_unless!(installed("python3"));
    let sandbox = Sandbox::new(None);
    let script = r#"
import socket
for count in 100, 101:
    proxy = socket.create_connection(('127.0.0.1', 808))
    proxy.sendall(b'GET http://a.test/ HTTP/1.1\r\n' + b'X: x\r\n' * count + b'\r\n')
    print(proxy.recv(12)[9:].decode())"#;
    assert_eq!(sandbox.execctl(&["run", "--", "python3", "-c", script]).ok(), "403\n431\n");
}

#[test]
fn a_users_cells_share_a_limit_on_connections() {
    skip_unless!(installed("python3"));
    let host = Served::new();
    let wire = host.connect();
    let (each, most) = (wire.limit("network_connections"), wire.limit("user_network_connections"));
    // It takes connections and prints what the proxy says to one more. In the end it uses the last that it took.
    let script = r#"
import socket, sys
*held, extra = [socket.create_connection(('127.0.0.1', 808)) for _ in range(int(sys.argv[1]) + 1)]
print(extra.recv(12)[9:].decode(), flush=True)
sys.stdin.read()
for last in held[-1:]:
    last.sendall(b'GET http://a.test/ HTTP/1.1\r\n\r\n')
    print(last.recv(12)[9:].decode())"#;
    let hold = |cell: usize, count: usize| {
        let mut execctl = host.client();
        execctl.current_dir(host.outside.mkdir(cell.to_string()));
        let mut holder = execctl.args(["run", "--", "python3", "-c", script, &count.to_string()]).converse();
        assert_eq!(holder.line(), "503", "in cell {cell}");
        holder
    };
    let holders: Vec<_> = (0..most / each).map(|cell| hold(cell, each)).collect();
    assert!(hold(holders.len(), 0).wait().unwrap().success());
    for holder in holders {
        assert_eq!(holder.wait_with_output().unwrap().stdout, b"403\n");
    }
}

#[test]
fn a_directory_that_an_overlay_cannot_move_is_removed_up_to_100_000_entries() {
    skip_unless!(is_slow_run(), "it takes half a minute; set EXECD_SLOW_TESTS");
    // Root's overlay can move it.
    let sandbox = Sandbox::new(is_root().then_some(ORDINARY));
    let fill = "mkdir d && cd d && seq 100000 | xargs touch";
    sandbox.tree.command("sh").args(["-c", fill]).run().ok();
    sandbox.ctl("branch create b").ok();
    let in_branch = |words: &[&str]| sandbox.execctl(&[&["--branch", "b"], words].concat());
    in_branch(&["rm", "-r", "d"]).refused("unsupported");
    in_branch(&["rm", "d/1"]).ok();
    in_branch(&["rm", "-r", "d"]).ok();
    assert_eq!(in_branch(&["run", "--", "ls", "-A"]).ok(), "");
}
