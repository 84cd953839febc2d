"""A branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

from blake3 import blake3

from .. import v1
from .._paths import AnyPath
from ._client import write_all
from ._tree import Tree


class Branch(Tree):
    """Holds what is written through it until `commit` or `abort`. Leaving its context decides nothing."""

    def __init__(self, workspace: Tree, info: v1.Branch) -> None:
        envelope = {**workspace._envelope, "branch": info.name, "incarnation": info.incarnation}
        super().__init__(workspace._connection, workspace._roots, workspace._env, **envelope)
        self.name, self.directory, self._series = info.name, workspace.directory, workspace._series

    async def __aenter__(self) -> Branch:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def show(self) -> v1.Branch:
        return await self.call(v1.ShowBranch(name=self.name))

    async def fork(
        self,
        name: str | None = None,
        point: str = "",
        *,
        limits: v1.Limits | None = None,
        id: str | None = None,
    ) -> Branch:
        """Makes a branch that starts at a `point` of this one's history, or as this one is now."""
        return await create_branch(self, v1.CreateBranch(name=name, point=point, limits=limits), id)

    async def changes(self, *, summary: bool = False) -> v1.ChangesResult:
        return await self.call(v1.Changes(name=self.name, summary=summary))

    async def diff(self, *paths: AnyPath, all: bool = False) -> bytes:
        """A patch for `git apply`. With `all` it has `.git` and ignored files too."""
        return (await self.call(v1.BranchDiff(name=self.name, paths=map(self._path, paths), all=all))).patch

    async def diff_stat(self, *paths: AnyPath, all: bool = False) -> v1.BranchDiffResult:
        """The `files` of that patch with their counts of lines, and the changes that it has `left_out`."""
        diff = v1.BranchDiff(name=self.name, paths=map(self._path, paths), all=all, stat_only=True)
        return await self.call(diff)

    async def commit(
        self,
        *,
        paths: Sequence[AnyPath] | None = None,
        digest: str = "",
        allow_sensitive: bool = False,
        force: bool = False,
        as_git_branch: str | None = None,
        id: str | None = None,
    ) -> v1.CommitResult:
        """Moves the changes into the workspace, or only those at `paths`, which leaves the rest here.

        With the `digest` of `changes`, it takes those or none. With `as_git_branch`, the work lands as that
        new git branch, and the workspace's files stay as they are.
        """
        # To the host, no paths are all of them.
        if paths is not None and (isinstance(paths, str | bytes) or not (paths := list(paths))):
            raise ValueError("`paths` is a list of one or more paths, or None for all")
        if as_git_branch == "":
            raise ValueError("`as_git_branch` is a name, or None to change the workspace's files")
        commit = v1.Commit(name=self.name, digest=digest, allow_sensitive=allow_sensitive, force=force)
        commit.as_git_branch = as_git_branch or ""
        commit.paths.extend(map(self._path, paths or ()))
        return await self.call(commit, id=id)

    async def update(self, *, markers: bool = False, id: str | None = None) -> v1.UpdateResult:
        """Merges the workspace's changes in. With `markers`, conflicts are marked in the branch's files."""
        return await self.call(v1.UpdateBranch(name=self.name, markers=markers), id=id)

    async def export(
        self, file: IO[bytes], *, ignored: bool = False, home: bool = False, skip_workspace: bool = False
    ) -> v1.Manifest:
        """Writes the work as a stream for `import_branch`, and says what that holds and leaves out."""
        export = v1.ExportBranch(name=self.name, ignored=ignored, home=home, skip_workspace=skip_workspace)
        manifest = v1.Manifest()
        async for page in self._pages(export):
            manifest.MergeFrom(page.manifest)
            await write_all(file, page.data)
        return manifest

    async def abort(self, *, id: str | None = None) -> None:
        await self.call(v1.Abort(name=self.name), id=id)

    async def undo(self, *, force: bool = False, id: str | None = None) -> v1.UndoResult:
        """Takes the last commit or the abort back. If a newer branch has its name, this gets another."""
        undone = await self.call(v1.Undo(name=self.name, force=force), id=id)
        self.name = self._envelope["branch"] = undone.reopened or self.name
        return undone


async def create_branch(parent: Tree, create: v1.CreateBranch, id: str | None) -> Branch:
    """A missing name follows from the id, so that a retry is the same request."""
    id = id or parent._id_for(create)
    create.name = create.name or f"b-{blake3(id.encode()).hexdigest()[:12]}"
    return Branch(parent, await parent.call(create, id=id))
