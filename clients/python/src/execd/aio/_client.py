"""Any action, of any size: `call` hides chunks and pages."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import io
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import IO, Any, TypeVar, cast

from blake3 import blake3

from .. import _more, v1
from .._connection import Connection
from .._errors import Error, amended, refusal
from .._ids import fresh_id, is_ephemeral
from .._series import Series

R = TypeVar("R")
C = TypeVar("C", bound="Client")

MAX_PAYLOAD = 120 << 10
# Content up to this size travels in its request. All clients agree on it, so each can retry another's id.
INLINE = 96 << 10
# How many chunks or pages are in flight at once.
_WINDOW = 8
# How much of a file that is streamed is in memory at once.
_BLOCK = 16 * MAX_PAYLOAD
# The pause before asking again of a peer that was not ready.
PAUSE = 0.01
# How often `more` is uploaded, if it is lost before its action can take it.
_TRIES = 3

_NAMES = {it.message_type.name: it.name for it in v1.Request.DESCRIPTOR.fields if it.message_type}
_PAGED = {"list", "search", "ps", "repo_status", "repo_diff", "repo_log", "changes", "branch_diff"}
_PAGED |= {"export_branch", "list_workspaces", "list_grants", "list_branches", "log", "history", "step_diff"}
_PAGED |= {"list_images"}


def result_of(reply: v1.Reply) -> Any:
    name = reply.WhichOneof("result")
    if name == "error":
        raise Error(reply.error, reply.id)
    if name is None:
        unknown = refusal("internal", "the reply has no known result", "Upgrade this package.")
        raise amended(unknown, reply.id, v1.EFFECT_UNKNOWN)
    return getattr(reply, name)


class Client:
    """Sends actions to a host, or to one of its workspaces or branches."""

    def __init__(
        self, connection: Connection, workspace: str = "", branch: str = "", incarnation: str = ""
    ) -> None:
        self._connection = connection
        self._envelope: dict[str, Any] = dict(workspace=workspace, branch=branch, incarnation=incarnation)
        self._series: Series | None = None

    def _id_for(self, action: v1.Action[object]) -> str:
        return self._series.next(_NAMES[type(action).__name__], action) if self._series else fresh_id()

    def _in(self: C, cell: bool) -> C:
        """With `cell`, a client whose paths may be all that commands see."""
        if not cell:
            return self
        wide = copy.copy(self)
        wide._envelope = {**self._envelope, "cell": True}
        return wide

    async def call(self, action: v1.Action[R], *, id: str | None = None, cell: bool = False) -> R:
        """Performs an action, unless one has already run under `id`, and gives all of its result."""
        return cast(R, result_of(await self.reply(action, id=id, cell=cell)))

    async def reply(
        self, action: v1.Action[object], *, id: str | None = None, cell: bool = False
    ) -> v1.Reply:
        """The same as `call`, but gives the reply, which also has `id`, `replayed` and `behind`."""
        if cell:
            return await self._in(cell).reply(action, id=id)
        if self._series and not id:
            name = _NAMES[type(action).__name__]
            reply = await self._series.perform(name, action, lambda id: self.reply(action, id=id))
            result_of(reply)
            return reply
        id = id or fresh_id()
        if isinstance(action, v1.Write | v1.Patch) and len(action.content.data) > INLINE:
            return await self._stream(copy.copy(action), id, io.BytesIO(action.content.data))
        if isinstance(action, v1.Input) and len(action.data) > INLINE and not action.HasField("offset"):
            taken = await self._feed(action.command, id, 0, action.data, action.close)
            return v1.Reply(id=id, input=v1.InputResult(taken=taken))
        began = time.monotonic()
        reply = await self._ask(action, id)
        first = result_of(reply)
        if isinstance(action, v1.Read):
            first.data = b"".join([block async for block in self._blocks(action, first)])
        elif isinstance(action, v1.Wait):
            await self._wait_on(copy.copy(action), first, began)
        elif reply.WhichOneof("result") in _PAGED and _has_more(first):
            await self._page_on(copy.copy(action), first)
        return reply

    def _send(self, action: v1.Action[object], id: str = "", **envelope: Any) -> asyncio.Future[v1.Reply]:
        fields = {**self._envelope, **envelope, _NAMES[type(action).__name__]: action}
        id = id or fresh_id()
        request = v1.Request(id=id, ephemeral=is_ephemeral(id, action), **fields)
        # An older host would drop these fields, and follow the link.
        request.needs.extend(it for it in ("symlink", "no_follow") if getattr(action, it, False))
        if split := _more.split_off(request):
            return self._send_in_parts(request, *split)
        return self._connection.send(request)

    def _send_in_parts(self, request: v1.Request, data: bytes, more: v1.Uploaded) -> asyncio.Future[v1.Reply]:
        """Queues every chunk and then the request at once, so that it keeps its place among other calls."""
        if len(data) > _more.MAX_BYTES:
            message = f"the arguments or edits are more than {_more.MAX_BYTES} bytes"
            raise refusal("too_large", message, "Send them in parts, or put them in a file.")
        request.needs.append(_more.FEATURE)
        more.hash, plain = blake3(data).hexdigest(), Client(self._connection)
        plain._envelope = {**self._envelope, "cell": False}

        def attempt() -> tuple[list[asyncio.Future[v1.Reply]], asyncio.Future[v1.Reply]]:
            more.handle = handle = fresh_id()
            offsets = range(0, len(data), MAX_PAYLOAD)
            parts = (v1.Upload(handle=handle, offset=at, data=data[at : at + MAX_PAYLOAD]) for at in offsets)
            return [plain._send(part) for part in parts], self._connection.send(copy.deepcopy(request))

        async def answer(chunks: list[asyncio.Future[v1.Reply]], sent: asyncio.Future[v1.Reply]) -> v1.Reply:
            for tries in range(1, _TRIES + 1):
                reply = await sent
                # An action that is replayed, refused or held does not use it up.
                with contextlib.suppress(Error):
                    plain._send(v1.Upload(handle=more.handle, discard=True))
                if not _more.is_lost(reply):
                    break
                # A chunk's own refusal says more, as on a full disk.
                for chunk in await asyncio.gather(*chunks):
                    if chunk.error.code not in ("", "not_found"):
                        error = amended(Error(chunk.error), request.id, v1.EFFECT_NONE)
                        return v1.Reply(id=request.id, error=error.proto)
                if tries < _TRIES:
                    chunks, sent = attempt()
            return reply

        return asyncio.ensure_future(answer(*attempt()))

    async def _ask(self, action: v1.Action[object], id: str) -> v1.Reply:
        """Sends an action, and lets the host drop a made-up id once its reply is here."""
        reply = await self._send(action, id)
        if is_ephemeral(id, action):
            self._connection.received.add(reply)
        return reply

    async def _once(self, action: v1.Action[R], id: str = "") -> R:
        """One request, and its one reply."""
        return cast(R, result_of(await self._send(action, id)))

    async def _pipelined(self, actions: Iterable[v1.Action[R]]) -> list[R]:
        in_flight: deque[Awaitable[v1.Reply]] = deque()
        results = []
        for action in actions:
            in_flight.append(self._send(action))
            if len(in_flight) == _WINDOW:
                results.append(result_of(await in_flight.popleft()))
        return results + [result_of(await it) for it in in_flight]

    async def _stream(self, action: v1.Write | v1.Patch, id: str, file: IO[bytes]) -> v1.Reply:
        """Performs an action with the rest of a file as its content."""
        start = file.tell() if file.seekable() else None
        while True:
            losses, handle = self._connection.losses, fresh_id()
            try:
                try:
                    action.content.CopyFrom(await self._upload(handle, file))
                except Error as error:
                    # No chunk has an effect, whatever became of it.
                    raise amended(error, id, v1.EFFECT_NONE) from None
                reply = await self._ask(action, id)
                result_of(reply)
                return reply
            except Error as error:
                # An upload does not outlive the host that took it.
                if self._connection.losses == losses or error.code != "not_found" or start is None:
                    raise
                file.seek(start)
            finally:
                # An action that is replayed or never sent does not use it up.
                if action.content.WhichOneof("source") != "data" or len(action.content.data) > INLINE:
                    with contextlib.suppress(Error):
                        self._send(v1.Upload(handle=handle, discard=True))

    async def _upload(self, handle: str, file: IO[bytes]) -> v1.Content:
        block = await asyncio.to_thread(_read_block, file)
        if len(block) <= INLINE:
            return v1.Content(data=block)
        hash, offset = blake3(), 0
        while block:
            await self._pipelined(
                v1.Upload(handle=handle, offset=offset + at, data=block[at : at + MAX_PAYLOAD])
                for at in range(0, len(block), MAX_PAYLOAD)
            )
            hash.update(block)
            offset += len(block)
            block = await asyncio.to_thread(_read_block, file) if len(block) == _BLOCK else b""
        return v1.Content(upload=v1.Uploaded(handle=handle, hash=hash.hexdigest()))

    async def _blocks(self, read: v1.Read, first: v1.ReadResult) -> AsyncIterator[bytes]:
        """All of the range that `first` begins."""
        yield first.data
        next = "Read it again under a new id, or read less of it at once."
        changed = refusal("conflict", f"{read.path!r} changed while it was being read", next, v1.RETRY_LATER)
        same: dict[str, Any] = {"path": read.path, "text": read.text, "encoding": read.encoding}
        for start in range(first.offset + len(first.data), first.end, _BLOCK):
            offsets = range(start, min(start + _BLOCK, first.end), MAX_PAYLOAD)
            reads = (v1.Read(**same, offset=at, length=min(first.end - at, MAX_PAYLOAD)) for at in offsets)
            try:
                pages = await self._pipelined(reads)
            except Error as error:
                # A page is past the end only if the file has shrunk.
                raise (changed if error.code == "invalid_request" else error) from None
            if any(page.version != first.version for page in pages):
                raise changed
            yield b"".join(page.data for page in pages)

    async def _pages(self, action: v1.Action[R]) -> AsyncIterator[R]:
        """For a caller that need not hold all of a result. It moves the action's cursor on."""
        paged: Any = action
        while True:
            page: Any = await self._once(action)
            yield page
            if not page.cursor:
                return
            paged.cursor = page.cursor

    async def _wait_on(self, wait: v1.Wait, result: v1.WaitResult, began: float) -> None:
        limit = wait.timeout_ms if wait.HasField("timeout_ms") else None
        while result.reason == v1.WAIT_REASON_DEADLINE:
            wait.waited_ms, wait.offset = int((time.monotonic() - began) * 1000), result.next_offset
            if limit is not None:
                if wait.waited_ms >= limit:
                    return
                wait.timeout_ms = limit - wait.waited_ms
            later = await self._once(wait)
            later.gap_bytes += result.gap_bytes
            result.CopyFrom(later)

    async def _page_on(self, action: Any, whole: Any) -> None:
        pages = [whole]
        while _has_more(pages[-1]):
            # A history's limit is for all of its pages together.
            if isinstance(action, v1.History) and action.limit:
                if len(pages[-1].steps) >= action.limit:
                    break
                action.limit -= len(pages[-1].steps)
            setattr(action, "after" if _is_feed(whole) else "cursor", pages[-1].cursor)
            if _is_feed(whole):
                action.wait_ms = 0
            pages.append(await self._once(action))
        _join(pages)

    async def _feed(self, command: str, writer: str, offset: int, data: bytes, close: bool) -> int:
        """Sends any amount to a command's stdin, and gives the writer's offset after it."""
        for at in range(0, len(data) or 1, MAX_PAYLOAD):
            part, is_last = data[at : at + MAX_PAYLOAD], at + MAX_PAYLOAD >= len(data)
            action = v1.Input(
                command=command, writer=writer, offset=offset, data=part, close=close and is_last
            )
            offset += len(part)
            while True:
                try:
                    if (await self._once(action)).taken >= offset:
                        break
                except Error as error:
                    if error.code != "busy":
                        raise
                    await asyncio.sleep(PAUSE)
        return offset


def _read_block(file: IO[bytes]) -> bytes:
    """It is short only at the end, which one read of a pipe does not promise."""
    block = b""
    while len(block) < _BLOCK:
        more = file.read(_BLOCK - len(block))
        if more == b"":
            break
        block += more
    return block


async def write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[await asyncio.to_thread(file.write, data) :]


def _is_feed(page: object) -> bool:
    """Whether the page has a cursor even when it is the last so far."""
    return isinstance(page, v1.LogResult | v1.ListGrantsResult)


def _has_more(page: Any) -> bool:
    return bool(page.more if _is_feed(page) else page.cursor)


def _join(pages: list[Any]) -> None:
    """Adds the other pages to the first. Its own totals and digest stay."""
    whole = pages[0]
    if isinstance(whole, v1.BranchDiffResult):
        whole.patch = b"".join(page.patch for page in pages)
    elif isinstance(whole, v1.ExportResult):
        whole.data = b"".join(page.data for page in pages)
    for page in pages[1:]:
        for field, items in page.ListFields():
            if field.message_type and hasattr(items, "extend"):
                for item in items:
                    _append(getattr(whole, field.name), item)
    whole.cursor = pages[-1].cursor
    if _is_feed(whole):
        whole.more = False


def _append(items: Any, item: Any) -> None:
    if isinstance(item, v1.SearchFile) and items and items[-1].path == item.path:
        items[-1].lines.extend(item.lines)
    elif isinstance(item, v1.RepoFileDiff) and item.continued:
        items[-1].patch += item.patch
    elif isinstance(item, v1.Skipped) and (same := [it for it in items if it.reason == item.reason]):
        same[0].count += item.count
    else:
        items.append(item)
