"""A running command: its output as it comes, its input, and its end."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import math
from collections import deque
from collections.abc import Awaitable
from typing import TypeVar

from .. import v1
from .._connection import KILL_TIMEOUT, MAX_GRACE
from .._errors import Error, amended
from .._ids import fresh_id, is_ephemeral, part_of
from ._client import INLINE, PAUSE, Client, result_of
from ._result import MAX_OUTPUT, Gathered, Output, Result

R = TypeVar("R")

_FOREVER = 2**64 - 1


def millis(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class Process:
    """Iterate over it for the output. Leaving its context ends the command, unless that was given an id."""

    def __init__(
        self, client: Client, action: v1.Exec | v1.Git | v1.RunHeld, id: str | None, tied: bool
    ) -> None:
        command = action.exec if isinstance(action, v1.RunHeld) else action
        self._stdin = b""
        if len(command.stdin) > INLINE // 2:
            self._stdin, command.stdin, command.caller.sends_stdin = command.stdin, b"", True
            command.stdin_sha256 = hashlib.sha256(self._stdin).digest()
        chosen = id or client._id_for(action)
        # A caller that gives it back has chosen it.
        self.id, self._is_ephemeral = str(chosen), is_ephemeral(chosen, action)
        self._client, self._is_ours, self._paces = client, not id, command.caller.every_byte
        self._keeps_stdin = isinstance(command, v1.Exec) and command.keep_stdin
        self._merges, self._gathered = command.caller.one_stream, Gathered()
        # If this process dies, a second run of its code may come to join the command.
        grace = MAX_GRACE * 1000 if tied and client._series and not id else 0
        self._reply = client._send(action, chosen, cancel_on_disconnect=tied, cancel_after_ms=grace)
        self._asked: asyncio.Future[v1.Reply] | None = None
        # What has been fetched, up to `_offset`, and not yet given to the caller.
        self._ready: deque[Output] = deque()
        self._ready_bytes = 0
        self._offset, self._log_is_gone, self._exists = 0, False, False
        self._feeder: asyncio.Task[None] | None = None
        self._writer = fresh_id() if id else part_of(chosen, "stdin")
        self._written, self._writing = 0, asyncio.Lock()

    async def _begin(self) -> Process:
        """Waits until the id is known to be this command's, before which no input may be sent."""
        try:
            while not self._exists:
                await self._fetch()
        except BaseException:
            await self.close()
            raise
        if self._stdin:
            self._feeder = asyncio.create_task(self._feed())
        return self

    async def _feed(self) -> None:
        # The command need not read it all, and any other failure shows in its reply too.
        with contextlib.suppress(Error):
            # Under the command's own id, so that a retry skips what was sent.
            await self._client._feed(self.id, self.id, 0, self._stdin, not self._keeps_stdin)

    async def __aenter__(self) -> Process:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Process:
        return self

    async def __anext__(self) -> Output:
        while not self._ready:
            if not await self._fetch():
                raise StopAsyncIteration
        self._ready_bytes -= len(self._ready[0].data)
        return self._ready.popleft()

    def _keep(self, chunk: v1.Chunk) -> None:
        gap = chunk.offset - self._offset
        self._offset = chunk.offset + len(chunk.data)
        # A command that is joined by its id may have been started with two streams.
        self._ready.append(Output(chunk.data[max(-gap, 0) :], chunk.stderr and not self._merges, max(gap, 0)))
        self._ready_bytes += len(self._ready[-1].data)

    async def _reading_ahead(self, work: Awaitable[R]) -> R:
        """Awaits something that the command may not get to while its output is unread."""

        async def read() -> None:
            # The reader meets the error again.
            with contextlib.suppress(Error):
                while self._paces and self._ready_bytes < MAX_OUTPUT and await self._fetch():
                    pass

        reader = asyncio.create_task(read())
        try:
            return await work
        finally:
            reader.cancel()

    async def _fetch(self) -> bool:
        """Takes one step toward more output, and says whether there can be any."""
        if self._reply.done():
            result: v1.ExecResult = result_of(self._reply.result())
            self._exists = True
            unread = [it for it in result.output if it.offset + len(it.data) > self._offset]
            if not unread and self._offset >= result.ending.output_bytes:
                return False
            # A reply that has outlived its host may have no output at all.
            unread = unread or [v1.Chunk(offset=result.ending.output_bytes)]
            if self._log_is_gone or unread[0].offset <= self._offset:
                self._keep(unread[0])
                self._asked = None
                return True
        if self._asked is None:
            wait_ms, taken = _FOREVER if self._exists else 0, self._offset if self._paces else None
            read = v1.Output(command=self.id, offset=self._offset, wait_ms=wait_ms, taken=taken)
            self._asked = self._client._send(read)
        asked, has_ended = self._asked, self._reply.done()
        awaited = [asked] if has_ended else [asked, self._reply]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        # A refusal comes first, and then the output under this id is another command's.
        if self._reply.done() and not has_ended:
            return True
        # Another task was waiting too.
        if self._asked is not asked:
            return True
        reply, self._asked = asked.result(), None
        code, part = reply.error.code, reply.output
        self._exists |= not code
        if part.chunks:
            for chunk in part.chunks:
                self._keep(chunk)
        elif code == "disconnected":
            # The error is a read's, and says nothing of what the command did.
            raise amended(Error(reply.error), self.id, v1.EFFECT_UNKNOWN)
        elif has_ended and code != "busy":
            self._log_is_gone = True
        elif has_ended:
            await asyncio.sleep(PAUSE)
        elif code or part.HasField("ending"):
            # It has yet to start, or is over, or what broke the log has broken it too. Its reply will tell.
            await asyncio.wait([self._reply], timeout=PAUSE)
        return True

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> Result:
        """Waits for the end. The result has the output that was not iterated over, up to a limit."""
        async for output in self:
            self._gathered.add(output, max_output)
        await self.close()
        reply = self._reply.result()
        self._discard(self._reply)
        return Result(self.id, reply.replayed, self._gathered.parts(), result_of(reply), reply.behind)

    async def wait_for(self, pattern: str, *, timeout: float | None = None, offset: int = 0) -> v1.WaitResult:
        """Waits until a regular expression matches the output, the command ends or the time is up."""
        timeout_ms = None if timeout is None else millis(timeout)
        wait = v1.Wait(command=self.id, pattern=pattern, timeout_ms=timeout_ms, offset=offset)
        return await self._reading_ahead(self._client.call(wait))

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Sends any amount to stdin, which needs `keep_stdin` or `tty`, and with `close` ends it."""
        await self._reading_ahead(self._write(data.encode() if isinstance(data, str) else data, close))

    async def _write(self, data: bytes, close: bool) -> None:
        async with self._writing:
            if self._feeder:
                await asyncio.wait([self._feeder])
            writer, offset = self._writer, self._written
            # After a write that is cut short the offset is unknown, so the next one has a new writer.
            self._writer, self._written = fresh_id(), 0
            self._written = await self._client._feed(self.id, writer, offset, data, close)
            self._writer = writer

    async def screen(self) -> str:
        """What the command's terminal shows."""
        return (await self._client.call(v1.Screen(command=self.id))).text

    async def signal(self, number: int) -> None:
        await self._client.call(v1.Signal(command=self.id, signal=number))

    async def kill(self) -> None:
        """Ends the command and all that it started."""
        await self._client.call(v1.Kill(command=self.id))

    async def close(self) -> None:
        """Stops following the command, and ends it if it runs and was given no id."""
        if self._feeder:
            self._feeder.cancel()
        # All is sent before the first `await`, since under anyio each one of a clean-up is cancelled.
        sent = []
        with contextlib.suppress(Error):
            result = result_of(self._reply.result()) if self._reply.done() else None
            if self._is_ours and result is None:
                sent.append(self._client._send(v1.Kill(command=self.id)))
                for reply in (sent[0], self._reply):
                    reply.add_done_callback(self._discard)
            # A caller with an id may come back for the rest of the output.
            has_all = result and self._offset >= result.ending.output_bytes and not self._ready
            is_wanted = not self._is_ours and not has_all
            if self._paces and not is_wanted and (result is None or result.omitted_bytes):
                sent.append(
                    self._client._send(v1.Output(command=self.id, offset=self._offset, taken=_FOREVER))
                )
        if sent:
            await asyncio.wait(sent, timeout=KILL_TIMEOUT)

    def _discard(self, reply: asyncio.Future[v1.Reply]) -> None:
        """Lets the host drop the id of a reply that nobody wants."""
        if reply is not self._reply or self._is_ephemeral:
            self._client._connection.received.add(reply.result())
