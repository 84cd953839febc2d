"""One lasting connection: it matches replies by id, and after a loss sends the same ids again."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from . import _caller, v1
from ._channel import GREETING, MAX_FRAME, Channel, until_stopped
from ._errors import Error, amended, disconnected, refusal
from ._ids import MAX_ID, Received, fresh_id

R = TypeVar("R")

# How long a caller that is leaving waits for its command to be ended.
KILL_TIMEOUT = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
MAX_GRACE = 60
# Time enough to connect again on this machine.
_LOCAL_GRACE_MS = 2000
_LOSSES = (EOFError, OSError, DecodeError)

# It is told whether a request was cut off.
Dial = Callable[[bool], Awaitable[Channel]]
# The event loop holds its tasks only weakly.
_closing: set[asyncio.Task[None]] = set()


@dataclass(eq=False)
class _Pending:
    request: v1.Request
    reply: asyncio.Future[v1.Reply]
    sends: int = 0
    # For `open` and `narrow`, which hold only for one connection: the workspace that they gave.
    gave: str | None = None

    def fail(self, error: Error) -> None:
        if not self.reply.done():
            proto = amended(error, "", v1.EFFECT_UNKNOWN if self.sends else v1.EFFECT_NONE).proto
            proto.action = self.request.WhichOneof("action") or ""
            self.reply.set_result(v1.Reply(id=self.request.id, error=proto))


class Connection:
    def __init__(self, dial: Dial, timeout: float, via: str | None) -> None:
        self._dial, self._timeout, self._via = dial, timeout, via
        self._loop = asyncio.get_running_loop()
        # What a new connection is sent, in the order first asked: so nothing that followed a `narrow` can
        # ever come before it.
        self._to_resend: dict[_Pending, None] = {}
        self._unsent: asyncio.Queue[_Pending] = asyncio.Queue()
        self._waiting: dict[str, deque[_Pending]] = {}
        # Workspaces that this connection could not have again as they were: the request for each, and why.
        self._lapsed: dict[str, tuple[v1.Request, Error]] = {}
        self.received = Received()
        # The host is the user's own, and has yet to be compared with this process.
        self._may_replace = False
        self._driver: asyncio.Task[None] | None = None
        self._closed = False
        self._failing_since: float | None = None
        self.losses = 0

    async def connect(self, is_own: bool) -> None:
        self._may_replace = is_own
        self._driver = asyncio.create_task(self._drive(await self._greet()))
        try:
            # A task that is cancelled before it has begun would not close the channel.
            await asyncio.sleep(0)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """It goes on if its caller is cancelled, as under anyio each `await` of a clean-up is."""
        self._closed = True
        closing = asyncio.create_task(self._finish())
        _closing.add(closing)
        closing.add_done_callback(_closing.discard)
        await asyncio.shield(closing)

    async def _finish(self) -> None:
        try:
            if kills := [it.reply for it in self._to_resend if it.request.HasField("kill")]:
                await asyncio.wait(kills, timeout=KILL_TIMEOUT)
        finally:
            self._fail_all(_closed())
            if self._driver:
                self._driver.cancel()
                await asyncio.wait([self._driver])

    def send(self, request: v1.Request) -> asyncio.Future[v1.Reply]:
        """Queues a request at once. A failure of the connection comes as a reply with an error."""
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("this connection belongs to another process or event loop; connect again")
        if not 0 < len(request.id.encode()) <= MAX_ID:
            raise refusal("invalid_request", "the id is too long", f"Use an id of 1 to {MAX_ID} bytes.")
        # To the host a dropped link looks like a caller that exited, so it must wait while we reconnect.
        if request.cancel_on_disconnect and self._via:
            grace = int(min(max(self._timeout, 0), MAX_GRACE) * 1000)
            request.cancel_after_ms = max(request.cancel_after_ms, grace)
        elif request.cancel_on_disconnect and request.ephemeral:
            request.cancel_after_ms = _LOCAL_GRACE_MS
        _caller.complete(request, is_local=not self._via)
        if request.ByteSize() > MAX_FRAME:
            next = "Send less at once; put large text in a file or a patch."
            raise refusal("too_large", f"the request is larger than {MAX_FRAME} bytes", next)
        if self._closed:
            raise _closed()
        if not request.HasField("open") and not request.HasField("narrow"):
            self.received.name_in(request)
        asked = _Pending(request, self._loop.create_future())
        self._to_resend[asked] = None
        self._unsent.put_nowait(asked)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive(None))
        return asked.reply

    async def _greet(self) -> Channel:
        """A channel on which a host has answered."""
        channel = await self._dial(any(it.sends and not it.reply.done() for it in self._to_resend))
        try:
            reply = await _exchange(channel, v1.Request(id=GREETING, hello=v1.Hello()))
            if reply.HasField("error"):
                raise Error(reply.error)
            if not reply.hello.version:
                raise OSError("it echoes what is sent, as a terminal does")
            if not await self._replace_if_stricter(channel, reply.hello):
                return channel
        except BaseException as error:
            await channel.close()
            if not isinstance(error, _LOSSES):
                raise
            why = "the connection closed" if isinstance(error, EOFError) else error
            if self._via:
                next = "Run that by hand: it must reach the machine, pass stdin on, and find execctl there."
                raise disconnected(f"no host answers through `{self._via}`: {why}", next) from error
            raise disconnected(f"no host answered: {why}", "Check the way to it, and try again.") from error
        await channel.close()
        return await self._greet()

    async def _replace_if_stricter(self, channel: Channel, hello: v1.HelloResult) -> bool:
        """Shuts down the user's own host, if that is idle and stricter than this process."""
        may_replace, self._may_replace = self._may_replace, False
        if not (
            may_replace and hello.HasField("process_limits") and _caller.has_more_than(hello.process_limits)
        ):
            return False
        with contextlib.suppress(*_LOSSES):
            shutdown = v1.Request(id=fresh_id(), shutdown=v1.Shutdown(only_if_unused=True))
            return not (await _exchange(channel, shutdown)).HasField("error")
        return True

    async def _drive(self, channel: Channel | None) -> None:
        """Serves one connection after another, until one ends with nothing left to wait for."""
        pause, self._failing_since = 0.0, None
        while True:
            try:
                if channel is None:
                    channel = await asyncio.wait_for(self._greet(), self._timeout or None)
                await self._serve(channel)
                why = disconnected("the connection closed before the reply")
            except asyncio.TimeoutError:
                why = disconnected("no host answered in time")
            except Error as error:
                why = error
            channel = None
            if self._failing_since is None:
                pause, self._failing_since = 0.0, self._loop.time()
            if why.retry != "later" or self._loop.time() - self._failing_since >= self._timeout:
                self._fail_all(why)
            if all(asked.reply.done() for asked in self._to_resend):
                return
            await asyncio.sleep(pause)
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)

    async def _serve(self, channel: Channel) -> None:
        self._unsent, self._waiting, self._lapsed = asyncio.Queue(), {}, {}
        for asked in self._to_resend:
            self._unsent.put_nowait(asked)
        began, sender = self._loop.time(), asyncio.create_task(self._send_all(channel))
        try:
            with contextlib.suppress(*_LOSSES):
                await _unless_stopped(channel, self._deliver_all(channel), lambda: bool(self._waiting))
        except asyncio.CancelledError:
            self._send_last(channel)
            raise
        finally:
            self.losses += 1
            if self._loop.time() - began > _LONGEST_PAUSE:
                self._failing_since = None
            sender.cancel()
            await asyncio.wait([sender])
            await channel.close()

    def _send_last(self, channel: Channel) -> None:
        """Sends pending kills and acknowledgements, when the client is closed or its event loop ends."""
        kills = [it.request for it in self._to_resend if it.request.HasField("kill") and not it.sends]
        with contextlib.suppress(OSError):
            for request in [*kills, *self.received.final_requests()]:
                channel.send_now(request.SerializeToString())

    async def _deliver_all(self, channel: Channel) -> None:
        while True:
            self._deliver(v1.Reply.FromString(await channel.receive()))
            # A socket that always has more would never let the callers run.
            await asyncio.sleep(0)

    async def _send_all(self, channel: Channel) -> None:
        async def send(asked: _Pending) -> None:
            asked.sends += 1
            self._waiting.setdefault(asked.request.id, deque()).append(asked)
            await channel.send(asked.request.SerializeToString())

        async def regain(workspace: str, request: v1.Request) -> None:
            again = _Pending(request, self._loop.create_future())
            await send(again)
            if (reply := await again.reply).HasField("error"):
                self._lapsed[workspace] = request, Error(reply.error)
            elif request.HasField("open"):
                self._lapsed.pop(workspace, None)

        # The receiver sees the end too, once it has the replies that came before.
        with contextlib.suppress(OSError):
            is_agent = False
            while True:
                asked = await self._unsent.get()
                workspace = asked.request.workspace
                is_agent |= asked.request.HasField("narrow")
                if asked.gave:
                    await regain(asked.gave, asked.request)
                    continue
                # What was in the way may be gone. An agent can open nothing.
                if workspace in self._lapsed and not is_agent:
                    await regain(workspace, self._lapsed[workspace][0])
                if workspace in self._lapsed:
                    asked.fail(self._lapsed[workspace][1])
                elif asked.sends and asked.request.HasField("shutdown"):
                    asked.fail(disconnected("the connection closed", "See whether the host still runs."))
                if asked.reply.done() and not asked.request.HasField("narrow"):
                    self._to_resend.pop(asked, None)
                else:
                    await send(asked)

    def _deliver(self, reply: v1.Reply) -> None:
        waiting = self._waiting.get(reply.id)
        if not waiting:
            return
        # A second request under a running id may be refused while the first still waits.
        asked = waiting.pop() if reply.error.code == "id_conflict" else waiting.popleft()
        if not waiting:
            del self._waiting[reply.id]
        if asked in self._to_resend and not asked.reply.done():
            self._failing_since = None
        if asked in self._to_resend:
            self._settle(asked, reply)
        if asked.sends > 1 and reply.error.code in ("stale_workspace", "destroyed", "busy"):
            # These come before the id is looked up, so they say nothing of the first sending.
            reply.error.effect = v1.EFFECT_UNKNOWN
        if not asked.reply.done():
            asked.reply.set_result(reply)

    def _settle(self, asked: _Pending, reply: v1.Reply) -> None:
        """Keeps an answered request for later connections, if they need it."""
        if reply.HasField("narrow"):
            asked.gave, asked.request.incarnation = asked.request.narrow.name, reply.narrow.incarnation
        elif asked.request.HasField("narrow"):
            # It left the connection with no workspace, and must not do better next time.
            asked.request.narrow.name = ""
        elif reply.HasField("open"):
            name = reply.open.name
            for earlier in [it for it in self._to_resend if it.gave == name and it.request.HasField("open")]:
                del self._to_resend[earlier]
            asked.gave = name
            self._lapsed.pop(name, None)
        else:
            del self._to_resend[asked]

    def _fail_all(self, why: Error) -> None:
        for asked in list(self._to_resend):
            asked.fail(why)
            if not asked.gave and not asked.request.HasField("narrow"):
                del self._to_resend[asked]


async def _exchange(channel: Channel, request: v1.Request) -> v1.Reply:
    """One request on a channel that nothing else is using yet."""
    # A host that turns the connection away may already have said why, and closed.
    with contextlib.suppress(OSError):
        await channel.send(request.SerializeToString())
    return v1.Reply.FromString(await _unless_stopped(channel, channel.receive(), lambda: True))


async def _unless_stopped(channel: Channel, work: Coroutine[Any, Any, R], waits: Callable[[], bool]) -> R:
    working, watching = asyncio.create_task(work), asyncio.create_task(until_stopped(channel, waits))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return (working if working.done() else watching).result()
    finally:
        watching.cancel()
        if working.cancel():
            # The event loop must let go of the socket before that is closed.
            await asyncio.wait([working])


def _closed() -> Error:
    return disconnected(
        "this client was closed", "Connect again and send the same id; it will not run twice."
    )
