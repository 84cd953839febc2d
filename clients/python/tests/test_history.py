from conftest import refused

from execd import v1


def test_steps_are_listed_shown_rewound_and_purged(workspace, tree):
    refused("unsupported", workspace.history)
    workspace.set_history()
    workspace.write("a", "kept\n")
    assert workspace.checkpoint() == "c1"
    workspace.run("seq 100000 > a; echo made up > key", id="spoil")
    [step] = workspace.history(limit=1).steps
    assert (step.id, [it.path for it in step.changes.entries]) == ("spoil", ["a", "key"])
    assert b"+99999\n+100000\n" in workspace.step_diff("spoil").patch
    assert [it.added for it in workspace.step_diff("spoil", stat=True).files] == [100000, 1]

    assert workspace.drop_history(tree / "key").steps == 1
    assert workspace.rewind("c1", dry_run=True).changes.total == 1 and workspace.read("a") != b"kept\n"
    workspace.rewind("c1", id="back")
    assert workspace.read("a") == b"kept\n"
    workspace.rewind("back", before=True)
    assert workspace.read("a").endswith(b"\n100000\n")
    workspace.delete_checkpoint("c1")
    refused("not_found", workspace.rewind, "c1")


def test_a_fork_starts_at_a_point_of_its_own_parent(workspace):
    parent = workspace.branch("parent")
    parent.write("a", "then")
    point = parent.checkpoint()
    parent.write("a", "now")
    small = v1.Limits(tmp_bytes=1 << 20)
    forks = [
        parent.fork("then", point),
        parent.fork(limits=small),
        workspace.branch(from_="parent", point=point),
    ]
    assert [it.read("a") for it in forks] == [b"then", b"now", b"then"]
    assert [it.run("head -c 2M /dev/zero > /tmp/f").ok for it in forks] == [True, False, True]
    assert forks[0].show().forked_from == "parent@c1"
    parent.abort()
    workspace.branch("parent")
    refused("stale_workspace", parent.fork)


def test_each_file_of_an_uploaded_tree_is_its_own_step(workspace, tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for n in range(12):
        (source / str(n)).write_text(str(n))
    workspace.set_history()
    workspace.upload(source, "tree")
    writes = [it for it in workspace.history(limit=100).steps if it.action == "write"]
    assert len(writes) == 12
    assert all([it.path for it in step.changes.entries] == [step.subject] for step in writes)
