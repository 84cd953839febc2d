//! Streams that are damaged or made by hand, and imports that are cut off.

use prost::encoding::{bytes, uint64};

use super::*;
use crate::branches::rig::Host;

const BLOCK: u64 = 128 << 10;

fn field(tag: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    bytes::encode(tag, &value.as_ref().to_vec(), &mut out);
    out
}

fn number(tag: u32, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    uint64::encode(tag, &value, &mut out);
    out
}

fn record(tag: u32, fields: &[Vec<u8>]) -> Vec<u8> {
    let record = field(tag, fields.concat());
    [&(record.len() as u64).to_le_bytes()[..], &record].concat()
}

fn state(kind: FileKind, mode: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    [number(1, kind as u64), number(2, mode), field(7, content)].concat()
}

fn numbers(all: &[u64]) -> Vec<u8> {
    all.iter().flat_map(|it| it.to_le_bytes()).collect()
}

fn contents(data: impl AsRef<[u8]>) -> Vec<u8> {
    let size = data.as_ref().len() as u64;
    let block = if size == 0 { Vec::new() } else { [&numbers(&[0]), data.as_ref()].concat() };
    [numbers(&[size]), block, numbers(&[size])].concat()
}

fn added(path: &str, kind: FileKind, mode: u64, target: &str) -> Vec<u8> {
    record(1, &[field(1, path), field(4, state(kind, mode, target))])
}

fn file(path: &str) -> Vec<u8> {
    [added(path, FileKind::File, 0o644, ""), contents("planted\n")].concat()
}

fn in_home(path: &str) -> Vec<u8> {
    let entry = record(1, &[field(1, path), number(2, 1), field(4, state(FileKind::File, 0o644, ""))]);
    [entry, contents("planted\n")].concat()
}

/// A bundle in which `name` is new and has this value.
fn bundle(common: &str, name: &str, value: &str, index: &str, pack: &[u8]) -> Vec<u8> {
    let named =
        |name, old: &str, new: &str| field(2, [field(1, name), field(2, old), field(3, new)].concat());
    let (head, main) =
        (named("HEAD", "ref: refs/heads/main", "ref: refs/heads/main"), named("refs/heads/main", "", ""));
    let head = record(2, &[field(1, common), head, main, named(name, "", value)]);
    [head, contents(index), contents(index), contents(pack)].concat()
}

fn with_checksum(body: &[u8]) -> Vec<u8> {
    let stream = [b"execd branch 1\n", body].concat();
    [&stream[..], blake3::hash(&stream).as_bytes()].concat()
}

fn stream(records: &[Vec<u8>]) -> Vec<u8> {
    with_checksum(&[records.concat(), record(3, &[])].concat())
}

#[test]
fn a_damaged_or_cut_stream_is_refused() {
    let (here, there) = pair();
    here.stage("seq 50000 >>a; git commit -qam held");
    let whole = export(&here, "").stdout;
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let (middle, last) = (whole.len() / 2, whole.len() - 1);
    let cut = [5, middle, last].map(|length| whole[..length].to_vec());
    for stream in cut.into_iter().chain([flipped(middle), flipped(last), [&whole[..], b"\n"].concat()]) {
        assert_has(import(&there, &stream).refused("invalid_request"), &["damaged or cut short"]);
    }
    assert_has(import(&there, b"").refused("invalid_request"), &["empty"]);
    assert_has(import(&there, b"Welcome to the box\n").refused("invalid_request"), &["no stream"]);
    import(&there, b"execd branch 2\n").refused("unsupported");
    assert_nothing_is_left(&there);
    import(&there, &whole).ok();
}

#[test]
fn a_stream_that_no_export_writes_is_refused_and_writes_nowhere() {
    use FileKind::*;
    let (_here, there) = pair();
    let canaries = there.outside.mkdir("canaries");
    there.tree.symlink("out", &canaries);
    fill(&there.tree, &["sealed/old"]);
    let policy = ["--hide", "*.pem", "--read-only", "sealed", "branch", "import", "b"];
    let (absolute, id) = (path_str(canaries.path("x")), "1".repeat(40));
    let sized = |numbers: Vec<u8>| [added("x", File, 0o644, ""), numbers].concat();
    let old = field(3, state(File, 0o644, [7; 32]));
    let wrong_hash = record(1, &[field(1, "a"), old, field(4, state(File, 0o644, "")), number(5, 1)]);
    let too_large = there.limit("branch_stream_bytes") as u64 + 1;
    let malformed = [
        (file("../canaries/x"), "not a plain path"),
        (file(&absolute), "not a plain path"),
        (file("dir/../../canaries/x"), "not a plain path"),
        (file("./x"), "not a plain path"),
        (file("dir//x"), "not a plain path"),
        (file(""), "not a plain path"),
        (file(&format!("{}/x", path_str(&there.home).replace('/', "\0"))), "not a plain path"),
        (file(&format!(".execd-{}", "0".repeat(24))), "not a plain path"),
        (file(&"long/".repeat(1000)), "not a plain path"),
        (in_home("../canaries/x"), "not a plain path"),
        (in_home(".gitconfig"), "never crosses"),
        ([file("x"), file("x")].concat(), "twice"),
        ([added("link", Symlink, 0o777, &path_str(&canaries)), file("link/x")].concat(), "no directory"),
        (added("link", Symlink, 0o777, ""), "no valid target"),
        (added("device", Device, 0o666, ""), "a device"),
        ([added("x", File, 0o4755, ""), contents("x")].concat(), "set-id"),
        (added("x", Directory, 0o2755, ""), "set-id"),
        (numbers(&[u64::MAX]), "too long"),
        (record(9, &[]), "no known kind"),
        (record(3, &[]), "goes on after"),
        (sized(numbers(&[too_large, too_large])), "too large"),
        (sized(numbers(&[2 * BLOCK, 1])), "out of place"),
        (sized(numbers(&[2 * BLOCK, 3 * BLOCK])), "out of place"),
        (sized(numbers(&[2 * BLOCK, BLOCK])), "ends before"),
        ([wrong_hash, contents("new"), contents("old")].concat(), "wrong hash"),
        (bundle(".git", "refs/heads/../../hooks/x", &id, "", b""), "a ref that"),
        (bundle(".git", "config", &id, "", b""), "a ref that"),
        (bundle(".git", "refs/replace/x", &id, "", b""), "a ref that"),
        (bundle(".git", "refs/heads/x", "--all", "", b""), "a ref that"),
        (bundle("dir", "refs/heads/x", &id, "", b""), "a ref that"),
        (bundle(".git", "refs/heads/x", &id, "", b""), "lack some of their objects"),
        (bundle(".git", "refs/heads/x", &id, "", &[7; 64]), "git failed"),
        (bundle(".git", "refs/heads/x", "", "junk", b""), "index cannot be read"),
    ];
    let denied = [
        (file("key.pem"), "hides"),
        (file("sealed/new"), "read-only"),
        (file(".git/hooks/pre-commit"), "hooks are read-only"),
        (file(".git/config"), "git's own files"),
        (file(".git/commondir"), "git's own files"),
        (file(".git/refs/heads/x"), "git's own files"),
        (file(".git/objects/info/alternates"), "git's own files"),
        (file(&format!(".git/objects/11/{}", &id[2..])), "git's own files"),
        (file("dir/.git"), "git's own files"),
        ([added(".git", Directory, 0o755, ""), file(".git/commondir")].concat(), "git's own files"),
    ];
    let conflicts =
        [(file("out/x"), "out"), (bundle("dir/.git", "refs/heads/x", &id, "", b""), "no repository")];
    there.execctl(&[&policy[..4], &["run", "true"]].concat()).ok();
    let before = there.tree.snapshot();
    for (code, cases) in [("invalid_request", &malformed[..]), ("denied", &denied), ("conflict", &conflicts)]
    {
        for (records, why) in cases {
            let stream = stream(&[file("first"), records.clone()]);
            assert_has(there.execctl_with(stream, &policy).refused(code), &[why]);
        }
    }
    assert_has(
        there.execctl_with(with_checksum(&file("x")), &policy).refused("invalid_request"),
        &["ends before"],
    );
    assert_eq!((there.tree.snapshot(), canaries.snapshot().len()), (before, 0));
    assert_nothing_is_left(&there);
    assert_eq!(there.execctl_with(stream(&[file("first")]), &policy).ok(), "imported b: 1 path\n");
}

#[test]
fn what_a_stream_holds_is_named_whatever_it_says() {
    let (_here, there) = pair();
    let claim = field(1, [number(1, 99), field(2, [field(1, "\x1b[2J"), number(2, 99)].concat())].concat());
    let stream = with_checksum(&[file(".env"), in_home(".bashrc"), record(3, &[claim])].concat());
    let imported = import(&there, &stream);
    assert_has(&imported.stderr, &["included: A .env: ignored", "/.bashrc: in the home", "left out: "]);
    assert!(!imported.stderr.contains('\x1b'));
    there.execctl_with(stream, &["--json", "branch", "import", "c"]).json();
}

fn chunk(offset: u64, data: &[u8]) -> ImportChunk {
    ImportChunk { name: "b".into(), offset, data: data.to_vec().into() }
}

#[test]
fn a_stream_lasts_as_long_as_its_connection_and_comes_in_order() {
    let (host, wire) = Served::ready();
    let unnamed = || {
        let open = fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().flatten();
        open.filter_map(|it| it.path().read_link().ok())
            .filter(|it| path_str(it).contains("/workspaces/#"))
            .count()
    };
    let whole = stream(&[file("x")]);
    let checksum = whole[whole.len() - 32..].to_vec().into();
    let import = ImportBranch { name: "b".into(), pinned: false, checksum };

    let leaving = host.connect().to("w");
    leaving.call(chunk(0, &whole)).unwrap();
    refused(wire.call(import.clone()), Code::NotFound);
    assert_eq!(unnamed(), 1);
    drop(leaving);
    eventually("the stream is gone", || unnamed() == 0);

    wire.call(chunk(0, &whole[..10])).unwrap();
    refused(wire.call(chunk(11, &whole[11..])), Code::InvalidRequest);
    refused(wire.call(chunk(10, &whole[10..])), Code::NotFound);
    wire.call(chunk(0, &whole)).unwrap();
    refused(wire.call(ImportBranch { checksum: vec![0; 32].into(), ..import.clone() }), Code::InvalidRequest);
    wire.call(chunk(0, &whole[..10])).unwrap();
    wire.call(chunk(10, &whole[10..])).unwrap();
    assert_eq!(wire.call(import).unwrap().manifest.unwrap().paths, 1);
    eventually("the stream is gone", || unnamed() == 0);
}

#[test]
fn an_agent_may_do_neither() {
    let (_host, wire) = Served::ready();
    wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
    wire.call(Narrow { name: "w".into() }).unwrap();
    refused(wire.call(ExportBranch { name: "b".into(), ..ExportBranch::default() }), Code::Denied);
    refused(wire.call(chunk(0, b"x")), Code::Denied);
    refused(wire.call(ImportBranch { name: "c".into(), ..ImportBranch::default() }), Code::Denied);
}

#[test]
fn a_host_that_dies_midway_leaves_no_branch_and_the_id_free() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies on request");
    let (_here, there) = pair();
    let send = || there.execctl_with(stream(&[file("x")]), &["--id", "x", "branch", "import", "b"]);
    let _host = Host::dying_at(&there, "import:applied");
    assert_has(send().refused("not_found"), &["Send the stream again"]);
    assert_nothing_is_left(&there);
    assert_eq!(send().ok(), "imported b: 1 path\n");
}
