"""Arguments and edits that are larger than a frame. This splits them as the `execd-proto` crate does."""

from __future__ import annotations

from collections.abc import Iterable, MutableSequence
from typing import Any

from . import v1

FEATURE = "more"
MAX_BYTES = 32 << 20
DETAIL = "upload"
# All clients agree on these three, so each can retry another's id.
_INLINE, _HEAD, _FRAMING = 96 << 10, 1024, 4


def split_off(request: v1.Request) -> tuple[bytes, v1.Uploaded] | None:
    """Takes out what would not fit a frame. Gives the bytes to upload, and the field that is to name them."""
    name = request.WhichOneof("action")
    if name == "edit":
        edits = request.edit.edits
        if request.edit.ByteSize() <= _INLINE or any(it.HasField("more") for it in edits):
            return None
        data, path = request.edit.SerializeToString(), edits[0].path
        del edits[:]
        return data, edits.add(path=path).more
    if name not in ("exec", "git", "run_held"):
        return None
    command: Any = request.run_held.exec if name == "run_held" else getattr(request, name)
    words = command.args if name == "git" else [*command.argv, command.shell]
    size = len(command.stdin) + _size([*words, *command.env, *command.env.values()])
    if size <= _INLINE or command.HasField("more"):
        return None
    if name == "git":
        data = v1.Git(args=_tail(command.args)).SerializeToString()
    else:
        head = command.shell.encode()[:_HEAD].decode(errors="ignore")
        data = v1.Exec(argv=_tail(command.argv), shell=command.shell[len(head) :]).SerializeToString()
        command.shell = head
    return (data, command.more) if data else None


def is_lost(reply: v1.Reply) -> bool:
    """Whether the action was refused for want of its upload, which goes with a host or a cell."""
    return reply.error.effect == v1.EFFECT_NONE and DETAIL in reply.error.details


def _size(texts: Iterable[str]) -> int:
    return sum(len(text.encode()) + _FRAMING for text in texts)


def _tail(words: MutableSequence[str]) -> list[str]:
    """Takes out the words that follow the head, which has at least one."""
    kept, end = 0, 0
    while kept < len(words) and (end := end + _size([words[kept]])) <= _HEAD:
        kept += 1
    tail = list(words[max(kept, 1) :])
    del words[max(kept, 1) :]
    return tail
