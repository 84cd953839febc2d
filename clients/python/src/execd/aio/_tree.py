"""What a workspace and a branch have in common: files, commands and history."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypedDict, TypeVar

from .. import v1
from .._caller import withheld
from .._connection import Connection
from .._paths import AnyPath, decode_path, encode_path, relative
from .._series import Series
from . import _transfer
from ._client import Client
from ._process import Process, millis
from ._result import MAX_OUTPUT, Result

if TYPE_CHECKING:
    from typing_extensions import Unpack

Command = str | Sequence[AnyPath]
"""A line for `sh -c`, or a program and its arguments."""

Data = bytes | bytearray | memoryview | str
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


class Tree(Client):
    """A path is relative to the workspace, or absolute and beneath it.

    With `cell` it may be any that a command can use, such as `/tmp/log`.
    """

    def __init__(
        self, connection: Connection, roots: list[str], env: dict[str, str], **envelope: str
    ) -> None:
        super().__init__(connection, **envelope)
        self.directory = roots[0]
        """The workspace's real path."""
        self.workdir = roots[0]
        """Where commands see it, which differs in an image."""
        self._roots, self._env = roots, env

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

    def _path(self, path: AnyPath) -> str:
        return relative(path, self._roots)

    async def read(
        self,
        path: AnyPath,
        *,
        first_line: int | None = None,
        line_count: int | None = None,
        cell: bool = False,
    ) -> bytes:
        """A file, or some of its lines, counted from 1."""
        read = v1.Read(path=self._path(path), first_line=first_line, line_count=line_count)
        return (await self.call(read, cell=cell)).data

    async def read_text(self, path: AnyPath, *, encoding: str = "", cell: bool = False) -> str:
        """A file's text, in what its byte order mark or else `encoding` says, or else UTF-8."""
        read = v1.Read(path=self._path(path), text=True, encoding=encoding)
        return (await self.call(read, cell=cell)).data.decode()

    async def write(
        self,
        path: AnyPath,
        data: Data,
        *,
        mode: int | None = None,
        only_if: v1.Precondition | None = None,
        encoding: str = "",
        id: str | None = None,
        cell: bool = False,
    ) -> v1.WriteResult:
        """Creates or replaces a file, whole or not at all. Missing parents are made.

        With an `encoding`, `data` is text, and is written in that with the file's line endings.
        """
        write = v1.Write(
            path=self._path(path), content=_content(data), mode=mode, only_if=only_if, encoding=encoding
        )
        return await self.call(write, id=id, cell=cell)

    async def upload(
        self, source: AnyPath | IO[bytes], path: AnyPath, *, id: str | None = None, cell: bool = False
    ) -> None:
        """Streams a file or a tree of this machine, or the rest of an open file, to `path`.

        Each file lands whole or not at all. A tree is merged into what is there, and keeps its symlinks.
        """
        write, client = v1.Write(path=self._path(path)), self._in(cell)
        id = id or self._id_for(write)
        if isinstance(source, str | bytes | os.PathLike):
            await _transfer.upload(client, os.fsdecode(source), write.path, id)
        elif isinstance(source, io.TextIOBase):
            raise TypeError("open the file in binary mode")
        else:
            await client._stream(write, id, source)

    async def download(
        self,
        path: AnyPath,
        target: AnyPath | IO[bytes],
        *,
        outside_links: bool = False,
        on_skip: _transfer.OnSkip | None = None,
        cell: bool = False,
    ) -> None:
        """Streams a file or a tree to this machine, or a file into an open one. It is `upload` in reverse.

        What cannot be copied is an error, unless `on_skip` takes that. So is a symlink that may lead out of
        the tree, unless `outside_links` is set: whoever read it would get a file of this machine.
        """
        client, path = self._in(cell), self._path(path)
        if isinstance(target, str | bytes | os.PathLike):
            download = _transfer.Download(client, self.workdir, outside_links, on_skip)
            await download.run(path, os.fsdecode(target))
        else:
            await _transfer.download_to(client, path, target)

    async def edit(
        self,
        path: AnyPath,
        old: str,
        new: str,
        *,
        all: bool = False,
        encoding: str = "",
        id: str | None = None,
        cell: bool = False,
    ) -> v1.EditResult:
        """Replaces literal text, which must be there exactly once unless `all` is set."""
        replacement = v1.Replacement(path=self._path(path), old=old, new=new, all=all, encoding=encoding)
        return await self.call(v1.Edit(edits=[replacement]), id=id, cell=cell)

    async def patch(
        self,
        text: Data,
        *,
        check: bool = False,
        encoding: str = "",
        id: str | None = None,
        cell: bool = False,
    ) -> v1.PatchResult:
        """Applies a patch to any number of files, whole or not at all."""
        return await self.call(
            v1.Patch(content=_content(text), check=check, encoding=encoding), id=id, cell=cell
        )

    async def stat(
        self, path: AnyPath, *, follow: bool = False, hash: bool = False, cell: bool = False
    ) -> v1.StatResult:
        return await self.call(v1.Stat(path=self._path(path), follow=follow, hash=hash), cell=cell)

    async def mkdir(self, path: AnyPath, *, id: str | None = None, cell: bool = False) -> v1.MkdirResult:
        return await self.call(v1.Mkdir(path=self._path(path)), id=id, cell=cell)

    async def remove(
        self, path: AnyPath, *, recursive: bool = False, id: str | None = None, cell: bool = False
    ) -> v1.RemoveResult:
        return await self.call(v1.Remove(path=self._path(path), recursive=recursive), id=id, cell=cell)

    async def rename(
        self,
        old: AnyPath,
        new: AnyPath,
        *,
        overwrite: bool = False,
        id: str | None = None,
        cell: bool = False,
    ) -> v1.RenameResult:
        paths: dict[str, Any] = {"from": self._path(old), "to": self._path(new)}
        return await self.call(v1.Rename(**paths, overwrite=overwrite), id=id, cell=cell)

    async def copy(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        recursive: bool = False,
        overwrite: bool = False,
        follow: bool = True,
        id: str | None = None,
        cell: bool = False,
    ) -> v1.CopyResult:
        """Copies a file, or with `recursive` a directory, whole or not at all.

        Without `follow`, a symlink that is named is copied or replaced itself.
        """
        paths: dict[str, Any] = {"from": self._path(source), "to": self._path(target)}
        action = v1.Copy(**paths, recursive=recursive, overwrite=overwrite, no_follow=not follow)
        return await self.call(action, id=id, cell=cell)

    async def realpath(self, path: AnyPath, *, missing_ok: bool = False, cell: bool = False) -> str:
        """The absolute path that a path leads to, as commands see it."""
        realpath = v1.Realpath(path=self._path(path), missing_ok=missing_ok)
        return decode_path((await self.call(realpath, cell=cell)).absolute)

    async def ls(
        self,
        path: AnyPath = "",
        *,
        recursive: bool = False,
        globs: str | Sequence[str] = (),
        skip_ignored: bool = False,
        cell: bool = False,
    ) -> v1.ListResult:
        path = self._path(path)
        return await self.call(
            v1.List(path=path, recursive=recursive, globs=_globs(globs), skip_ignored=skip_ignored), cell=cell
        )

    async def search(
        self,
        pattern: str,
        path: AnyPath = "",
        *,
        literal: bool = False,
        globs: str | Sequence[str] = (),
        cell: bool = False,
    ) -> v1.SearchResult:
        """The lines that match a regular expression in ripgrep's syntax."""
        return await self.call(
            v1.Search(pattern=pattern, path=self._path(path), literal=literal, globs=_globs(globs)), cell=cell
        )

    async def watch(
        self, path: AnyPath = "", *, globs: str | Sequence[str] = (), cell: bool = False
    ) -> AsyncGenerator[v1.WatchResult, None]:
        """Gives a result as soon as the watch has begun, and then one whenever there is news."""
        watch = v1.Watch(path=self._path(path), globs=_globs(globs))
        while True:
            news = await self.call(watch, cell=cell)
            if not watch.cursor or news.changes or news.lost or news.skipped:
                yield news
            watch.cursor, watch.wait_ms = news.cursor, 2**32 - 1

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
        action.stdin = _content(options.get("stdin") or b"").data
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


def _content(data: Data) -> v1.Content:
    if isinstance(data, str):
        data = data.encode()
    # A message would take None for no bytes, and empty the file.
    return v1.Content(data=data if isinstance(data, bytes) else memoryview(data).tobytes())


def _globs(globs: str | Sequence[str]) -> Sequence[str]:
    return [globs] if isinstance(globs, str) else globs


def _words(words: Sequence[AnyPath]) -> tuple[list[str], bool]:
    """Arguments for a request, and whether they had to be quoted."""
    try:
        return [os.fsencode(word).decode() for word in words], False
    except UnicodeDecodeError:
        return [encode_path(word) for word in words], True
