"""rollouts.py COUNT: tasks of one second in forks of a checkpoint, beside the same tasks on Ray alone."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import execd
from execd.integrations.ray import Checkpoint

NODES, SLOTS_EACH, FILES = 3, 2, 1000
SLOTS = NODES * SLOTS_EACH
TASK = "echo $$ > result; exec sleep 1"


def row(what: str, result: str) -> None:
    print(f"  {what:<44} {result}", flush=True)


def start_cluster(scratch: Path) -> Cluster:
    cluster = Cluster()
    for node in range(NODES):
        os.environ["EXECD_STATE_DIR"] = str(scratch / f"state{node}")
        cluster.add_node(num_cpus=SLOTS_EACH, node_ip_address="127.0.0.1", include_dashboard=False)
    del os.environ["EXECD_STATE_DIR"]
    ray.init(cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
    return cluster


def prepare() -> execd.Branch:
    for n in range(FILES):
        Path(f"src/{n // 20}").mkdir(parents=True, exist_ok=True)
        Path(f"src/{n // 20}/{n}").write_text(f"{n}\n")
    subprocess.run("git init -q && git add . && git commit -qm start", shell=True, check=True)
    branch = execd.open().branch()
    branch.write("prepared", "yes")
    return branch


@ray.remote
def bare(scratch: Path) -> None:
    subprocess.run(TASK, shell=True, cwd=scratch, check=True)


def rollout(fork: execd.Branch, _: int) -> int:
    result = fork.run(TASK)
    assert result.ok
    return result.proto.ending.wall_us


def main(count: int, scratch: Path) -> None:
    branch, cluster, rounds = prepare(), start_cluster(scratch), math.ceil(count / SLOTS)
    # The first pass starts the workers.
    for tasks in (2 * SLOTS, count):
        began = time.monotonic()
        ray.get([bare.remote(scratch) for _ in range(tasks)])
        floor = time.monotonic() - began
    row(f"{count} tasks on Ray alone, {SLOTS} at a time", f"{floor:.1f} s")

    began = time.monotonic()
    with Checkpoint(branch) as ready:
        ready.map(lambda *_: time.sleep(1), range(SLOTS), scheduling_strategy="SPREAD")
        row("pack the checkpoint, and send it to each node", f"{time.monotonic() - began - 1:.1f} s")
        began = time.monotonic()
        commands = ready.map(rollout, range(count))
        took = time.monotonic() - began
    row("the same tasks, each in a fork", f"{took:.1f} s")
    row("  their commands", f"{statistics.median(commands) / 1000:.0f} ms each")
    row("  execd's share", f"{1 - floor / took:.1%}, {(took - floor) / rounds * 1000:.0f} ms of each")
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(tempfile.mkdtemp()))
