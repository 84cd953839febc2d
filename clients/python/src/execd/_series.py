"""Ids that are the same each time that the same code runs under the same key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from . import v1
from ._errors import Error
from ._ids import _RECORDED, digest


class Series:
    """Actions with effects are numbered, so that a run which goes another way gets `id_conflict`.

    A host keeps no refusal, and a query's answer only for a while. `notes` is a directory that keeps them.
    A query is named by what it asks, so that a run without notes may poll less often than the first.
    """

    def __init__(self, key: str, notes: Path | None = None) -> None:
        self._prefix, self._notes = digest(key), notes
        self._effects, self._queries = 0, Counter[str]()

    def next(self, name: str, action: v1.Action[object]) -> str:
        if _has_effects(name):
            self._effects += 1
            self._queries.clear()
            return f"{self._prefix}-{self._effects}"
        asked = _asked(name, action)
        self._queries[asked] += 1
        return f"{self._prefix}-{self._effects}-{asked}-{self._queries[asked]}"

    async def perform(
        self, name: str, action: v1.Action[object], ask: Callable[[str], Awaitable[v1.Reply]]
    ) -> v1.Reply:
        id = self.next(name, action)
        if not self._notes:
            return await ask(id)
        note = self._notes / f"{id}.{_asked(name, action)}"
        if note.exists():
            return v1.Reply.FromString(note.read_bytes())
        try:
            reply = await ask(id)
            if not _has_effects(name):
                _keep(note, reply)
            return reply
        except Error as error:
            if error.effect == "none" and error.retry != "later":
                _keep(note, v1.Reply(id=id, error=error.proto))
            raise


def _has_effects(name: str) -> bool:
    return name in _RECORDED or name == "request_grant"


def _asked(name: str, action: v1.Action[object]) -> str:
    return digest(name.encode() + action.SerializeToString(deterministic=True))


def _keep(note: Path, reply: v1.Reply) -> None:
    note.parent.mkdir(0o700, parents=True, exist_ok=True)
    (new := note.with_name(f"{note.name}.new")).write_bytes(reply.SerializeToString())
    new.rename(note)
