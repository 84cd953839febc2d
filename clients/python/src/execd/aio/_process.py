"""A running command: its output as it comes, its input, and its end."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from .. import v1
from .._connection import KILL_TIMEOUT
from .._errors import Error, amended
from .._ids import fresh_id, is_ephemeral
from ._client import INLINE, PAUSE, Client, result_of

R = TypeVar("R")

MAX_OUTPUT = 64 << 20
_FOREVER = 2**64 - 1


def millis(seconds: float) -> int:
    return math.ceil(seconds * 1000)


@dataclass(frozen=True)
class Output:
    """A run of bytes from one stream. It may end inside a character."""

    data: bytes
    stderr: bool
    gap_bytes: int = 0
    """How many bytes were dropped just before these."""


@dataclass(frozen=True, repr=False)
class Result:
    """What became of a command."""

    id: str
    replayed: bool
    stdout: bytes
    stderr: bytes
    omitted_bytes: int
    """How many bytes from the middle of the output are in neither."""
    proto: v1.ExecResult
    """The rest: `ending`, and for a held run `branch`, `changes`, `committed` and `not_committed`."""
    behind: str = ""
    """If not empty, it ran in a branch that lacks some of its workspace's changes, and this says why."""

    def __repr__(self) -> str:
        names = ["id", "exit_code", "ok", "replayed", "stdout", "stderr", "omitted_bytes"]
        names += ["walls"] if self.walls else []
        return f"Result({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def exit_code(self) -> int:
        """As `execctl run` gives it: 128+n for signal n, 124 on timeout, 126 or 127 if it did not start."""
        ending = self.proto.ending
        not_started = 127 if ending.not_started.not_found else 126
        codes = {"exit_code": ending.exit_code, "signal": 128 + ending.signal, "timed_out": 124}
        return {**codes, "not_started": not_started}.get(ending.WhichOneof("how") or "", 125)

    @property
    def ok(self) -> bool:
        """It exited with 0, none of it was killed, and no commit of its changes was refused."""
        ending = self.proto.ending
        cut_short = ending.killed or ending.out_of_memory or ending.out_of_processes
        return self.exit_code == 0 and not cut_short and not self.proto.HasField("not_committed")

    @property
    def walls(self) -> list[v1.Wall]:
        """The walls that it seems to have met. Each has a `message`, and maybe the `grant` that opens it."""
        return list(self.proto.ending.walls)

    @property
    def text(self) -> str:
        """Its stdout, with U+FFFD for what is not UTF-8."""
        return self.stdout.decode(errors="replace")


class Process:
    """Iterate over it for the output. Leaving its context ends the command, unless that was given an id."""

    def __init__(
        self, client: Client, action: v1.Exec | v1.Git | v1.RunHeld, id: str | None, tied: bool
    ) -> None:
        command = action.exec if isinstance(action, v1.RunHeld) else action
        chosen = id or fresh_id()
        # A caller that gives it back has chosen it.
        self.id, self._is_ephemeral = str(chosen), is_ephemeral(chosen, action)
        self._client, self._is_ours, self._paces = client, not id, command.caller.every_byte
        self._stdin = b""
        if len(command.stdin) > INLINE // 2:
            self._stdin, command.stdin, command.caller.sends_stdin = command.stdin, b"", True
        self._keeps_stdin = isinstance(command, v1.Exec) and command.keep_stdin
        self._reply = client._send(action, chosen, cancel_on_disconnect=tied)
        self._asked: asyncio.Future[v1.Reply] | None = None
        # What has been fetched, up to `_offset`, and not yet given to the caller.
        self._ready: deque[Output] = deque()
        self._ready_bytes = 0
        self._offset, self._log_is_gone, self._exists = 0, False, False
        self._feeder: asyncio.Task[None] | None = None
        self._writer, self._written, self._writing = fresh_id(), 0, asyncio.Lock()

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
        self._ready.append(Output(chunk.data[max(-gap, 0) :], chunk.stderr, max(gap, 0)))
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
            if not unread:
                return False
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
        """Waits for the end. The result has the output not yet read, or its head and tail past a limit."""
        head: list[Output] = []
        tail: deque[Output] = deque()
        size = omitted = 0
        async for output in self:
            size, omitted = size + len(output.data), omitted + output.gap_bytes
            (tail if tail or size > max_output // 2 else head).append(output)
            while size > max_output:
                first = tail.popleft()
                cut = min(len(first.data), size - max_output)
                size, omitted = size - cut, omitted + cut
                if cut < len(first.data):
                    tail.appendleft(Output(first.data[cut:], first.stderr))
        await self.close()
        reply, kept = self._reply.result(), [*head, *tail]
        if self._is_ephemeral:
            self._client._connection.received.add(reply)
        stdout, stderr = (b"".join(it.data for it in kept if it.stderr == which) for which in (False, True))
        return Result(self.id, reply.replayed, stdout, stderr, omitted, result_of(reply), reply.behind)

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
        self._client._connection.received.add(reply.result())
