import os
import re
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from conftest import eventually, refused, socket_at

import execd
from execd import v1


def test_the_users_own_host_is_shared_with_execctl(tree, monkeypatch, tmp_path):
    monkeypatch.setenv("EXECD_STATE_DIR", str(tmp_path / ("long" * 30)))
    with execd.open(tree) as workspace, workspace.start(["sleep", "600"]) as process:
        assert process.id in subprocess.check_output(["execctl", "-C", tree, "ps"], text=True)


def test_a_host_that_cannot_be_had_says_why(tmp_path, monkeypatch):
    assert "execctl serve" in refused("disconnected", execd.connect, socket=tmp_path / "none").next
    assert "Install" in refused("not_found", execd.connect, execctl=tmp_path / "none").next
    assert "`false execctl stdio`" in refused("disconnected", execd.connect, via="false").message
    assert "echoes" in refused("disconnected", execd.connect, via="cat #").message
    refused("disconnected", execd.connect, via="yes")
    refused("invalid_request", execd.connect, via="")
    tmp_path.chmod(0o777)
    monkeypatch.setenv("EXECD_STATE_DIR", str(tmp_path))
    assert "another user" in refused("io", execd.connect).message


def test_the_host_is_told_of_toolchains_and_not_of_secrets(relay, tree, monkeypatch):
    source = Path(os.environ.get("TOOLCHAINS_RS") or Path(__file__).parents[3] / "policy/src/toolchains.rs")
    known = set(re.findall(r'"([A-Z][A-Z_]+)"', source.read_text())) - {"HOME", "PATH", "PROGRAMS"}
    for name in [*known, "API_TOKEN"]:
        monkeypatch.setenv(name, "unset")
    execd.open(tree, socket=relay.path).close()
    sent = set(relay.requests[1].open.caller.env)
    assert "CARGO_HOME" in known and known <= sent and "API_TOKEN" not in sent


@pytest.mark.parametrize("lost", ["open", "upload", "write", "output", "input", "exec", "read"])
def test_a_lost_reply_is_asked_for_again_under_its_id(relay, tree, lost):
    data, relay.lose = bytes(range(256)) * 8000, lost
    with execd.open(tree, socket=relay.path) as workspace:
        assert workspace.write("a", data, only_if=v1.Precondition(absent=True)).created
        assert workspace.run("echo x >> runs; cat", stdin=data).stdout == data
        assert workspace.read("a") == data
    assert relay.lose is None and (tree / "runs").read_text() == "x\n"


def test_giving_up_says_what_is_known(relay, tree):
    with execd.open(tree, socket=relay.path, reconnect_for=0) as workspace:
        relay.lose = "mkdir"
        error = refused("disconnected", workspace.mkdir, "a")
        assert (error.effect, error.retry) == ("unknown", "later")
        assert workspace.reply(v1.Mkdir(path="a"), id=error.id).replayed
    assert refused("disconnected", workspace.mkdir, "b").effect == "none"


@pytest.mark.parametrize("lost", ["narrow", "mkdir"])
def test_a_narrowed_client_never_comes_back_wider(relay, tree, lost):
    with execd.connect(socket=relay.path) as host:
        workspace, relay.lose = host.open(tree), lost
        workspace.narrow()
        workspace.mkdir("a")
        assert relay.lose is None
        refused("denied", host.workspaces)
        relay.cut()
        refused("denied", workspace.branch().commit)


def test_a_narrow_that_failed_gains_no_workspace_later(relay, host, tree):
    with execd.connect(socket=relay.path) as agent:
        refused("not_found", agent.call, v1.Narrow(name="w"))
        host.create("w", tree)
        relay.cut()
        refused("denied", agent.call, v1.Mkdir(path="a"))
        refused("denied", agent.workspaces)


def test_a_narrowed_client_gains_no_later_workspace_of_its_name(relay, host, tree):
    host.create("w", tree)
    with execd.connect(socket=relay.path) as agent:
        agent.workspace("w").narrow()
        host.call(v1.Destroy(name="w"))
        host.create("w", tree)
        relay.cut()
        refused("denied", agent.call, v1.Mkdir(path="a"))


def test_nothing_runs_under_a_policy_that_took_over_meanwhile(relay, host, tree):
    def take_over():
        try:
            return host.open(tree, policy=v1.Policy(writable_git_config=True))
        except execd.Error as error:
            assert error.code == "busy"

    with execd.open(tree, socket=relay.path, policy=v1.Policy()) as workspace:
        relay.cut()
        eventually(take_over)
        refused("busy", workspace.mkdir, "a")
    assert not (tree / "a").exists()


def test_a_killed_host_is_started_again_and_runs_nothing_twice(workspace, tree, home):
    with socket_at(home / ".local/state/execd/host.sock", socket.socket.connect) as probe:
        pid = struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    with workspace.start("echo x >> runs; echo up; sleep 600") as process:
        process.wait_for("up")
        os.kill(pid, signal.SIGKILL)
        assert refused("outcome_unknown", process.wait).effect == "unknown"
    assert workspace.read("runs") == b"x\n"


def test_via_survives_a_cut_in_the_middle_of_a_command(tree, tmp_path):
    carrier = tmp_path / "carrier"
    carrier.write_text(f'echo $$ >> {tmp_path}/pids; echo Welcome; cd {tmp_path}; exec "$@"')
    with execd.open("work", via=["sh", str(carrier)]) as workspace:
        process = workspace.start("echo x >> runs; seq 400000", cancel_on_disconnect=True)
        first = next(iter(process)).data
        os.kill(int((tmp_path / "pids").read_text()), signal.SIGKILL)
        assert first + process.wait().stdout == subprocess.check_output(["seq", "400000"])
    assert (tree / "runs").read_text() == "x\n" and len((tmp_path / "pids").read_text().split()) == 2


def test_a_fork_is_told_to_connect_again(workspace, tree):
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(RuntimeError):
                workspace.mkdir("parent's")
            execd.open(tree).mkdir("own")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [entry.path for entry in workspace.ls().entries] == ["own"]
