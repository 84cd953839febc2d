"""Three nodes on this machine, each with its own state directory. The driver has a fourth."""

import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

import execd
from execd.integrations.ray import Checkpoint

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def cluster(host):
    assert [name for _, name in socket.if_nameindex() if name == "lo" or is_up(name)] == ["lo"]
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    cluster, states = Cluster(), {}
    # A socket needs a short path.
    scratch = Path(tempfile.mkdtemp())
    for n in range(3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EXECD_STATE_DIR", str(scratch / f"state{n}"))
            node = cluster.add_node(
                num_cpus=1,
                node_ip_address="127.0.0.1",
                object_store_memory=100 << 20,
                include_dashboard=False,
            )
        states[node.node_id] = node, scratch / f"state{n}"
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    cluster.states = states
    yield cluster
    ray.shutdown()
    cluster.shutdown()
    for _, state in states.values():
        subprocess.run(["execctl", "shutdown"], env=os.environ | {"EXECD_STATE_DIR": str(state)})


def is_up(interface):
    return b"UP" in subprocess.check_output(["ip", "link", "show", interface])


def here():
    return ray.get_runtime_context().get_node_id()


def on(cluster, node):
    return execd.connect(socket=cluster.states[node][1] / "host.sock")


@pytest.fixture
def prepared(host, tmp_path):
    """Its commands can append to `shared`, which shows what ran, on whichever node."""
    work, shared = tmp_path / "work", tmp_path / "shared"
    work.mkdir(), shared.mkdir()
    setup = "git init -q; echo built > .gitignore; touch old gone; git add .; git commit -qm 1"
    subprocess.run(["sh", "-ec", setup], cwd=work, check=True)
    policy = execd.v1.Policy(allow_write=[str(shared)], hide=[".env"])
    (work / ".env").write_text("made up")
    branch = host.open(work, policy=policy).branch()
    prepare = """set -e; echo new > old; git rm -q gone; git commit -qam 2; echo dirty >> old
        mkdir built; touch -d @5 built/a; ln -s /bin/sh built/sh; echo tool > ~/tool
        git init -q vendored; git -C vendored commit -q --allow-empty -m 0"""
    assert branch.run(prepare).ok
    point = branch.checkpoint()
    branch.write("later", "")
    (work / "owners").touch()
    return branch, point, shared


def test_each_task_has_a_fork_of_the_checkpoint_and_each_node_gets_that_once(cluster, prepared):
    branch, point, shared = prepared
    look = "ls; cat old ~/tool; git log --format=%s; git status -s; stat -c %Y built/a; readlink built/sh"

    def attempt(fork, n):
        seen = fork.run(f"{look}; echo {n} >> old", merge=True).text
        # No task ends until every node has one.
        fork.run(
            f"cd {shared}; touch {here()}; until [ $(ls | wc -l) = 3 ]; do sleep 0.05; done", timeout=120
        )
        assert not os.path.exists(f"{fork.directory}/.env")
        return here(), seen, fork.diff(), fork.name

    with Checkpoint(branch, point) as ready:
        nodes, seen, diffs, forks = zip(
            *ready.map(attempt, range(9), scheduling_strategy="SPREAD"), strict=True
        )
        assert set(seen) == {
            "built\nold\nvendored\nnew\ndirty\ntool\n2\n1\n M old\n?? vendored/\n5\n/bin/sh\n"
        }
        assert all(diff.endswith(b" dirty\n+%d\n" % n) for n, diff in enumerate(diffs))
        assert set(nodes) == set(cluster.states)
        for node in cluster.states:
            with on(cluster, node) as host:
                [workspace] = host.workspaces()
                log = host.call(execd.v1.Log(name=workspace.name))
                assert Counter(it.action for it in log.entries)["import_branch"] == 1
                assert not {it.name for it in host.workspace(workspace.name).branches()} & set(forks)
        results = ready.map(lambda _, n: 1 // n, [0, 1], return_exceptions=True)
        assert isinstance(results[0], ZeroDivisionError) and results[1] == 1
        with pytest.raises(ZeroDivisionError):
            ready.map(lambda _, n: 1 // n, [0, 1])
    assert not os.listdir(Path.home() / ".cache/execd")
    assert [it.name for it in branch.call(execd.v1.ListBranches()).branches] == [branch.name]


def test_a_retry_runs_no_action_twice(cluster, prepared):
    branch, point, shared = prepared

    def attempt(fork, n):
        first = fork.run(f"echo {n} >> {shared}/runs; echo 1 > count").id
        fork.write("count", str(int(fork.read("count")) + 1))
        # The worker dies while this runs, and the retry joins it.
        wait = f"echo {n} >> {shared}/runs; until test -e {shared}/died{n}; do sleep 0.05; done; cat count"
        with fork.start(wait) as process:
            if not (shared / f"died{n}").exists():
                (shared / f"died{n}").write_text(first)
                os.kill(os.getpid(), signal.SIGKILL)
            return process.wait().text, first == (shared / f"died{n}").read_text()

    with Checkpoint(branch, point) as ready:
        # Spreading sends retries to other nodes, from which they must come back.
        assert ready.map(attempt, range(4), scheduling_strategy="SPREAD") == [("2", True)] * 4
    assert sorted((shared / "runs").read_text().split()) == sorted("0123" * 2)


def test_an_image_goes_with_what_was_done_in_it(cluster, host, image):
    workspace = host.create("task", image=image, workdir="/app")
    assert workspace.run("echo 2 > two").ok
    branch = workspace.branch()
    assert branch.run("echo 1 > /usr/local/one; rm /usr/bin/git; ln -sf two link").ok
    line = "echo x >> /usr/local/one; cat /usr/local/one /app/link; command -v git"
    with Checkpoint(branch) as ready:
        assert ready.map(lambda fork, _: fork.run(line).text, range(4)) == ["1\nx\n2\n"] * 4
    workspace.write("/etc/issue", "in place", cell=True)
    with pytest.raises(execd.Error, match="/etc/issue"):
        Checkpoint(branch)


def test_a_checkout_goes_in_an_image_and_no_task_can_commit(cluster, host, image, tmp_path):
    (tmp_path / "file").write_text("mine")
    branch = host.create("checkout", tmp_path, image=image, workdir="/app").branch()
    with Checkpoint(branch) as ready:
        assert ready.map(lambda fork, _: fork.run("cat /app/file").text, [0]) == ["mine"]
        with pytest.raises(execd.Error, match="would not reach your workspace"):
            ready.map(lambda fork, _: fork.commit(), [0])


def test_a_task_whose_node_dies_starts_again_from_the_checkpoint(cluster, prepared):
    branch, point, shared = prepared
    # Neither the head nor the driver's.
    doomed = next(it for it in list(cluster.states)[1:] if it != here())
    os.mkfifo(shared / "midway")

    def attempt(fork, n):
        fork.run("echo step >> old")
        if here() == doomed:
            # Its retry is sent back here, so it is bound to the node by the time that dies.
            if not (shared / "retried").exists():
                (shared / "retried").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            (shared / "midway").write_text(str(n))
            fork.run("sleep 600")
        fork.run(f"until test -e {shared}/killed; do sleep 0.05; done", timeout=120)
        return here(), fork.read_text("old")

    def kill():
        cut_off.append(int((shared / "midway").read_text()))
        node, state = cluster.states[doomed]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
            peer.connect(str(state / "host.sock"))
            pid, _, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        cluster.remove_node(node, allow_graceful=False)
        os.kill(pid, signal.SIGKILL)
        (shared / "killed").touch()

    cut_off = []
    threading.Thread(target=kill, daemon=True).start()
    with Checkpoint(branch, point) as ready:
        nodes, files = zip(*ready.map(attempt, range(6), scheduling_strategy="SPREAD"), strict=True)
    assert cut_off and doomed not in nodes
    assert set(files) == {"new\ndirty\nstep\n"}
