import io
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import refused

import execd
from execd import v1


def test_a_branch_is_read_committed_and_undone(workspace, tree):
    with workspace.branch() as branch:
        branch.run("seq 100000 > a")
        seen = branch.changes()
        assert [it.path for it in seen.changes] == ["a"] and not (tree / "a").exists()
        assert branch.diff().endswith(b"+99999\n+100000\n")
        branch.run("mkdir empty")
        stat = branch.diff_stat()
        assert [(it.path, it.added) for it in stat.files] == [("a", 100000)]
        assert [it.change.path for it in stat.left_out] == ["empty"]
        branch.write("b", "unseen")
        refused("conflict", branch.commit, digest=seen.digest)
        for none in [[], iter([]), "a"]:
            with pytest.raises(ValueError, match="paths"):
                branch.commit(paths=none)
        branch.commit(paths=["a"])
    assert [it.name for it in tree.iterdir()] == ["a"]
    branch.undo()
    assert not (tree / "a").exists()


def test_an_undo_is_of_its_own_branch_and_follows_it_to_a_new_name(workspace, tree):
    old = workspace.branch("b")
    old.write("old", "")
    old.commit()
    new = workspace.branch("b")
    new.write("new", "")
    assert (old.undo().reopened, old.name, list(tree.iterdir())) == ("b.1", "b.1", [])
    assert [[it.path for it in branch.changes().changes] for branch in (old, new)] == [["old"], ["new"]]


def test_a_branch_is_pinned_or_behind_until_it_is_updated_and_lands_as_a_git_branch(workspace, tree):
    git = "git -c user.name=N -c user.email=n@example.com"

    def as_owner(line):
        return subprocess.run(line, shell=True, cwd=tree, check=True, capture_output=True, text=True).stdout

    as_owner(f"git init -q; {git} commit -qm first --allow-empty")
    pinned, following = workspace.branch(pinned=True), workspace.branch()
    assert following.run(f"touch ours; git add ours; {git} commit -qm ours").behind == ""
    as_owner(f"touch theirs; git add theirs; {git} commit -qm theirs")
    assert following.run("true").behind == following.show().behind != ""
    assert pinned.show().pinned and pinned.run("ls").text == ""
    assert pinned.update().updated > 0 and pinned.run("ls").text == "theirs\n"
    with pytest.raises(ValueError, match="as_git_branch"):
        following.commit(as_git_branch="")
    assert following.commit(as_git_branch="topic").git_commit == as_owner("git rev-parse topic").strip()
    assert not (tree / "ours").exists()


def test_leaving_a_context_keeps_an_undecided_branch(tree):
    with execd.open(tree) as workspace, workspace.branch("calm") as branch:
        branch.write("a", "1")
    with pytest.raises(KeyError), execd.open(tree) as workspace, workspace.branch("raised") as branch:
        branch.write("a", "2")
        raise KeyError
    with execd.open(tree) as workspace:
        assert [it.name for it in workspace.branches()] == ["calm", "raised"] and not (tree / "a").exists()
        workspace.open_branch("calm").abort()
        workspace.open_branch("raised").commit()
    assert (tree / "a").read_text() == "2"


def test_a_held_run_follows_its_plan(workspace, tree):
    for line, plan, state in [
        ("touch a", {}, v1.BRANCH_STATE_COMMITTED),
        ("touch b; false", {}, v1.BRANCH_STATE_ABORTED),
        ("touch c", {"on_success": "abort"}, v1.BRANCH_STATE_ABORTED),
        ("touch d", {"on_success": "keep", "name": "later"}, v1.BRANCH_STATE_OPEN),
    ]:
        for replayed in [False, True]:
            result = workspace.run_held(line, id=line, **plan)
            assert (result.proto.branch.state, result.replayed) == (state, replayed)
            assert [it.path for it in result.proto.changes.changes] == [line[6]]
    assert [it.name for it in tree.iterdir()] == ["a"]
    refused("id_conflict", workspace.run, "touch a", id="touch a")


def test_a_refused_commit_is_not_ok_and_keeps_the_branch(workspace, tree):
    result = workspace.run_held("touch .envrc", id="s")
    assert (result.exit_code, result.ok, result.proto.not_committed.code) == (0, False, "sensitive")
    assert workspace.run_held("touch .envrc", id="s", allow_sensitive=True).ok and (tree / ".envrc").exists()


def test_a_refused_run_leaves_no_branch_and_its_id_is_free(workspace, tree):
    refused("not_found", workspace.run_held, "echo x >> runs", cwd="sub", id="r")
    assert not workspace.branches()
    workspace.mkdir("sub")
    assert workspace.run_held("echo x >> runs", cwd="sub", id="r").ok
    assert (tree / "sub/runs").read_text() == "x\n"


def test_execctl_replays_a_held_run(workspace, tree):
    argv = ["sh", "-c", "echo x >> runs"]
    workspace.run_held(argv, id="r")
    subprocess.run(["execctl", "-C", tree, "--id", "r", "run", "--atomic", "--", *argv], check=True)
    assert (tree / "runs").read_text() == "x\n"


def test_a_grant_is_asked_for_answered_and_revoked(host, workspace, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/f").write_text("shown")
    wanted, look = v1.Policy(allow_read=[str(tmp_path / "data")]), ["cat", tmp_path / "data/f"]
    workspace.narrow()
    requests = host.requests()
    with ThreadPoolExecutor() as pool:
        for answer, state in [(host.deny, v1.GRANT_STATE_DENIED), (host.allow, v1.GRANT_STATE_ALLOWED)]:
            assert not workspace.run(look).ok
            asked = pool.submit(workspace.request_grant, wanted, "to look")
            request = next(requests)
            answer(request, note="so")
            assert (request.why, asked.result().state, asked.result().note) == ("to look", state, "so")
    assert workspace.run(look).text == "shown"
    [grant] = host.grants()
    host.revoke(grant)
    assert not workspace.run(look).ok


def test_a_held_run_with_wrong_arguments_leaves_no_branch(workspace):
    with pytest.raises(TypeError):
        workspace.run_held("true", timeuot=1)
    with pytest.raises(ValueError, match="keep"):
        workspace.run_held("true", on_success="defer")
    assert workspace.branches(all=True) == []


def test_a_branch_is_carried_to_another_checkout(workspace, tmp_path):
    branch, stream = workspace.branch(), io.BytesIO()
    branch.run("seq 100000 > a; echo note > ~/note")
    manifest = branch.export(stream)
    assert manifest.paths == 1 and [it.change.path[-5:] for it in manifest.left_out] == ["/note"]
    assert branch.call(v1.ExportBranch(name=branch.name)).data == stream.getvalue()
    (tmp_path / "other").mkdir()
    with execd.open(tmp_path / "other") as other:
        refused("invalid_request", other.import_branch, "b", io.BytesIO(stream.getvalue()[:-1]))
        assert other.import_branch("b", io.BytesIO(stream.getvalue())).manifest.paths == 1
        assert other.open_branch("b").diff() == branch.diff()
