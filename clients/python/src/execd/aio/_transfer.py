"""Copies files and trees between this machine and a workspace, a block at a time."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from itertools import dropwhile
from typing import IO, Any

from .. import v1
from .._errors import Error, amended, refusal
from .._ids import fresh_id, part_of
from .._paths import decode_path, encode_path
from ._client import Client, result_of, write_all

OnSkip = Callable[[Error], object]

# How many files of a tree are under way at once.
_WIDTH = 16


async def _together(jobs: AsyncIterator[Coroutine[Any, Any, object]]) -> None:
    """Runs a few jobs at a time. The first failure ends the others."""
    running: set[asyncio.Task[object]] = set()

    async def drain(to: int) -> None:
        while len(running) > to:
            for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                running.remove(task)
                task.result()

    try:
        async for job in jobs:
            running.add(asyncio.create_task(job))
            await drain(_WIDTH - 1)
        await drain(0)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def _special(path: str) -> Error:
    message = f"{path!r} is not a file, a directory or a symlink"
    return refusal("wrong_type", message, "Remove it, or copy what is around it.")


async def upload(client: Client, source: str, path: str, id: str) -> None:
    """`path` is as in a request. Each entry of a tree has an id of its own, which follows from `id`."""
    top = part_of(id, "")

    async def put(local: str, remote: str, mode: int, id: str) -> None:
        if stat.S_ISLNK(mode):
            target = v1.Content(data=os.readlink(os.fsencode(local)))
            result_of(await client._ask(v1.Write(path=remote, content=target, symlink=True), id))
        elif stat.S_ISREG(mode):
            with open(local, "rb") as file:  # noqa: ASYNC230
                await client._stream(v1.Write(path=remote, mode=mode & 0o777), id, file)
        else:
            raise _special(local)

    async def jobs() -> AsyncIterator[Coroutine[Any, Any, object]]:
        for name, mode in _walk(source):
            remote = encode_path(posixpath.join(decode_path(path), name))
            if stat.S_ISDIR(mode):
                # It must stay writable, to be filled.
                mkdir = v1.Mkdir(path=remote or ".", mode=mode & 0o777 | 0o700)
                result_of(await client._ask(mkdir, part_of(id, name) if name else top))
            else:
                yield put(os.path.join(source, name), remote, mode, part_of(id, name))

    mode = os.stat(source).st_mode
    if not stat.S_ISDIR(mode):
        return await put(source, path, mode, id)
    try:
        await _together(jobs())
    except Error as error:
        # Once the top is there, an entry's refusal says nothing of the other entries.
        if error.effect == "none" and error.id != top:
            raise amended(error, id, v1.EFFECT_UNKNOWN) from None
        raise


def _walk(top: str) -> Iterator[tuple[str, int]]:
    """The name and mode of a directory and of all beneath it, each directory before what it holds."""
    ahead = [("", os.stat(top).st_mode)]
    while ahead:
        yield (entry := ahead.pop())
        if stat.S_ISDIR(entry[1]):
            with os.scandir(os.path.join(top, entry[0])) as found:
                ahead += [(os.path.join(entry[0], it.name), os.lstat(it).st_mode) for it in found]


async def download_to(client: Client, path: str, file: IO[bytes]) -> None:
    read = v1.Read(path=path)
    async for block in client._blocks(read, await client._once(read)):
        await write_all(file, block)


class Download:
    """The workspace is not trusted: nothing that it lists goes outside the target, or through a link."""

    def __init__(self, client: Client, workdir: str, outside_links: bool, on_skip: OnSkip | None) -> None:
        self._client, self._workdir = client, workdir
        self._outside_links, self._on_skip = outside_links, on_skip

    async def run(self, path: str, target: str) -> None:
        top = await self._client._once(v1.Stat(path=path, follow=True))
        if top.kind == v1.FILE_KIND_DIRECTORY:
            os.makedirs(target, top.mode & 0o777 | 0o700, exist_ok=True)
            await _together(self._jobs(top.path, target))
        elif os.path.isdir(target):  # noqa: ASYNC240
            raise refusal("wrong_type", f"{target!r} is a directory", "Name the file to make in it.")
        else:
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            await self._file(top, target)

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, decode_path(path)))

    async def _jobs(self, path: str, target: str) -> AsyncIterator[Coroutine[Any, Any, object]]:
        top, directories, seen = self._absolute(path), {""}, set[str]()
        async for page in self._client._pages(v1.List(path=path, recursive=True)):
            for skipped in page.skipped:
                message = f"{skipped.count} paths cannot be listed, such as {skipped.example!r}"
                self._skip(refusal("io", message, skipped.next))
            for entry in page.entries:
                name = posixpath.relpath(self._absolute(entry.path), top)
                parent, last = posixpath.split(name)
                if parent not in directories or last in (".", "..") or name in seen:
                    message = f"{entry.path!r} is out of place in the listing of {path!r}"
                    raise refusal("conflict", message, "Download it again, once nothing moves it.")
                seen.add(name)
                local = os.path.join(target, name)
                if entry.kind == v1.FILE_KIND_DIRECTORY:
                    _make_directory(local, entry.mode)
                    directories.add(name)
                else:
                    yield self._entry(entry, local, depth=name.count("/"))

    def _skip(self, error: Error) -> None:
        if not self._on_skip or error.code == "disconnected":
            raise error
        self._on_skip(error)

    async def _entry(self, entry: v1.ListEntry, local: str, depth: int) -> None:
        try:
            if entry.kind == v1.FILE_KIND_SYMLINK:
                await self._link(entry, local, depth)
            else:
                await self._file(entry, local)
        except Error as error:
            # An error that names no file is about the workspace, and would come for every other.
            if error.proto.action and "path" not in error.details:
                raise
            self._skip(error)

    async def _link(self, entry: v1.ListEntry, local: str, depth: int) -> None:
        target = decode_path((await self._client._once(v1.Stat(path=entry.path))).target)
        if not self._outside_links and not _stays_inside(target, depth):
            message = f"the symlink {entry.path!r} may lead out of the tree, to {target!r}"
            raise refusal("denied", message, "Pass `outside_links=True` to keep it, or `on_skip`.")
        with _replacing(local) as new:
            os.symlink(target, new)

    async def _file(self, entry: v1.ListEntry | v1.StatResult, local: str) -> None:
        if entry.kind != v1.FILE_KIND_FILE:
            raise _special(entry.path)
        with _replacing(local) as new:
            created = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode & 0o777)
            with io.FileIO(created, "w") as file:
                await download_to(self._client, entry.path, file)
                os.utime(created, ns=(entry.modified_ns, entry.modified_ns))


def _stays_inside(target: str, depth: int) -> bool:
    """A `..` after a name could climb from wherever another link leads, so only leading ones count."""
    parts = target.split("/")
    rest = list(dropwhile(lambda it: it == "..", parts))
    return not target.startswith("/") and ".." not in rest and len(parts) - len(rest) <= depth


def _make_directory(local: str, mode: int) -> None:
    if os.path.islink(local) or os.path.isfile(local):
        os.unlink(local)
    os.makedirs(local, mode & 0o777 | 0o700, exist_ok=True)


@contextlib.contextmanager
def _replacing(local: str) -> Iterator[str]:
    """Gives a name beside `local` for what is to take its place, whole or not at all."""
    new = os.path.join(os.path.dirname(local), f".download-{fresh_id()}")
    try:
        yield new
        os.rename(new, local)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(new)
        raise
