//! Input far past each limit, to programs that die if they take more memory than a cap. The input is larger than the
//! cap, or would be once it is unpacked.

use rustix::fs::{Mode, OFlags};

use super::*;

/// For the host, execd and commands.
const CAP: usize = 256 << 20;
/// For an execctl that is a client.
const CLIENT_CAP: usize = 64 << 20;
/// For the MCP server, whose buffer for a 16 MiB line can double past that size.
const MCP_CAP: usize = 96 << 20;
const TERABYTE: u64 = 1 << 40;

/// Runs a test on a capped host with the workspace `w`, whose execd must live through it.
fn capped(test: impl FnOnce(&Served, &Wire)) {
    let mut host = Served::unstarted(None);
    host.start_under(host.command("prlimit").arg(format!("--data={CAP}")));
    let wire = host.with_workspace();
    let execd = wire.describe().pid;
    assert!(fs::read_to_string(format!("/proc/{execd}/limits")).unwrap().contains(&CAP.to_string()));
    test(&host, &wire);
    assert_eq!(wire.sh("echo well"), "well\n");
    assert_eq!(wire.describe().pid, execd, "execd died");
}

/// Pipes the output of a shell line into a capped execctl.
fn pipe(host: &Served, source: &str, cap: usize, words: &str) -> Ran {
    let line = format!("({source}) | prlimit --data={cap} \"$0\" {words}");
    host.command("sh")
        .env("EXECD_SOCKET", &host.socket)
        .args(["-c", &line])
        .arg(host.path_of("execctl"))
        .run()
}

#[track_caller]
fn code<T: Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.effect(), Effect::None, "{error:?}");
    error.code
}

fn reasons(skipped: &[Skipped]) -> Vec<SkipReason> {
    skipped.iter().map(Skipped::reason).collect()
}

#[test]
fn a_huge_line_to_call_is_refused_and_the_next_is_served() {
    capped(|host, _| {
        let source = format!(r#"head -c {CLIENT_CAP} /dev/zero; printf '\n{{"mkdir": {{"path": "next"}}}}'"#);
        let ran = pipe(host, &source, CLIENT_CAP, "-w w call");
        assert!(ran.text().contains("too_large") && host.tree.has("next"), "{ran:?}");
    });
}

#[test]
fn a_huge_frame_to_stdio_is_refused() {
    capped(|host, _| {
        let ran = pipe(host, r"printf '\6\0\0\0'; head -c 96M /dev/zero", CLIENT_CAP, "-w w stdio");
        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert_eq!(Reply::decode(&ran.stdout[4..]).unwrap().error().unwrap().code, "too_large");
        pipe(host, r"printf '\377\377\377\377'; cat /dev/zero", CLIENT_CAP, "-w w stdio")
            .refused("invalid_request");
    });
}

#[test]
fn a_huge_line_or_pattern_to_mcp_is_refused_and_the_next_is_served() {
    capped(|host, _| {
        let message = |id: u32, method: &str, params| json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let client = json!({"name": "test", "version": "1"});
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
        let call =
            json!({"name": "run", "arguments": {"command": "touch ran", "wait_for": r"\w".repeat(200_000)}});
        let begun = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        host.outside.write("first", format!("{}\n{begun}\n", message(1, "initialize", hello)));
        host.outside.write("last", format!("{}\n", message(2, "tools/call", call)));
        let source = format!(
            "cat ../first; head -c {MCP_CAP} /dev/zero; echo; cat ../last
             timeout 60 sh -c 'until grep -qs too_large ../answers; do sleep 0.01; done'"
        );
        pipe(host, &source, MCP_CAP, "-w w mcp >../answers").ok();
        assert!(host.outside.read("answers").contains("too_large") && !host.tree.has("ran"));
    });
}

#[test]
fn an_endless_policy_file_is_refused() {
    capped(|host, _| {
        pipe(host, "true", CLIENT_CAP, "--policy /dev/zero ls").refused("too_large");
        host.outside.write("deep.toml", "hide = ".to_owned() + &"[".repeat(100_000));
        pipe(host, "true", CLIENT_CAP, "--policy ../deep.toml ls").refused("invalid_request");
    });
}

#[test]
fn requests_that_are_small_only_on_the_wire_count_as_large() {
    capped(|host, wire| {
        // All join one command, and so stay in the host. Each empty word takes 2 bytes to send and 24 to hold.
        let mut argv = Vec::from(["sh", "-c", "exec sleep 300"].map(String::from));
        argv.resize(3 + 60_000, String::new());
        let (wide, flooder) = (Exec { argv, ..Exec::default() }, host.connect().to("w"));
        let is_refused = |_| {
            flooder.send("it", wide.clone());
            flooder.send("after", Stop { name: "w".into(), dry_run: true });
            flooder.recv().expect("the host died").error().is_some_and(|error| error.is(Code::Busy))
        };
        assert!((0..CAP / (60_000 * 24)).any(is_refused));
        wire.call(kill("it")).unwrap();
    });
}

#[test]
fn a_file_of_a_terabyte_is_refused_or_skipped() {
    capped(|host, wire| {
        for name in ["f", ".gitignore"] {
            File::create(host.tree.path(name)).unwrap().set_len(TERABYTE).unwrap();
        }

        assert_eq!(wire.call(read("f")).unwrap().data.len(), MAX_PAYLOAD);
        let codes = [
            code(wire.call(Read { line_count: Some(1), ..read("f") })),
            code(wire.call(Stat { hash: true, ..stat("f") })),
            code(wire.call(edit("f", "a", "b"))),
            code(wire.call(patch("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n"))),
            code(wire.call(patch("diff --git a/f b/g\ncopy from f\ncopy to g\n"))),
        ];
        assert_eq!(codes, ["too_large"; 5]);
        let found = wire.call(search("a")).unwrap();
        assert_eq!(reasons(&found.skipped), [SkipReason::Binary, SkipReason::IgnoreFile]);
    });
}

#[test]
fn an_upload_that_is_too_large_for_a_patch_is_not_read_into_memory() {
    capped(|_, wire| {
        let (data, mut hasher) = (bytes::Bytes::from(vec![b'\n'; MAX_PAYLOAD]), blake3::Hasher::new());
        while hasher.count() <= CAP as u64 {
            let chunk =
                Upload { handle: "it".into(), offset: hasher.count(), data: data.clone(), discard: false };
            wire.call(chunk).unwrap();
            hasher.update(&data);
        }
        let upload = Uploaded { handle: "it".into(), hash: hasher.finalize().to_string() };
        let content = Some(Content { source: Some(content::Source::Upload(upload)) });
        assert_eq!(code(wire.call(Patch { content, ..Patch::default() })), "too_large");
    });
}

#[test]
fn a_binary_hunk_is_not_inflated_past_its_limit_or_its_stated_size() {
    skip_unless!(installed("python3"));
    capped(|host, _| {
        // Half a gibibyte of zeros. After a full flush, each mebibyte deflates to the same bytes.
        let script = r#"
import base64, string, sys, zlib
deflate = zlib.compressobj()
first, later = [deflate.compress(bytes(1 << 20)) + deflate.flush(zlib.Z_FULL_FLUSH) for _ in range(2)]
data, letters = first + later * 511, string.ascii_uppercase + string.ascii_lowercase
print(f'diff --git a/f b/f\nnew file mode 100644\nindex {"0" * 40}..{"1" * 40}\nGIT binary patch\nliteral {sys.argv[1]}')
for part in (data[at:at + 52] for at in range(0, len(data), 52)):
    print(letters[len(part) - 1] + base64.b85encode(part, pad=True).decode())
print()"#;
        host.outside.write("deflate.py", script);
        for (stated, code) in [(512 << 20, "too_large"), (10, "invalid_request")] {
            pipe(host, &format!("python3 ../deflate.py {stated}"), CLIENT_CAP, "-w w patch").refused(code);
        }
    });
}

#[test]
fn an_edit_that_would_make_gigabytes_is_refused() {
    capped(|host, wire| {
        host.tree.write("f", "a".repeat(100_000));
        let edits = vec![Replacement { all: true, ..replacement("f", "a", &"b".repeat(100_000)) }];
        assert_eq!(code(wire.call(Edit { edits })), "too_large");
    });
}

#[test]
fn a_huge_line_is_skipped_by_a_search_and_read_in_pages() {
    capped(|host, wire| {
        // The hole lies beyond where a search may look, so it never learns that the file is binary.
        host.tree.write("f", "x".repeat(2 * wire.limit("search_line_bytes")));
        File::options().write(true).open(host.tree.path("f")).unwrap().set_len(CAP as u64).unwrap();
        assert_eq!(reasons(&wire.call(search("y")).unwrap().skipped), [SkipReason::LongLine]);
        let line = wire.call(Read { path: "f".into(), line_count: Some(1), ..Read::default() }).unwrap();
        assert_eq!((line.data.len(), line.end), (MAX_PAYLOAD, CAP as u64));
    });
}

#[test]
fn a_very_deep_tree_is_walked_only_to_the_limit() {
    capped(|host, wire| {
        let mut dir = OwnedFd::from(File::open(&host.tree.root).unwrap());
        for _ in 0..2500 {
            rustix::fs::mkdirat(&dir, "d", Mode::from(0o755)).unwrap();
            dir = rustix::fs::openat(&dir, "d", OFlags::CLOEXEC, Mode::empty()).unwrap();
        }
        drop(dir);
        for skipped in [
            wire.call(List { recursive: true, ..List::default() }).unwrap().skipped,
            wire.call(search("a")).unwrap().skipped,
            wire.call(Watch::default()).unwrap().skipped,
        ] {
            assert_eq!(reasons(&skipped), [SkipReason::TooDeep]);
        }
        assert_eq!(code(wire.call(remove_all("d"))), "too_large");
        host.tree.command("rm").words("-r d").run().ok();
    });
}

#[test]
fn a_huge_directory_comes_a_page_at_a_time() {
    capped(|host, wire| {
        host.tree.write("f", "needle");
        (0..20_000)
            .for_each(|n| fs::hard_link(host.tree.path("f"), host.tree.path(format!("{n:0255}"))).unwrap());
        assert!(!wire.call(List::default()).unwrap().cursor.is_empty());
        assert!(!wire.call(search("needle")).unwrap().cursor.is_empty());
    });
}

#[test]
fn patterns_that_unfold_are_refused() {
    capped(|_, wire| {
        wire.call_as("it", sh("true")).unwrap();
        for (pattern, wanted) in [
            (r"\w".repeat(60_000), "too_large"),
            ("((a{1000}){1000}){1000}".into(), "invalid_request"),
            ("(".repeat(8000) + &")".repeat(8000), "invalid_request"),
        ] {
            assert_eq!(code(wire.call(search(&pattern))), wanted);
            assert_eq!(code(wire.call(Wait { command: "it".into(), pattern, ..Wait::default() })), wanted);
        }
        let globs = vec!["{".repeat(50_000) + &"}".repeat(50_000)];
        assert_eq!(code(wire.call(List { globs, ..List::default() })), "invalid_request");
    });
}

#[test]
fn many_globs_and_names_that_defeat_their_cache_are_still_matched() {
    capped(|host, wire| {
        let rules: String = (0..1500).map(|n| format!("/d{n}?/x\n")).collect();
        // The last rule has a million states, and the many letters before it make each of them large.
        let letters: String = ('0'..='ÿ').filter(|it| it.is_alphanumeric()).collect();
        host.tree.write(".gitignore", format!("{rules}/?{letters}\n/*a????????????????????\n"));
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..250 {
            let name: String = (0..255).map(|_| if random.random() { 'a' } else { 'b' }).collect();
            host.tree.write(name, "");
        }
        // A watch keeps its matcher, where a listing starts afresh with each page.
        let cursor = wire.call(Watch::default()).unwrap().cursor;
        let [ignored, shown] = ["a", "b"].map(|letter| letter.repeat(21));
        host.tree.write(ignored, "");
        host.tree.write(&shown, "");
        let news = wire.call(Watch { cursor, wait_ms: u32::MAX, ..Watch::default() }).unwrap();
        assert_eq!(news.changes.into_iter().map(|it| it.path).collect::<Vec<_>>(), [shown]);
    });
}

#[test]
fn a_commands_flood_is_counted_and_not_kept() {
    capped(|_, wire| {
        let flood = sh(&format!("head -c {} /dev/zero", 2 * CAP));
        assert_eq!(wire.call(flood).unwrap().ending.unwrap().output_bytes, 2 * CAP as u64);
    });
}

#[test]
fn a_huge_diff_is_cut() {
    capped(|host, wire| {
        let names = || (0..CAP >> 20).map(|n| host.tree.path(n.to_string()));
        host.tree.write("f", "");
        names().for_each(|name| fs::hard_link(host.tree.path("f"), name).unwrap());
        host.tree.commit_all();
        host.tree.write("f", "x".repeat(2 << 20));
        assert!(wire.call(RepoDiff::default()).unwrap().truncated);
    });
}

#[test]
fn an_endless_header_to_the_proxy_is_cut_off() {
    skip_unless!(installed("python3"));
    capped(|host, wire| {
        let script = r#"
import socket
proxy = socket.create_connection(('127.0.0.1', 808))
try:
    proxy.sendall(b'GET http://a.test/ HTTP/1.1\r\nX: ')
    for _ in range(1024):
        proxy.sendall(b'x' * (1 << 20))
except ConnectionError:
    print('cut off')"#;
        host.tree.write("flood.py", script);
        assert_eq!(wire.sh("python3 flood.py"), "cut off\n");
    });
}

#[test]
fn a_tree_whose_paths_would_not_fit_in_memory_is_not_removed() {
    capped(|host, wire| {
        let deep = format!("top{}", format!("/{}", "d".repeat(250)).repeat(15));
        let dir = File::open(host.tree.mkdir(&deep).root).unwrap();
        (0..CAP / deep.len()).for_each(|n| rustix::fs::mkdirat(&dir, n.to_string(), Mode::RWXU).unwrap());
        let remove = remove_all("top");
        assert_eq!(code(wire.call(remove)), "too_large");
        assert!(host.tree.has(deep + "/0"));
    });
}
