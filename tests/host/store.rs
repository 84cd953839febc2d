//! A store that cannot be used is named and left as it is.

use super::*;

/// Spoils the store of a stopped host, and requires that no host starts on it until it is put back.
fn is_refused(code: &str, why: &str, spoil: impl Fn(&Served)) {
    let mut host = Served::new();
    host.with_workspace().call_as("it", write("file", "")).unwrap();
    host.terminate();
    let good = fs::read(host.store()).unwrap();
    spoil(&host);
    let spoilt = fs::read(host.store()).unwrap();
    // In the foreground, and on demand.
    for args in [&["serve"][..], &["run", "--", "true"]] {
        let said = host.cannot_serve(args, code);
        assert_has(&said, &[host.store().to_str().unwrap(), why]);
        assert!(fs::read(host.store()).unwrap() == spoilt);
    }
    fs::write(host.store(), good).unwrap();
    host.start();
    assert!(host.connect().to("w").call_as("it", write("file", "")).unwrap().replayed);
}

fn rewrite(change: fn(&mut Vec<u8>)) -> impl Fn(&Served) {
    move |host| {
        let mut bytes = fs::read(host.store()).unwrap();
        change(&mut bytes);
        fs::write(host.store(), bytes).unwrap();
    }
}

#[test]
fn a_newer_store_is_refused() {
    is_refused("unsupported", "newer", |host| host.tamper("PRAGMA user_version = 999"));
}

#[test]
fn a_damaged_store_is_refused() {
    is_refused("io", "damaged", rewrite(Vec::clear));
    is_refused("io", "damaged", rewrite(|bytes| bytes[..100].fill(b'x')));
    is_refused("io", "damaged", rewrite(|bytes| bytes.truncate(bytes.len() / 2)));
    is_refused(
        "io",
        "damaged",
        rewrite(|bytes| bytes.rchunks_mut(4096).take(4).for_each(|it| it.fill(0xff))),
    );
}

#[test]
fn a_database_that_is_no_store_is_refused() {
    is_refused("io", "damaged", |host| host.tamper("DROP TABLE host"));
}

#[test]
fn a_log_without_its_store_is_not_thrown_away() {
    let mut host = Served::new();
    host.with_workspace();
    host.kill();
    let log = host.state().join("store.db-wal");
    let before = fs::read(&log).unwrap();
    fs::remove_file(host.store()).unwrap();
    assert!(host.cannot_serve(&["serve"], "io").contains("store.db"));
    assert!(!host.store().exists() && fs::read(log).unwrap() == before);
}

#[test]
fn a_state_directory_that_others_can_write_is_refused() {
    let host = Served::unstarted(None);
    host.home.mkdir(host.state()).chmod("", 0o777);
    assert!(host.cannot_serve(&["serve"], "io").contains("another user"));
    assert!(!host.store().exists());
}

#[test]
fn a_store_of_the_first_format_keeps_its_workspaces_ids_and_record() {
    let mut host = Served::unstarted(None);
    let (data, uid) = (host.outside.mkdir("data"), rustix::process::geteuid().as_raw());
    host.home.mkdir(host.state());
    let dump = include_str!("store-v1.sql").replace("@TOP@", &path_str(&host.outside));
    host.tamper(&dump.replace("@UID@", &uid.to_string()));
    host.start();

    let wire = host.connect().to("w");
    let workspace = wire.await_phase(Phase::Running);
    let allow_read = [path_str(&data), path_str(&host.outside) + "/given"].into();
    assert!(dump.contains(&workspace.incarnation));
    assert_eq!(workspace.policy, Some(Policy { allow_read, ..Policy::default() }));
    let grants = wire.call(ListGrants::default()).unwrap().grants;
    let grants: Vec<_> = grants.iter().map(|it| (&*it.request, it.state())).collect();
    assert_eq!(grants, [("allowed", GrantState::Allowed), ("pending", GrantState::Pending)]);
    assert!(wire.call_as("write", write("file", "first")).unwrap().replayed);
    let ran = wire.call_as("run", sh("echo >> runs; echo out")).unwrap();
    assert_eq!((ran.replayed, text(&ran.result, false)), (true, "out\n".into()));
    in_doubt(wire.call_as("cut", sh("touch started; sleep 600")), Code::OutcomeUnknown);
    assert!(host.tree.snapshot().is_empty());
    assert!(wire.call_as("unmake", destroy("gone")).unwrap().replayed);
    refused(wire.call(show("gone")), Code::Destroyed);
    assert_eq!(wire.call(ListBranches::default()).unwrap().branches[0].name, "b");

    wire.call_as("new", write("file", "")).unwrap();
    let ids: Vec<_> = wire
        .log()
        .into_iter()
        .filter(|it| !["create", "grant"].contains(&&*it.action))
        .map(|it| it.id)
        .collect();
    assert_eq!(ids, ["unmake", "write", "run", "branch", "allowed", "yes", "pending", "cut", "new"]);
}
