"""What a workspace and a branch have in common: files, commands and history."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar

from .. import v1
from .._caller import withheld
from .._connection import Connection
from .._paths import AnyPath, encode_path
from .._series import Series
from ._files import Data, Files, content_of
from ._process import Process, millis
from ._result import MAX_OUTPUT, Result

if TYPE_CHECKING:
    from typing_extensions import Unpack

Command = str | Sequence[AnyPath]
"""A line for `sh -c`, or a program and its arguments."""

Start = TypeVar("Start", v1.Exec, v1.Git)
T = TypeVar("T", bound="Tree")


class Options(TypedDict, total=False):
    """How a command is run."""

    id: str | None
    cwd: AnyPath | None
    cell: bool
    """`cwd` may be any directory that a command can enter."""
    env: Mapping[str, str] | None
    stdin: Data | None
    merge: bool
    """Give it one pipe for both streams, so that `stdout` has them in the order in which it wrote them."""
    timeout: float | None
    """Seconds until it is ended with all that it started."""
    cancel_on_disconnect: bool
    """End it if this process dies, as a run with no id is. Through `via`, that takes `reconnect_for`."""


class Tree(Files):
    """A path is relative to the workspace, or absolute and beneath it.

    With `cell` it may be any that a command can use, such as `/tmp/log`.
    """

    def __init__(
        self, connection: Connection, roots: list[str], env: dict[str, str], **envelope: str
    ) -> None:
        super().__init__(connection, roots, **envelope)
        self._env = env

    def repeatable(self: T, key: str, *, notes: AnyPath | None = None) -> T:
        """The same, but with ids that follow from `key` and from the order of the calls.

        Code that is run again under the same key runs no action twice. What it reads is as it was the first
        time for a short while, or for as long as the directory `notes` is kept.
        """
        return self._with(Series(key, None if notes is None else Path(os.fsdecode(notes))))

    def _with(self: T, series: Series) -> T:
        same = copy.copy(self)
        same._series = series
        return same

    async def run(
        self, command: Command, *, max_output: int = MAX_OUTPUT, **options: Unpack[Options]
    ) -> Result:
        """Runs a command to its end. If this is interrupted the command is ended, unless it has an `id`."""
        async with await self._start(self._exec(command, options), options, awaited=True) as process:
            return await process.wait(max_output=max_output)

    async def git(self, *args: AnyPath, max_output: int = MAX_OUTPUT, **options: Unpack[Options]) -> Result:
        """Runs git on the workspace's own repository."""
        words, quoted = _words(args)
        git = self._completed(v1.Git(args=words, quoted=quoted), options)
        async with await self._start(git, options, awaited=True) as process:
            return await process.wait(max_output=max_output)

    async def start(
        self,
        command: Command,
        *,
        tty: bool = False,
        keep_stdin: bool = False,
        every_byte: bool = True,
        **options: Unpack[Options],
    ) -> Process:
        """Starts a command, or joins the one that has the `id`.

        With `every_byte` it waits rather than lose unread output. Turn that off for a server.
        """
        exec = self._exec(command, options)
        exec.tty, exec.keep_stdin, exec.caller.every_byte = tty, keep_stdin, every_byte
        return await self._start(exec, options)

    def _exec(self, command: Command, options: Options) -> v1.Exec:
        exec = v1.Exec()
        if isinstance(command, str):
            exec.shell = command
        else:
            exec.argv[:], exec.quoted = _words(command)
        return self._completed(exec, options)

    def _completed(self, action: Start, options: Options) -> Start:
        # A misspelt `timeout` or `id` must not pass unnoticed.
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if (timeout := options.get("timeout")) is not None:
            action.timeout_ms = max(millis(timeout), 1)
        action.cwd = self._path(options.get("cwd") or "")
        action.env.update(options.get("env") or {})
        action.stdin = content_of(options.get("stdin") or b"").data
        action.caller.env.update(self._env)
        action.caller.withheld[:] = withheld(self._env)
        action.caller.every_byte, action.caller.one_stream = True, options.get("merge", False)
        return action

    async def _start(
        self, action: v1.Exec | v1.Git | v1.RunHeld, options: Options, awaited: bool = False
    ) -> Process:
        # Nobody can come back for a run that has no id.
        tied = options.get("cancel_on_disconnect", awaited and not options.get("id"))
        return await Process(self._in(options.get("cell", False)), action, options.get("id"), tied)._begin()

    async def history(self, *, limit: int = 0) -> v1.HistoryResult:
        """The `steps` that changed files, newest first: all of them, or up to a `limit`."""
        return await self.call(v1.History(limit=limit))

    async def step_diff(self, point: str, *, all: bool = False, stat: bool = False) -> v1.BranchDiffResult:
        """One step's `patch`, or with `stat` its `files`, and the changes that are `left_out` of those.

        A point is a checkpoint's name, or a step's id or the start of one.
        """
        return await self.call(v1.StepDiff(point=point, all=all, stat_only=stat))

    async def checkpoint(self, name: str = "", *, id: str | None = None) -> str:
        """Names the present state and keeps it. Gives the name, by default the next of c1, c2 and so on."""
        return (await self.call(v1.Checkpoint(name=name), id=id)).checkpoint

    async def delete_checkpoint(self, name: str, *, id: str | None = None) -> None:
        await self.call(v1.Checkpoint(name=name, delete=True), id=id)

    async def rewind(
        self,
        point: str,
        *,
        before: bool = False,
        dry_run: bool = False,
        force: bool = False,
        id: str | None = None,
    ) -> v1.RewindResult:
        """Takes back what actions did to files since a point, or with `before` in that step too.

        It is a step itself, so rewinding to before its `id` takes it back.
        """
        return await self.call(v1.Rewind(point=point, before=before, dry_run=dry_run, force=force), id=id)

    async def drop_history(self, path: AnyPath, *, id: str | None = None) -> v1.DropHistoryResult:
        """Purges a path, and all beneath it, from every step, and keeps it out of later ones."""
        return await self.call(v1.DropHistory(path=self._path(path)), id=id)

    async def request_grant(
        self, wanted: v1.Policy, why: str, *, wait: bool = True, id: str | None = None
    ) -> v1.Grant:
        """Asks an operator for more. A no is not an error: look at the result's `state`."""
        return await self.call(v1.RequestGrant(wanted=wanted, why=why, detach=not wait), id=id)


def _words(words: Sequence[AnyPath]) -> tuple[list[str], bool]:
    """Arguments for a request, and whether they had to be quoted."""
    try:
        return [os.fsencode(word).decode() for word in words], False
    except UnicodeDecodeError:
        return [encode_path(word) for word in words], True
