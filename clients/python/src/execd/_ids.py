"""Ids for actions whose caller gave none."""

from __future__ import annotations

import os
import secrets
from collections import deque

from blake3 import blake3

from . import v1
from ._channel import MAX_FRAME

MAX_ID = 128
_MAX_RECEIVED = 64
# The actions whose ids a host keeps, but for `request_grant`, whose id is a handle.
# tests/clients/python.rs compares them with the `execd-proto` crate's.
_RECORDED = {"write", "patch", "edit", "mkdir", "remove", "rename", "exec", "git", "input", "signal", "kill"}
_RECORDED |= {"copy", "create", "start", "stop", "destroy", "rebuild", "repair", "gc", "run_held"}
_RECORDED |= {"create_branch", "commit", "abort", "undo", "update_branch", "import_branch"}
_RECORDED |= {"checkpoint", "rewind", "drop_history", "set_history"}
_RECORDED |= {"allow_grant", "deny_grant", "revoke_grant", "remove_image"}


class MadeUp(str):
    """A random id. It is not sent again once its reply has come, so the host drops that reply."""


def fresh_id() -> str:
    return MadeUp(secrets.token_hex(16))


def digest(text: str | bytes) -> str:
    return blake3(os.fsencode(text)).hexdigest(12)


def part_of(id: str, name: str) -> str:
    """The id for one of the actions that a call takes."""
    return fresh_id() if isinstance(id, MadeUp) else digest(f"{id}\0{name}")


def is_ephemeral(id: str, action: object) -> bool:
    is_handle = isinstance(action, v1.RequestGrant) or (isinstance(action, v1.Exec) and action.detach)
    return isinstance(id, MadeUp) and not is_handle


class Received:
    """The ids whose replies the caller has, and of which the host has not been told."""

    def __init__(self) -> None:
        self._ids: deque[str] = deque()

    def add(self, reply: v1.Reply) -> None:
        """Takes the reply to an ephemeral request. After most errors, its id may be sent again."""
        applied = reply.error.effect == v1.EFFECT_APPLIED
        if (reply.error.action if applied else reply.WhichOneof("result")) in _RECORDED:
            self._ids.append(reply.id)

    def name_in(self, request: v1.Request) -> None:
        """Names as many in a request as it has room for."""
        if self._ids:
            room = (MAX_FRAME - request.ByteSize()) // (MAX_ID + 3)
            request.received.extend(
                self._ids.popleft() for _ in range(min(room, _MAX_RECEIVED, len(self._ids)))
            )

    def final_requests(self) -> list[v1.Request]:
        """Requests that do nothing but name the rest."""
        hellos = []
        while self._ids:
            hellos.append(v1.Request(id=fresh_id(), hello=v1.Hello()))
            self.name_in(hellos[-1])
        return hellos
