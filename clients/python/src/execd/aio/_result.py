"""A command's output, and what became of it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal

from .. import v1
from .._errors import amended, refusal

MAX_OUTPUT = 64 << 20


@dataclass(frozen=True)
class Output:
    """A run of bytes from one stream. It may end inside a character."""

    data: bytes
    stderr: bool
    gap_bytes: int = 0
    """How many bytes were dropped just before these, from either stream."""


class Gathered:
    """Output, of which the middle goes when there is too much."""

    def __init__(self) -> None:
        self._head: list[Output] = []
        self._tail: deque[Output] = deque()
        self._size = self._dropped = 0

    def add(self, output: Output, limit: int) -> None:
        if not self._tail and not self._dropped and (room := limit // 2 - self._size) > 0:
            self._head.append(Output(output.data[:room], output.stderr, output.gap_bytes))
            self._size += len(self._head[-1].data)
            output = Output(output.data[room:], output.stderr)
        if output.data or output.gap_bytes:
            self._tail.append(output)
            self._size += len(output.data)
        while self._size > limit and self._tail:
            first = self._tail.popleft()
            cut = min(len(first.data), self._size - limit)
            self._size, self._dropped = self._size - cut, self._dropped + cut + first.gap_bytes
            if cut < len(first.data):
                self._tail.appendleft(Output(first.data[cut:], first.stderr))

    def parts(self) -> tuple[Output, ...]:
        gap = [Output(b"", False, self._dropped)] if self._dropped else []
        return (*self._head, *gap, *self._tail)


@dataclass(frozen=True, repr=False)
class Result:
    """What became of a command."""

    id: str
    replayed: bool
    parts: tuple[Output, ...]
    """The output that was kept, in order, with its gaps."""
    proto: v1.ExecResult
    """The rest: `ending`, and for a held run `branch`, `changes`, `committed` and `not_committed`."""
    behind: str = ""
    """If not empty, it ran in a branch that lacks some of its workspace's changes, and this says why."""

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in ("id", "exit_code", "ok", "replayed", "omitted_bytes")}
        shown |= {"stdout": self.excerpt("stdout"), "stderr": self.excerpt("stderr")}
        shown |= {"walls": self.walls} if self.walls else {}
        return f"Result({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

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

    @cached_property
    def omitted_bytes(self) -> int:
        """How much of the output was lost. If any was, `stdout`, `stderr` and `text` raise `too_large`."""
        return sum(it.gap_bytes for it in self.parts)

    @cached_property
    def stdout(self) -> bytes:
        return self._whole(stderr=False)

    @cached_property
    def stderr(self) -> bytes:
        return self._whole(stderr=True)

    @property
    def text(self) -> str:
        """Its stdout, with U+FFFD for what is not UTF-8."""
        return self.stdout.decode(errors="replace")

    def excerpt(self, stream: Literal["stdout", "stderr", "both"] = "both") -> str:
        """The text that was kept, with a line in place of each gap. It is for reading, and never raises."""
        wanted = {"stdout": [False], "stderr": [True], "both": [False, True]}[stream]
        pieces: list[int | bytes] = []
        for part in self.parts:
            pieces += filter(None, (part.gap_bytes, part.data if part.stderr in wanted else b""))
        kept = bytearray()
        for is_gap, run in groupby(pieces, key=lambda it: isinstance(it, int)):
            if is_gap:
                kept += b"\n[%d bytes of output are left out]\n" % sum(map(int, run))
            else:
                kept += b"".join(map(bytes, run))
        return kept.decode(errors="replace")

    def _whole(self, stderr: bool) -> bytes:
        if self.omitted_bytes:
            message = f"the command ran, and {self.omitted_bytes} bytes of its output were not kept"
            next = "Take `excerpt()`. For all of it, raise `max_output`, use `start`, or send it to a file."
            if self.replayed:
                next = "Take `excerpt()`. A replay may lack the middle, so send long output to a file."
            raise amended(refusal("too_large", message, next), self.id, v1.EFFECT_APPLIED)
        return b"".join(it.data for it in self.parts if it.stderr == stderr)
