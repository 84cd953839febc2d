//! When the file system says no: a clear error, the old tree, and a free id.

use super::*;

/// execd in a private mount namespace that `script` has prepared.
fn with_mounts(sandbox: &Sandbox, script: &str) -> Option<Lone<Wire>> {
    if !sandbox.outside.succeeds("unshare -Urm mount -t tmpfs none work") {
        skip("no private mount namespace can be made here");
        return None;
    }
    sandbox.outside.mkdir("state");
    Some(under(sandbox, &["unshare", "-Urm", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"]))
}

fn upload(execd: &Lone<Wire>, data: &[u8]) -> Result<Option<Content>> {
    let handle = fresh_id();
    for (index, chunk) in data.chunks(MAX_PAYLOAD).enumerate() {
        let (offset, data) = ((index * MAX_PAYLOAD) as u64, chunk.to_vec().into());
        execd.call(Upload { handle: handle.clone(), offset, data, discard: false })?;
    }
    Ok(Some(Content { source: Some(Source::Upload(Uploaded { handle, hash: hash(data) })) }))
}

#[test]
fn a_full_disk_keeps_the_old_tree() {
    let sandbox = Sandbox::new(None);
    let Some(execd) = with_mounts(&sandbox, "mount -t tmpfs -o size=64k none work") else { return };
    execd.call(write("a", "old")).unwrap();
    for path in ["a", "new/b"] {
        assert!(
            refused(execd.call(write(path, noise(100_000))), Code::Io).message.contains("the disk is full")
        );
    }
    assert_eq!(execd.call(read("a")).unwrap().data, "old");
    // The root of a tmpfs has a size for each entry, staged or not, and the space must be free again.
    let size = execd.call(stat(".")).unwrap().size;
    execd.call(write("a", noise(50_000))).unwrap();
    execd.call(write("b", "")).unwrap();
    assert_eq!(execd.call(stat(".")).unwrap().size * 3, size * 4);
    assert!(refused(upload(&execd, &noise(300_000)), Code::Io).message.contains("the disk is full"));
}

#[test]
fn a_file_can_be_removed_from_a_full_disk() {
    let sandbox = Sandbox::new(None);
    let script = "mount -t tmpfs -o size=64k none work; head -c 64k /dev/zero >work/big";
    let Some(execd) = with_mounts(&sandbox, script) else { return };
    execd.call(remove("big")).unwrap();
    execd.call(write("a", noise(50_000))).unwrap();
}

#[test]
fn a_full_state_directory_stops_changes_before_they_start() {
    let sandbox = Sandbox::new(None);
    let Some(execd) = with_mounts(&sandbox, "mount -t tmpfs -o size=8k none state") else { return };
    let written = (0..1000).take_while(|n| execd.call(write("a", n.to_string())).is_ok()).last().unwrap();
    assert!(refused(execd.call(write("a", "more")), Code::Io).message.contains("state directory"));
    assert_eq!((sandbox.tree.read("a"), sandbox.tree.snapshot().len()), (written.to_string(), 1));
}

#[test]
fn mounts_inside_the_workspace_give_clear_errors() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write_each(&["a", ".git/config", ".git/hooks/hook", "outer/inner/f", "outer/g"], "old");
    let old = sandbox.tree.snapshot();
    let script = "for it in .git outer/inner; do mount --bind work/$it work/$it; done
        for it in config hooks; do mount --bind -o ro work/.git/$it work/.git/$it; done";
    let Some(execd) = with_mounts(&sandbox, script) else { return };
    assert!(refused(execd.call(write(".git/hooks/new", "")), Code::Denied).message.contains("read-only"));
    assert!(refused(execd.call(remove(".git/hooks/hook")), Code::Denied).message.contains("read-only"));
    assert!(refused(execd.call(write(".git/config", "")), Code::Denied).message.contains("mount point"));
    assert!(refused(execd.call(rename(".git", "moved")), Code::Denied).message.contains("mount point"));
    assert!(refused(execd.call(remove_all("outer")), Code::Denied).message.contains("outer/inner"));
    refused(execd.call(remove_all(".git")), Code::Denied);
    assert!(
        refused(execd.call(rename("a", ".git/new/a")), Code::Unsupported).message.contains("cross a mount")
    );
    assert_eq!(sandbox.tree.snapshot(), old);

    let data = noise(300_000);
    execd.call(Write { content: upload(&execd, &data).unwrap(), ..write(".git/large", "") }).unwrap();
    assert!(fs::read(sandbox.tree.path(".git/large")).unwrap() == data);
}

#[test]
fn a_read_only_directory_keeps_the_old_tree() {
    let sandbox = Sandbox::new(is_root().then_some(ORDINARY));
    sandbox.tree.write_each(&["a", "top/b", "top/closed/c"], "old");
    sandbox.tree.chmod("top/closed", 0o555);
    let (old, execd) = (sandbox.tree.snapshot(), journalled(&sandbox));
    let actions: [Action; 7] = [
        write("top/closed/c", "new").into(),
        write("top/closed/new/d", "new").into(),
        mkdir("top/closed/new").into(),
        remove("top/closed/c").into(),
        remove_all("top").into(),
        rename("top/closed/c", "made/on/the/way").into(),
        overwrite("a", "top/closed/c").into(),
    ];
    for action in actions {
        let reply = execd.try_send("same id", action).unwrap();
        assert!(reply.error().unwrap().is(Code::Denied), "{reply:?}");
        assert_eq!(sandbox.tree.snapshot(), old);
    }
}

#[test]
fn thousands_of_files_change_at_once_with_few_descriptors() {
    let sandbox = Sandbox::new(None);
    let execd = under(&sandbox, &["sh", "-c", r#"ulimit -n 64; exec "$@""#, "sh"]);
    let file = |n| format!("--- /dev/null\n+++ b/top/{}/{n}\n@@ -0,0 +1 @@\n+{n}\n", n % 500);
    let patch: String = (0..2000).map(file).collect();
    execd.call(Patch { content: upload(&execd, patch.as_bytes()).unwrap(), ..Patch::default() }).unwrap();
    execd.call(write(&format!("top/{}f", "d/".repeat(200)), "deep")).unwrap();
    assert_eq!(sandbox.tree.read("top/499/1999"), "1999\n");
    assert_eq!(execd.call(remove_all("top")).unwrap().entries, 1 + 500 + 2000 + 201);
    assert!(sandbox.tree.snapshot().is_empty());
}
