"""A host, and its workspaces."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
import shlex
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, TypedDict

from .. import _channel, v1
from .._caller import CERTIFICATES, FOR_COMMAND, FOR_WORKSPACE, registries, upstream, variables
from .._connection import Connection, Dial
from .._errors import Error, amended, refusal
from .._paths import AnyPath, decode_path, encode_path
from .._program import find_execctl
from ._branch import Branch, create_branch
from ._client import MAX_PAYLOAD, Client
from ._result import MAX_OUTPUT, Result
from ._tree import Command, Options, Tree

if TYPE_CHECKING:
    from typing_extensions import Unpack

Disposition = Literal["commit", "abort", "keep"]

_DISPOSITIONS = {"commit": v1.DISPOSITION_COMMIT, "abort": v1.DISPOSITION_ABORT, "keep": v1.DISPOSITION_KEEP}

_LOCAL_IMAGES = ("oci", "docker-archive", "dir")

# A branch's stream ends with a checksum of this length.
_CHECKSUM = 32


class Route(TypedDict, total=False):
    """The way to a host. By default it is the one at `EXECD_SOCKET`, or else the user's own."""

    socket: AnyPath | None
    via: str | Sequence[str] | None
    """A shell line or a list of words that leads to another machine, such as `ssh box`."""
    execctl: AnyPath
    """The program, here or there, if it is neither installed with this package nor on the PATH."""
    reconnect_for: float
    """For how many seconds to try again after a lost connection. 30 by default."""


async def connect(**route: Unpack[Route]) -> Host:
    """Connects to a host. The user's own is started if it does not run."""
    if unknown := route.keys() - Route.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    dial, via = _dial(route)
    connection = Connection(dial, route.get("reconnect_for", 30.0), via)
    await connection.connect(is_own=not (via or route.get("socket") or os.environ.get("EXECD_SOCKET")))
    return Host(connection, is_local=via is None)


async def open(
    directory: AnyPath = ".",
    *,
    policy: v1.Policy | None = None,
    backend: str = "",
    image: str = "",
    workdir: str = "",
    **route: Unpack[Route],
) -> Workspace:
    """A directory's workspace, on a connection of its own that closes with it."""
    host = await connect(**route)
    try:
        workspace = await host.open(directory, policy=policy, backend=backend, image=image, workdir=workdir)
    except BaseException:
        await host.close()
        raise
    workspace._owns_connection = True
    return workspace


def _dial(route: Route) -> tuple[Dial, str | None]:
    """The way to a host, and its shell line if it has one."""
    execctl, socket, via = os.fsdecode(route.get("execctl", "execctl")), route.get("socket"), route.get("via")
    if via is not None:
        line = via.strip() if isinstance(via, str) else shlex.join(via)
        if socket or not line:
            raise refusal("invalid_request", "`via` is empty, or has a socket too", "Name one way to a host.")
        line = f"{line} {shlex.quote(execctl)} stdio"
        return lambda _: _channel.through(line), line
    if socket := socket or os.environ.get("EXECD_SOCKET"):
        path = Path(os.fsdecode(socket)).absolute()
        return lambda _: _channel.at_socket(path), None
    program = execctl if "execctl" in route else find_execctl()
    return functools.partial(_channel.own_host, _channel.state_dir(), program), None


class Host(Client):
    """A connection to a host. Its workspaces and branches share it."""

    def __init__(self, connection: Connection, is_local: bool) -> None:
        super().__init__(connection)
        self._is_local = is_local

    async def __aenter__(self) -> Host:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. Commands and branches stay as they are."""
        await self._connection.close()

    async def open(
        self,
        directory: AnyPath = ".",
        *,
        policy: v1.Policy | None = None,
        backend: str = "",
        image: str = "",
        workdir: str = "",
    ) -> Workspace:
        """A directory's workspace, made on first use. It stays up while this connection does."""
        given, policy = self._absolute(directory), self._policy(policy, image, workdir)
        open = v1.Open(directory=encode_path(given), policy=policy, backend=backend, caller=self._caller())
        info = await self.call(open)
        return Workspace(self, info.name, info, given)

    async def create(
        self,
        name: str,
        directory: AnyPath | None = None,
        *,
        policy: v1.Policy | None = None,
        backend: str = "",
        image: str = "",
        workdir: str = "",
        id: str | None = None,
    ) -> Workspace:
        """Makes a named workspace, which runs until it is stopped. In an image it needs no directory."""
        given, policy = (
            "" if directory is None else self._absolute(directory),
            self._policy(policy, image, workdir),
        )
        create = v1.Create(name=name, policy=policy, backend=backend, caller=self._caller())
        create.directory = encode_path(given)
        return Workspace(self, name, await self.call(create, id=id), given)

    async def pull_image(self, name: str, *, if_missing: bool = False) -> v1.Image:
        """Fetches an image, or brings it up to date. A workspace pulls one that is missing by itself."""
        return await self.call(
            v1.PullImage(name=self._image(name), caller=self._caller(), if_missing=if_missing)
        )

    async def images(self) -> list[v1.Image]:
        return list((await self.call(v1.ListImages())).images)

    async def remove_image(self, name: str) -> v1.Image:
        return await self.call(v1.RemoveImage(name=self._image(name)))

    async def workspace(self, name: str) -> Workspace:
        """The workspace that has this name now, and no later one."""
        return Workspace(self, name, await self.call(v1.Show(name=name)))

    async def workspaces(self) -> list[v1.Workspace]:
        return list((await self.call(v1.ListWorkspaces())).workspaces)

    async def grants(self, workspace: str = "", *, all: bool = False) -> list[v1.Grant]:
        """The requests that are pending or in force, or with `all` the closed ones too."""
        return list((await self.call(v1.ListGrants(name=workspace, all=all))).grants)

    async def requests(self, workspace: str = "") -> AsyncGenerator[v1.Grant, None]:
        """Each request that waits for an answer, now or later."""
        follow = v1.ListGrants(name=workspace, wait_ms=60_000)
        while True:
            page = await self.call(follow)
            follow.after = page.cursor
            for grant in page.grants:
                if grant.state == v1.GRANT_STATE_PENDING:
                    yield grant

    async def allow(
        self,
        grant: v1.Grant,
        *,
        part: v1.Policy | None = None,
        note: str = "",
        term: v1.GrantTerm = v1.GRANT_TERM_UNSPECIFIED,
        secrets: Sequence[str] = (),
    ) -> v1.Grant:
        """Says yes to a request, or to a part of it. `secrets` has a rule for each that it names."""
        allow = v1.AllowGrant(part=part, note=note, term=term, secrets=secrets)
        allow.name, allow.request = _of(grant), grant.request
        return await self.call(allow)

    async def deny(self, grant: v1.Grant, *, note: str = "") -> v1.Grant:
        return await self.call(v1.DenyGrant(name=_of(grant), request=grant.request, note=note))

    async def revoke(self, grant: v1.Grant) -> v1.RevokeGrantResult:
        return await self.call(v1.RevokeGrant(name=_of(grant), request=grant.request))

    def _absolute(self, directory: AnyPath) -> str:
        path = Path(os.fsdecode(directory))
        return str(path.absolute() if self._is_local else path)

    def _image(self, name: str) -> str:
        kind, _, path = name.partition(":")
        is_relative = kind in _LOCAL_IMAGES and path and not os.path.isabs(path) and self._is_local
        return f"{kind}:{self._absolute(path)}" if is_relative else name

    def _policy(self, given: v1.Policy | None, image: str, workdir: str) -> v1.Policy | None:
        """No policy is not an empty one: it joins a workspace in use, whatever that has."""
        if given is None and not image and not workdir:
            return None
        policy = copy.copy(given or v1.Policy())
        policy.image, policy.workdir = self._image(image or policy.image), workdir or policy.workdir
        return policy

    def _caller(self) -> v1.Caller:
        # Another machine's `execctl stdio` fills in its own.
        names = FOR_WORKSPACE + CERTIFICATES
        env = {**variables(names), "HOME": encode_path(Path.home())} if self._is_local else {}
        # For the logins of an image's registry.
        if self._is_local and (logins := os.environ.get("DOCKER_CONFIG")):
            env["DOCKER_CONFIG"] = encode_path(os.path.abspath(logins))
        return v1.Caller(env=env, upstream=upstream() if self._is_local else None)


def _of(grant: v1.Grant) -> str:
    """The workspace of a request, in the form that is right for root too."""
    return f"{grant.owner}/{grant.workspace}"


class Workspace(Tree):
    """A directory that a host serves."""

    def __init__(self, host: Host, name: str, info: v1.Workspace, *spellings: str) -> None:
        roots = [decode_path(info.directory), *filter(os.path.isabs, spellings)]
        env = variables(FOR_COMMAND)
        if host._is_local:
            env.update(variables(CERTIFICATES), **registries())
        else:
            env.pop("PATH", None)
        # In an image, this machine's names for the directory mean something else.
        seen = [info.policy.workdir] if info.policy.image else roots
        super().__init__(host._connection, seen, env, workspace=name, incarnation=info.incarnation)
        self.name, self.directory = name, roots[0]
        self._owns_connection = False

    async def __aenter__(self) -> Workspace:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection, if `execd.open` made it. Commands and branches stay as they are."""
        if self._owns_connection:
            await self._connection.close()

    async def destroy(self, *, force: bool = False, id: str | None = None) -> None:
        """Stops and forgets it. A directory of yours stays. With `force`, undecided branches go too."""
        await self.call(v1.Destroy(name=self.name, force=force), id=id)

    async def narrow(self) -> None:
        """Gives the whole connection the agent role in this workspace. A reconnection keeps it."""
        await self.call(v1.Narrow(name=self.name))

    async def set_history(self, on: bool = True, *, id: str | None = None) -> None:
        """Turns history in place on, or turns it off and deletes it. A branch always has its own."""
        await self.call(v1.SetHistory(on=on), id=id)

    async def branch(
        self,
        name: str | None = None,
        *,
        pinned: bool = False,
        from_: str = "",
        point: str = "",
        limits: v1.Limits | None = None,
        id: str | None = None,
    ) -> Branch:
        """Makes a branch. Unless it is `pinned`, it follows the workspace between its actions.

        With `from_` it is a fork of that branch, at a `point` of its history or as it is now.
        """
        create = v1.CreateBranch(name=name, pinned=pinned, point=point, limits=limits)
        setattr(create, "from", from_)
        return await create_branch(self, create, id)

    async def import_branch(
        self, name: str, file: IO[bytes], *, pinned: bool = False, id: str | None = None
    ) -> v1.ImportResult:
        """Makes a branch of the stream that `Branch.export` wrote. `open_branch` then opens it."""
        id, offset, last = id or self._id_for(v1.ImportBranch()), 0, b""
        try:
            try:
                while data := await asyncio.to_thread(file.read, MAX_PAYLOAD):
                    await self._once(v1.ImportChunk(name=name, offset=offset, data=data))
                    offset, last = offset + len(data), (last + data)[-_CHECKSUM:]
            except Error as error:
                # No chunk has an effect, whatever became of it.
                raise amended(error, id, v1.EFFECT_NONE) from None
            return await self.call(v1.ImportBranch(name=name, pinned=pinned, checksum=last), id=id)
        finally:
            # An import that is never sent does not use the stream up.
            with contextlib.suppress(Error):
                self._send(v1.ImportChunk(name=name))

    async def open_branch(self, name: str) -> Branch:
        """The branch that has this name now, and no later one."""
        return Branch(self, await self.call(v1.ShowBranch(name=name)))

    async def branches(self, *, all: bool = False) -> list[v1.Branch]:
        """The undecided branches, or all."""
        return list((await self.call(v1.ListBranches(all=all))).branches)

    async def run_held(
        self,
        command: Command,
        *,
        on_success: Disposition = "commit",
        on_failure: Disposition = "abort",
        name: str | None = None,
        allow_sensitive: bool = False,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[Options],
    ) -> Result:
        """Runs a command on a branch of its own, and then decides that. An interruption keeps the branch."""
        action = v1.RunHeld(exec=self._exec(command, options), name=name, allow_sensitive=allow_sensitive)
        if on_success not in _DISPOSITIONS or on_failure not in _DISPOSITIONS:
            raise ValueError(f"`on_success` and `on_failure` are each one of {tuple(_DISPOSITIONS)}")
        action.on_success, action.on_failure = _DISPOSITIONS[on_success], _DISPOSITIONS[on_failure]
        async with await self._start(action, options, awaited=True) as process:
            result = await process.wait(max_output=max_output)
        if cursor := result.proto.changes.cursor:
            result.proto.changes.cursor = ""
            # The host keeps the rest for a minute. After that, `total` tells what is missing.
            with contextlib.suppress(Error):
                result.proto.changes.changes.extend((await self.call(v1.Changes(cursor=cursor))).changes)
        return result
