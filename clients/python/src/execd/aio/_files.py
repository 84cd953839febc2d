"""The actions on files."""

from __future__ import annotations

import io
import os
from collections.abc import AsyncGenerator, Sequence
from typing import IO, Any

from .. import v1
from .._connection import Connection
from .._paths import AnyPath, decode_path, relative
from . import _transfer
from ._client import Client

Data = bytes | bytearray | memoryview | str


class Files(Client):
    def __init__(self, connection: Connection, roots: list[str], **envelope: str) -> None:
        super().__init__(connection, **envelope)
        self.directory = roots[0]
        """The workspace's real path."""
        self.workdir = roots[0]
        """Where commands see it, which differs in an image."""
        self._roots = roots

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
            path=self._path(path), content=content_of(data), mode=mode, only_if=only_if, encoding=encoding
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
            v1.Patch(content=content_of(text), check=check, encoding=encoding), id=id, cell=cell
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


def content_of(data: Data) -> v1.Content:
    if isinstance(data, str):
        data = data.encode()
    # A message would take None for no bytes, and empty the file.
    return v1.Content(data=data if isinstance(data, bytes) else memoryview(data).tobytes())


def _globs(globs: str | Sequence[str]) -> Sequence[str]:
    return [globs] if isinstance(globs, str) else globs
