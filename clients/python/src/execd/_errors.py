"""The one exception."""

from __future__ import annotations

import errno
from typing import Literal

from . import v1

Effect = Literal["none", "applied", "unknown"]
Retry = Literal["never", "later", "after_change"]

_EFFECTS: dict[int, Effect] = {v1.EFFECT_NONE: "none", v1.EFFECT_APPLIED: "applied"}
_RETRIES: dict[int, Retry] = {v1.RETRY_LATER: "later", v1.RETRY_AFTER_CHANGE: "after_change"}
_ERRNOS = {name: number for name, number in vars(errno).items() if name.startswith("E")}


class Error(Exception):
    """An action was refused or failed. A command that exits badly is no error."""

    def __init__(self, proto: v1.Error, id: str = "") -> None:
        super().__init__(proto, id)
        self.proto = proto
        self.id = id
        """The action's id. Sending it again under this id cannot run it twice."""
        self.code = proto.code
        self.message = proto.message
        self.effect = _EFFECTS.get(proto.effect, "unknown")
        self.retry = _RETRIES.get(proto.retry, "never")
        self.next = proto.next
        self.details = dict(proto.details)
        self.errno: int | None = _ERRNOS.get(self.details.get("errno", ""))
        """What the system call would have failed with, such as `errno.ENOENT`, if this is about a file."""
        self.grant = proto.grant if proto.HasField("grant") else None
        """Not set by this version. What a command was refused is in its result's `denied`."""

    def __str__(self) -> str:
        return f"error[{self.code}]: {self.message}\nnext: {self.next}"


def refusal(code: str, message: str, next: str, retry: v1.Retry = v1.RETRY_AFTER_CHANGE) -> Error:
    return Error(v1.Error(code=code, message=message, next=next, effect=v1.EFFECT_NONE, retry=retry))


def disconnected(message: str, next: str = "Send the same id again; it will not run twice.") -> Error:
    return refusal("disconnected", message, next, v1.RETRY_LATER)


def amended(error: Error, id: str, effect: v1.Effect) -> Error:
    """The same error, as it concerns another action."""
    proto = v1.Error()
    proto.CopyFrom(error.proto)
    proto.effect = effect
    return Error(proto, id)
