"""Takes a branch's state to a machine that has no checkout: all of its files, and an export for its home."""

from __future__ import annotations

import contextlib
import copy
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from .. import Branch, Error, Host, Workspace, aio, v1
from .._errors import refusal
from .._ids import fresh_id

READY = "ready"
"""The branch that `unpack` makes, and its checkpoint."""

_OF_THE_CELL = ["!/proc", "!/sys", "!/dev", "!/.execd"]


def pack(branch: Branch, point: str, policy: v1.Policy | None, tree: IO[bytes], rest: IO[bytes]) -> v1.Policy:
    """Fills two files, and gives the policy to unpack them with: `policy`, or else the workspace's."""

    def unless_special(error: Error) -> None:
        if error.code != "wrong_type":
            raise error

    host = Host(aio.Host(branch._inner._connection, is_local=not branch._inner._connection._via))
    name = branch._inner._envelope["workspace"]
    info = host.call(v1.Show(name=name))
    if policy is None and info.env_names:
        raise refusal(
            "invalid_request", "a host does not tell the values of a policy's variables", "Pass `policy`."
        )
    if info.policy.image:
        _require_fresh_root(host, host.workspace(name), info.policy)
    fork = branch.fork(point=point)
    try:
        fork.export(rest, home=True, skip_workspace=True)
        with tempfile.TemporaryDirectory() as files:
            fork.download("", files, outside_links=True, on_skip=unless_special)
            subprocess.run(["tar", "-c", "--format=posix", "-f-", "."], cwd=files, stdout=tree, check=True)
    finally:
        fork.abort()
    carried = v1.Policy(image=info.policy.image, workdir=info.policy.workdir, user=info.policy.user)
    carried.MergeFrom(info.policy if policy is None else policy)
    carried.writable_git_config |= info.own_directory
    return carried


def unpack(
    host: Host, name: str, files: Path, policy: v1.Policy, tree: IO[bytes], rest: IO[bytes]
) -> Workspace:
    files.mkdir()
    subprocess.run(["tar", "-xp", "--no-same-owner", "-f-"], cwd=files, stdin=tree, check=True)
    workspace = host.create(name, files, policy=policy)
    workspace.import_branch(READY, rest, pinned=True)
    workspace.open_branch(READY).checkpoint(READY)
    return workspace


def _require_fresh_root(host: Host, workspace: Workspace, policy: v1.Policy) -> None:
    """An export has what its branch changed in an image, and not what the workspace itself did."""
    # The host gives this time to the mount points and symlinks that it makes in a root.
    mount_point_ns = host.call(v1.Hello()).limits["mount_point_time"] * 10**9

    def root(of: Workspace) -> set[tuple[str, int, int, int, int]]:
        listed = of.ls("/", recursive=True, globs=_OF_THE_CELL, cell=True).entries
        outside = (
            it for it in listed if it.path[0] == "/" and not f"{it.path}/".startswith(f"{of.workdir}/")
        )
        return {
            (it.path, it.kind, it.mode, it.size, it.modified_ns)
            for it in outside
            if it.modified_ns != mount_point_ns
        }

    def content(of: Workspace, path: str) -> object:
        with contextlib.suppress(Error):
            found = of.stat(path, hash=True, cell=True)
            return found.kind, found.mode, found.hash, found.target
        return None

    same = copy.copy(policy)
    same.ClearField("read_only")
    fresh = host.create(f"fresh-{fresh_id()[:12]}", policy=same)
    try:
        # A time alone may differ, as for the files that execd puts in each root.
        for path, *_ in sorted(root(workspace) ^ root(fresh)):
            if content(workspace, path) != content(fresh, path):
                message = (
                    f"the workspace has changed {path!r} in place, and only a branch's root can be carried"
                )
                next = "Prepare the state in the branch, after `workspace rebuild --fresh-home`."
                raise refusal("unsupported", message, next)
    finally:
        fresh.destroy()
