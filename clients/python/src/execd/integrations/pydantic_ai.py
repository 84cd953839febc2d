"""A workspace for Pydantic AI's agents."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from pydantic_ai import RunContext
from pydantic_ai._run_context import _TOOL_FUNCTION_RUN_CONTEXT
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from .. import Branch, Error, Workspace, aio, v1
from .._ids import digest, fresh_id
from .._series import Series
from .._thread import awaited
from ..aio._result import MAX_OUTPUT
from ..aio._tree import Tree
from ._common import is_gone, name_of, not_started, os_errors, was_cut_off

R = TypeVar("R")

_PROVIDER = "execd"
_BRANCH = "pydantic-ai-"


@dataclass
class ExecdWorkspace(AbstractCapability[Any]):
    """Has an agent work in a workspace or a branch, or with `held` in a new branch for each conversation."""

    workspace: Workspace | Branch
    _: KW_ONLY
    held: bool = False

    @classmethod
    def get_serialization_name(cls) -> None:
        """A connection cannot come from a file."""

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> ExecdBackend | None:
        if ref and not _is_within(ref, self.workspace, self.held):
            return None
        return ExecdBackend(self.workspace, held=self.held, ref=ref, key=ctx.run_id)


def _is_within(ref: WorkspaceRef, workspace: Workspace | Branch, held: bool) -> bool:
    """A ref comes from a message history, which must not lead to a place that was not configured."""
    is_ours = ref.id.startswith(_BRANCH) if held else ref.id == workspace.name
    return bool(ref.provider == _PROVIDER and is_ours)


class ExecdBackend:
    """With `held`, its first action makes a branch whose name follows from `key`, and is the ref's id."""

    def __init__(
        self,
        workspace: Workspace | Branch,
        *,
        held: bool = False,
        ref: WorkspaceRef | None = None,
        key: str | None = None,
    ) -> None:
        if ref and not _is_within(ref, workspace, held):
            raise ValueError(f"{ref} is not of this workspace")
        self._parent, self._key = workspace._inner, key or str(fresh_id())
        self._ref = ref if held else WorkspaceRef(provider=_PROVIDER, id=workspace.name)
        self._tree: Tree | None = None if held else self._parent
        self._opening: asyncio.Task[Tree] | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def _open(self) -> Tree:
        name = self._ref.id if self._ref else _BRANCH + digest(self._key)
        try:
            info = await self._parent.call(v1.ShowBranch(name=name))
        except Error as error:
            if self._ref or error.code != "not_found":
                raise
            info = await self._parent.call(v1.CreateBranch(name=name))
        self._ref = WorkspaceRef(provider=_PROVIDER, id=name)
        return aio.Branch(self._parent, info)

    async def _do(self, path: str | None, work: Callable[[Tree], Awaitable[R]]) -> R:
        """Works on the client's own event loop, since an agent's may be another for each run."""
        call = _TOOL_FUNCTION_RUN_CONTEXT.get()

        async def do() -> R:
            if not self._tree:
                if not self._opening or (self._opening.done() and self._opening.exception()):
                    self._opening = asyncio.create_task(self._open())
                # A branch that is made must get its ref, also if the caller leaves.
                self._tree = await asyncio.shield(self._opening)
            return await work(_for_call(self._tree, call))

        with os_errors(path):
            try:
                return await awaited(do())
            except Error as error:
                if is_gone(error):
                    raise WorkspaceUnavailableError(error.message) from error
                if error.code == "invalid_request" and not error.errno:
                    raise ValueError(error.message) from error
                raise

    async def working_dir(self) -> str:
        return await self.realpath(".")

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd="", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a command is a string with `shell=True`, or else a list of words")
        validate_timeout(timeout)
        result = await self._do(cwd, lambda it: it.run(command, cwd=cwd, env=env, timeout=timeout, cell=True))
        stdout, stderr = result.excerpt("stdout"), result.excerpt("stderr") + not_started(result)
        if was_cut_off(result):
            raise WorkspaceUnavailableError("the workspace went while the command ran")
        if result.proto.ending.timed_out:
            raise WorkspaceTimeoutError(
                f"the command took more than {timeout} s", stdout=stdout, stderr=stderr
            )
        if result.omitted_bytes:
            message = f"the command ran, and {result.omitted_bytes} bytes of its output were not kept"
            raise WorkspaceOutputLimitError(message, limit=MAX_OUTPUT, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        return await self._do(path, lambda it: it.read(path, cell=True))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._do(path, lambda it: it.write(path, data, cell=True))

    async def stat(self, path: str) -> FileEntry:
        return _entry(path, await self._do(path, lambda it: it.stat(path, follow=True, cell=True)))

    async def exists(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(await self.stat(path))
        return False

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        # A file would list as itself.
        if not (await self.stat(path)).is_dir:
            raise NotADirectoryError(path)
        entries = []
        for listed in (await self._do(path, lambda it: it.ls(path, cell=True))).entries:
            entries.append(_entry(posixpath.join(path, name_of(listed)), listed))
            if listed.kind == v1.FILE_KIND_SYMLINK:
                with contextlib.suppress(OSError):
                    entries[-1] = await self.stat(entries[-1].path)
        return entries

    async def make_dir(self, path: str) -> None:
        await self._do(path, lambda it: it.mkdir(path, cell=True))

    async def remove(self, path: str) -> None:
        parent, name = posixpath.split(posixpath.normpath(path))
        real, kept = posixpath.join(await self.realpath(parent), name), await self.working_dir()
        if posixpath.commonpath([real, kept]) == posixpath.normpath(real):
            raise ValueError(f"{path!r} is the working directory, or holds it")
        await self._do(path, lambda it: it.remove(path, recursive=True, cell=True))

    async def realpath(self, path: str) -> str:
        return await self._do(path, lambda it: it.realpath(path, missing_ok=True, cell=True))

    async def move(self, src: str, dst: str) -> None:
        await self._do(src, lambda it: it.rename(src, dst, overwrite=True, cell=True))

    async def copy(self, src: str, dst: str) -> None:
        await self._do(
            src, lambda it: it.copy(src, dst, recursive=True, overwrite=True, follow=False, cell=True)
        )


def _for_call(tree: Tree, call: RunContext[Any] | None) -> Tree:
    """In a tool, ids follow from its call. A durable engine gives each attempt a new context.

    Hooks and partial outputs are left out: they may run one command twice in a call, and mean to.
    """
    if not call or not call.run_id or not call.tool_call_id or call.partial_output:
        return tree
    key = f"pydantic-ai {call.run_id} {call.run_step} {call.tool_call_id} {call.tool_call_approved}"
    return tree._with(vars(call).setdefault("_execd_ids", Series(key)))


def _entry(path: str, found: v1.StatResult | v1.ListEntry) -> FileEntry:
    size = found.size if found.kind == v1.FILE_KIND_FILE else None
    is_dir = found.kind == v1.FILE_KIND_DIRECTORY
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=is_dir, size=size)
