"""Runs a function in forks of one prepared state, on the nodes of a Ray cluster.

Ray places the tasks. The first that comes to a node gives the state to that node's own host.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import ray
from ray.exceptions import NodeDiedError, RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import Branch, Error, Host, Workspace, connect, v1
from .._errors import refusal
from .._ids import fresh_id
from .._thread import begin
from ._carry import READY, pack, unpack
from ._common import remove_tree

T = TypeVar("T")

# The size of each object that holds part of the state.
_PART = 64 << 20
# How many tasks of one map Ray has at once. Each wait looks at them all.
_SUBMITTED = 10_000
# What becomes of a task that is bound to such a node.
_NODE_IS_DEAD = (NodeDiedError, TaskUnschedulableError)


@dataclass(frozen=True)
class _State:
    """What a node needs. Ray moves an object only to a node that asks for it."""

    name: str
    policy: bytes
    tree: list[Any]
    rest: list[Any]


@dataclass(frozen=True)
class _Elsewhere:
    """A retry came to another node than the one that has the task's fork."""

    node: str


class _Attempt(Branch):
    """A task's fork. Its workspace is only the node's copy."""

    def commit(self, *_: object, **__: object) -> NoReturn:
        next = "Return `fork.diff()`, and apply the one that you choose with `patch`."
        raise refusal("unsupported", "a commit on a node would not reach your workspace", next)


class _Forks:
    """An actor beside the driver, which knows each task's node and fork."""

    def __init__(self) -> None:
        self._claimed: dict[str, tuple[str, str]] = {}
        self._spent: dict[str, list[str]] = defaultdict(list)

    def claim(self, task: str, node: str, fork: str, dead: str) -> tuple[str, str, list[str]]:
        """Gives the task's node and fork, and the forks on the caller's node that are no longer needed."""
        if task not in self._claimed or self._claimed[task][0] == dead:
            self._claimed[task] = node, fork
        return *self._claimed[task], self.take_spent(node)

    def release(self, task: str) -> None:
        if task in self._claimed:
            node, fork = self._claimed.pop(task)
            self._spent[node].append(fork)

    def take_spent(self, node: str) -> list[str]:
        spent, self._spent[node] = self._spent[node], []
        return spent

    def nodes(self) -> list[str]:
        return list(self._spent)


class Checkpoint:
    """A branch at a `point` of its history, or as it is now. Leaving its context clears the nodes.

    The nodes' workspaces have the policy of the branch's own, or else `policy`.
    """

    def __init__(self, branch: Branch, point: str = "", *, policy: v1.Policy | None = None) -> None:
        with tempfile.TemporaryFile() as tree, tempfile.TemporaryFile() as rest:
            carried = pack(branch, point, policy, tree, rest).SerializeToString()
            self._state = _State(f"ray-{fresh_id()[:12]}", carried, _put(tree), _put(rest))
        self._forks: Any = ray.remote(_Forks).options(num_cpus=0, **_on(_node())).remote()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def map(
        self,
        function: Callable[[Branch, T], Any],
        items: Iterable[T],
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Gives `function(fork, item)` for each item, in order. `options` are Ray's, for each task.

        The first failure ends the rest and is raised, unless `return_exceptions` puts it in the list.
        """
        if not self._forks:
            raise ValueError("the checkpoint is closed")
        work, batch, inputs = ray.put(function), fresh_id()[:12], list(items)
        results: list[Any] = [None] * len(inputs)
        running: dict[Any, tuple[int, str]] = {}
        ahead = iter(range(len(inputs)))

        def submit(index: int, node: str = "", dead: str = "") -> None:
            task, key = _rollout.options(**options | (_on(node) if node else {})), f"{batch}-{index}"
            running[task.remote(self._state, self._forks, key, dead, work, inputs[index])] = index, node

        def collect(done: Any) -> None:
            index, node = running.pop(done)
            try:
                result = ray.get(done)
            except RayError as error:
                if node and type(error) in _NODE_IS_DEAD:
                    return submit(index, dead=node)
                result = error
            if isinstance(result, _Elsewhere):
                return submit(index, result.node)
            # Only now can no retry need its fork.
            self._forks.release.remote(f"{batch}-{index}")
            if isinstance(result, RayError) and not return_exceptions:
                raise result
            results[index] = result

        try:
            while True:
                for index in islice(ahead, _SUBMITTED - len(running)):
                    submit(index)
                if not running:
                    return results
                collect(ray.wait(list(running))[0][0])
        finally:
            for task, (index, _) in running.items():
                ray.cancel(task)
                self._forks.release.remote(f"{batch}-{index}")
            self._on_each_node(_sweep, self._forks)

    def close(self) -> None:
        if self._forks:
            self._on_each_node(_uninstall)
            self._forks = None

    def _on_each_node(self, task: Any, *args: object) -> None:
        nodes = ray.get(self._forks.nodes.remote())
        for done in [task.options(num_cpus=0, **_on(it)).remote(self._state.name, *args) for it in nodes]:
            with contextlib.suppress(*_NODE_IS_DEAD):
                ray.get(done)


def _on(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _put(file: IO[bytes]) -> list[Any]:
    file.seek(0)
    return [ray.put(part) for part in iter(lambda: file.read(_PART), b"")]


# The rest runs on the nodes.


def _node() -> str:
    return str(ray.get_runtime_context().get_node_id())


@functools.cache
def _host() -> Host:
    return connect()


@functools.cache
def _spares(name: str) -> list[str]:
    """The fork that this worker has made ahead, so that its next task need not wait for one."""
    return []


@ray.remote
def _rollout(state: _State, forks: Any, key: str, dead: str, function: Any, item: object) -> Any:
    spares = _spares(state.name)
    offered = spares.pop() if spares else str(fresh_id())
    node, name, spent = ray.get(forks.claim.remote(key, _node(), offered, dead))
    workspace = _installed(state)
    # By its id, this joins the making of a spare, and a retry gets the fork of the first try.
    fork = workspace.branch(name, from_=READY, point=READY, id=name) if node == _node() else None
    spares.append(spare := offered if name != offered else str(fresh_id()))
    begin(workspace._inner.branch(spare, from_=READY, point=READY, id=spare))
    _discard(workspace, spent)
    if not fork:
        return _Elsewhere(node)
    return function(_Attempt(fork.repeatable(key, notes=_directory(state.name) / name)._inner), item)


def _discard(workspace: Workspace, forks: list[str]) -> list[Future[v1.AbortResult]]:
    """It does not wait. A fork's task may not have got as far as making it."""
    for fork in forks:
        shutil.rmtree(_directory(workspace.name) / fork, ignore_errors=True)
    return [begin(workspace._inner.call(v1.Abort(name=it))) for it in forks]


def _directory(name: str) -> Path:
    """Where this node keeps a state. Nodes may share a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "execd", f"{name}-{_node()[:12]}")


@contextlib.contextmanager
def _locked(name: str) -> Iterator[Path]:
    directory = _directory(name)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory


@contextlib.contextmanager
def _fetched(parts: list[Any], directory: Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(ray.get(it) for it in parts)
        file.seek(0)
        yield file


def _installed(state: _State) -> Workspace:
    with _locked(state.name) as directory:
        if (directory / READY).exists():
            return _host().workspace(state.name)
        # An earlier task may have died halfway.
        _clear(state.name, directory)
        policy = v1.Policy.FromString(state.policy)
        with _fetched(state.tree, directory) as tree, _fetched(state.rest, directory) as rest:
            workspace = unpack(_host(), state.name, directory / "files", policy, tree, rest)
        (directory / READY).touch()
        return workspace


def _clear(name: str, directory: Path) -> None:
    try:
        _host().call(v1.Destroy(name=name, force=True))
    except Error as error:
        if error.code != "not_found":
            raise
    if (directory / "files").exists():
        remove_tree(directory / "files")


@ray.remote
def _sweep(name: str, forks: Any) -> None:
    # The node may have failed to take the state.
    with contextlib.suppress(Error):
        wait(_discard(_host().workspace(name), ray.get(forks.take_spent.remote(_node()))))


@ray.remote
def _uninstall(name: str) -> None:
    with _locked(name) as directory:
        _clear(name, directory)
        remove_tree(directory)
