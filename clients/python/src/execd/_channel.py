"""The ways to a host: a socket, the user's own, or a command that leads to another machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from asyncio.subprocess import PIPE
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, Protocol

from google.protobuf import json_format

from . import v1
from ._errors import Error, disconnected, refusal

MAX_FRAME = 128 << 10
# How long a command that carries the connection has to end by itself.
_CLOSING = 1.0
# How much a login may print before the first reply.
_MAX_BANNER = 1 << 20
# A short stop of the host is only a delay.
_CHECK_EVERY, _CHECKS = 1.0, 3
# The id of each connection's first request.
GREETING = "hello-from-python"


class Channel(Protocol):
    async def send(self, packet: bytes) -> None: ...

    def send_now(self, packet: bytes) -> None:
        """Sends without waiting, or raises `OSError`."""

    async def receive(self) -> bytes:
        """The next packet. At the end it raises `EOFError` or `OSError`."""

    def stopped_peer(self) -> int | None:
        """The host's pid, if a signal has stopped it."""

    async def close(self) -> None: ...


async def until_stopped(channel: Channel, waits: Callable[[], bool]) -> NoReturn:
    """Raises an error once the host has been stopped for a while in which the caller `waits`."""
    in_a_row = 0
    while in_a_row < _CHECKS:
        await asyncio.sleep(_CHECK_EVERY)
        pid = channel.stopped_peer() if waits() else None
        in_a_row = in_a_row + 1 if pid else 0
    next = f"Have the host's owner run `kill -CONT {pid}`, then ask again under the same id."
    raise refusal("disconnected", "the host has been stopped by a signal", next)


class Socket:
    """One message in each packet."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    @classmethod
    async def connect(cls, path: Path) -> Socket:
        with contextlib.ExitStack() as held, contextlib.ExitStack() as on_failure:
            new = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            new.setblocking(False)
            address = os.fsencode(path)
            if len(address) > 107:
                directory = os.open(path.parent, os.O_PATH)
                held.callback(os.close, directory)
                address = os.fsencode(f"/proc/self/fd/{directory}/{path.name}")
            while True:
                try:
                    new.connect(address)
                except BlockingIOError:
                    # The listener's queue is full, and no event tells when it has room.
                    await asyncio.sleep(0.01)
                else:
                    on_failure.pop_all()
                    return cls(new)

    def peer(self) -> tuple[int, int]:
        """Its pid and uid."""
        pid, uid, _ = struct.unpack("iII", self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, uid

    def stopped_peer(self) -> int | None:
        with contextlib.suppress(OSError):
            pid, _ = self.peer()
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T"):
                return pid
        return None

    def send_now(self, packet: bytes) -> None:
        self._socket.send(packet, socket.MSG_NOSIGNAL)

    async def send(self, packet: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, packet)

    async def receive(self) -> bytes:
        loop = asyncio.get_running_loop()
        try:
            packet = await loop.sock_recv(self._socket, MAX_FRAME)
        except ConnectionResetError:
            # The peer's last packets come after this.
            packet = await loop.sock_recv(self._socket, MAX_FRAME)
        if not packet:
            raise EOFError
        return packet

    async def close(self) -> None:
        self._socket.close()


class Stream:
    """A command's stdin and stdout, with its length in front of each message."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._to, self.stdout = process, process.stdin, process.stdout
        self._has_begun = False

    @classmethod
    async def spawn(cls, argv: Sequence[str], env: dict[str, str] | None = None) -> Stream:
        return cls(
            await asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE, env=env, limit=_MAX_BANNER)
        )

    async def write(self, data: bytes) -> None:
        self._to.write(data)
        await self._to.drain()

    async def send(self, packet: bytes) -> None:
        self.send_now(packet)
        await self._to.drain()

    def send_now(self, packet: bytes) -> None:
        self._to.write(len(packet).to_bytes(4, "big") + packet)

    def stopped_peer(self) -> None:
        """`execctl stdio` looks for that, and answers each request with the error."""

    async def receive(self) -> bytes:
        # A login may print anything first, so the first reply is found by its id, which is its first field.
        start = b"" if self._has_begun else v1.Reply(id=GREETING).SerializeToString()
        length, self._has_begun = 0, True
        with contextlib.suppress(asyncio.LimitOverrunError):
            before = await (self.stdout.readuntil(start) if start else self.stdout.readexactly(4))
            length = int.from_bytes(before.removesuffix(start)[-4:], "big")
        if not len(start) < length <= MAX_FRAME:
            raise OSError("it prints something that is not the protocol")
        return start + await self.stdout.readexactly(length - len(start))

    async def close(self) -> None:
        self._to.close()
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._drain(), _CLOSING)
        finally:
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()

    async def _drain(self) -> None:
        while await self.stdout.read(MAX_FRAME):
            pass
        await self._process.wait()


async def at_socket(path: Path) -> Channel:
    try:
        return await Socket.connect(path)
    except OSError as error:
        next = "Start one there with `execctl serve`, or name no socket to use your own."
        raise disconnected(f"no host answers at {path}: {error}", next) from error


async def through(line: str) -> Channel:
    try:
        # Ctrl-C reaches the whole job, and the caller needs the connection to end its command.
        return await Stream.spawn(["/bin/sh", "-c", f"trap '' INT QUIT; {line}"])
    except OSError as error:
        raise disconnected(f"cannot run `{line}`: {error}") from error


def state_dir() -> Path:
    xdg = Path(os.environ.get("XDG_STATE_HOME", ""))
    named = os.environ.get("EXECD_STATE_DIR")
    return Path(named or (xdg if xdg.is_absolute() else Path.home() / ".local/state") / "execd").absolute()


async def own_host(state: Path, execctl: str, cut_off: bool) -> Channel:
    """Connects to the host of `state`, and has `execctl` start it if none runs."""
    with contextlib.suppress(OSError):
        found = await Socket.connect(state / "host.sock")
        if found.peer()[1] == os.geteuid():
            return found
        await found.close()
    # A host that dies leaves its socket. One that was told to stop is started only for new work.
    if cut_off and not os.path.lexists(state / "host.sock"):  # noqa: ASYNC240
        next = "Send the same id again, which starts a host; it will not run twice."
        raise refusal("disconnected", "the host was shut down before the reply", next)
    env = {**os.environ, "EXECD_STATE_DIR": str(state), "EXECD_SOCKET": ""}
    try:
        starter = await Stream.spawn([execctl, "--json", "call"], env)
    except OSError as error:
        next = "Install execctl on your PATH, or name the socket of a running host."
        raise refusal("not_found", f"cannot start a host with {execctl}: {error}", next) from error
    try:
        # It holds the host up until its stdin closes. Any action that needs no workspace would do.
        with contextlib.suppress(OSError):
            await starter.write(b'{"show": {}}\n')
        reply = v1.Reply()
        with contextlib.suppress(json_format.ParseError):
            json_format.Parse(await starter.stdout.readline(), reply, ignore_unknown_fields=True)
        if reply.HasField("error") and reply.error.action != "show":
            raise Error(reply.error)
        return await at_socket(state / "host.sock")
    finally:
        await starter.close()
