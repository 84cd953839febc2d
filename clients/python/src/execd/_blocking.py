"""The blocking client. Each method is the one in `execd.aio`, with its signature, waited for."""

from __future__ import annotations

import copy
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from . import aio, v1
from ._paths import AnyPath
from ._thread import iterate, wait
from .aio import _client, _tree
from .aio._result import Output

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
W = TypeVar("W")
T = TypeVar("T", bound="_Tree[_tree.Tree]")
Inner_co = TypeVar("Inner_co", covariant=True)
ClientT = TypeVar("ClientT", bound=_client.Client, covariant=True)
TreeT = TypeVar("TreeT", bound=_tree.Tree, covariant=True)


class _Wrapper(Generic[Inner_co]):
    def __init__(self, inner: Inner_co) -> None:
        self._inner = inner

    def __enter__(self: W) -> W:
        return self


def _giving(
    wrap: Callable[[R], W], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]
) -> Callable[Concatenate[_Wrapper[A], P], W]:
    @functools.wraps(method)
    def call(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(wait(method(self._inner, *args, **kwargs)))

    return call


def _waited(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Wrapper[A], P], R]:
    return _giving(lambda result: result, method)


def _iterated(
    method: Callable[Concatenate[A, P], AsyncIterator[R]],
) -> Callable[Concatenate[_Wrapper[A], P], Iterator[R]]:
    @functools.wraps(method)
    def call(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        return iterate(method(self._inner, *args, **kwargs))

    return call


def _function(wrap: Callable[[R], W], function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, W]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(wait(function(*args, **kwargs)))

    return call


class Process(_Wrapper[aio.Process]):
    """Iterate over it for the output. Leaving its context ends the command, unless that was given an id."""

    @property
    def id(self) -> str:
        return self._inner.id

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        return iterate(self._inner)

    wait = _waited(aio.Process.wait)
    wait_for = _waited(aio.Process.wait_for)
    write = _waited(aio.Process.write)
    screen = _waited(aio.Process.screen)
    signal = _waited(aio.Process.signal)
    kill = _waited(aio.Process.kill)
    close = _waited(aio.Process.close)


class _Client(_Wrapper[ClientT]):
    def call(self, action: v1.Action[R], *, id: str | None = None, cell: bool = False) -> R:
        """Performs an action, unless one has already run under `id`, and gives all of its result."""
        return wait(self._inner.call(action, id=id, cell=cell))

    reply = _waited(_client.Client.reply)


class _Tree(_Client[TreeT]):
    @property
    def directory(self) -> str:
        """The workspace's real path."""
        return self._inner.directory

    @property
    def workdir(self) -> str:
        """Where commands see it, which differs in an image."""
        return self._inner.workdir

    def repeatable(self: T, key: str, *, notes: AnyPath | None = None) -> T:
        """The same, but with ids that follow from `key`, so that code which is run again repeats nothing."""
        same = copy.copy(self)
        same._inner = self._inner.repeatable(key, notes=notes)
        return same

    read = _waited(_tree.Tree.read)
    read_text = _waited(_tree.Tree.read_text)
    write = _waited(_tree.Tree.write)
    upload = _waited(_tree.Tree.upload)
    download = _waited(_tree.Tree.download)
    edit = _waited(_tree.Tree.edit)
    patch = _waited(_tree.Tree.patch)
    stat = _waited(_tree.Tree.stat)
    mkdir = _waited(_tree.Tree.mkdir)
    remove = _waited(_tree.Tree.remove)
    rename = _waited(_tree.Tree.rename)
    copy = _waited(_tree.Tree.copy)
    realpath = _waited(_tree.Tree.realpath)
    ls = _waited(_tree.Tree.ls)
    search = _waited(_tree.Tree.search)
    watch = _iterated(_tree.Tree.watch)
    run = _waited(_tree.Tree.run)
    git = _waited(_tree.Tree.git)
    start = _giving(Process, _tree.Tree.start)
    history = _waited(_tree.Tree.history)
    step_diff = _waited(_tree.Tree.step_diff)
    checkpoint = _waited(_tree.Tree.checkpoint)
    delete_checkpoint = _waited(_tree.Tree.delete_checkpoint)
    rewind = _waited(_tree.Tree.rewind)
    drop_history = _waited(_tree.Tree.drop_history)
    request_grant = _waited(_tree.Tree.request_grant)


def _branch(inner: aio.Branch) -> Branch:
    """Stands for the class in its own body."""
    return Branch(inner)


class Branch(_Tree[aio.Branch]):
    """Holds what is written through it until `commit` or `abort`. Leaving its context decides nothing."""

    @property
    def name(self) -> str:
        return self._inner.name

    def __exit__(self, *_: object) -> None:
        pass

    show = _waited(aio.Branch.show)
    fork = _giving(_branch, aio.Branch.fork)
    changes = _waited(aio.Branch.changes)
    diff = _waited(aio.Branch.diff)
    diff_stat = _waited(aio.Branch.diff_stat)
    commit = _waited(aio.Branch.commit)
    update = _waited(aio.Branch.update)
    export = _waited(aio.Branch.export)
    abort = _waited(aio.Branch.abort)
    undo = _waited(aio.Branch.undo)


class Workspace(_Tree[aio.Workspace]):
    """A directory that a host serves."""

    @property
    def name(self) -> str:
        return self._inner.name

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _waited(aio.Workspace.close)
    destroy = _waited(aio.Workspace.destroy)
    narrow = _waited(aio.Workspace.narrow)
    set_history = _waited(aio.Workspace.set_history)
    branch = _giving(Branch, aio.Workspace.branch)
    import_branch = _waited(aio.Workspace.import_branch)
    open_branch = _giving(Branch, aio.Workspace.open_branch)
    branches = _waited(aio.Workspace.branches)
    run_held = _waited(aio.Workspace.run_held)


class Host(_Client[aio.Host]):
    """A connection to a host. Its workspaces and branches share it, and any thread may use them."""

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _waited(aio.Host.close)
    open = _giving(Workspace, aio.Host.open)
    create = _giving(Workspace, aio.Host.create)
    workspace = _giving(Workspace, aio.Host.workspace)
    workspaces = _waited(aio.Host.workspaces)
    pull_image = _waited(aio.Host.pull_image)
    images = _waited(aio.Host.images)
    remove_image = _waited(aio.Host.remove_image)
    grants = _waited(aio.Host.grants)
    requests = _iterated(aio.Host.requests)
    allow = _waited(aio.Host.allow)
    deny = _waited(aio.Host.deny)
    revoke = _waited(aio.Host.revoke)


connect = _function(Host, aio.connect)
open = _function(Workspace, aio.open)
