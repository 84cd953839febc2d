"""A sandbox backend for deepagents. Its file tools need no Python, grep or find in the sandbox."""

from __future__ import annotations

import base64
import contextlib
import errno
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from deepagents.backends import protocol as api
from deepagents.backends.sandbox import MAX_BINARY_BYTES, MAX_OUTPUT_BYTES, TRUNCATION_MSG
from deepagents.backends.utils import (
    EMPTY_CONTENT_WARNING,
    InvalidGlobPatternError,
    _get_backend_read_file_type,
    compile_grep_include_glob,
    normalize_read_bounds,
)
from langgraph.config import get_config
from langgraph.runtime import get_runtime

from .. import Branch, Error, Result, Workspace, decode_path, v1
from .._series import Series
from .._thread import awaited, iterate, wait
from ..aio._tree import Tree
from ._common import is_gone, name_of

R = TypeVar("R")

MAX_COMMAND_OUTPUT = 1 << 20
MAX_MATCHES = 100_000

_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: api.FILE_NOT_FOUND,
    errno.EACCES: api.PERMISSION_DENIED,
    errno.EROFS: api.PERMISSION_DENIED,
    errno.EISDIR: api.IS_DIRECTORY,
    errno.ENOTDIR: api.INVALID_PATH,
}
# The words that deepagents' own backends have for these.
_EDIT_ERRORS = {"no_match": "String not found", "ambiguous": "String appears multiple times"}


def _why(error: Error) -> str:
    """A refusal, for the model. What it cannot mend stays an exception."""
    if is_gone(error) or error.code in ("disconnected", "id_conflict"):
        raise error
    name = _FILE_ERRORS.get(error.errno) or _EDIT_ERRORS.get(error.code) or error.code
    return f"{name}: {error.message}. {error.next}"


class ExecdSandbox(api.SandboxBackendProtocol):
    """Paths are absolute, as commands see them. `timeout` is for a command that names none."""

    def __init__(self, workspace: Workspace | Branch, *, timeout: int | None = 120) -> None:
        self._workspace, self._timeout = workspace, timeout
        self._attempts: dict[str, tuple[object, Series]] = {}

    @property
    def id(self) -> str:
        return self._workspace.name

    def _tree(self) -> Tree:
        """In a tool, ids follow from LangGraph's task, which a retry or a resumed graph has again."""
        with contextlib.suppress(RuntimeError):
            call = get_config().get("metadata", {}).get("lc_tool_call_id")
            if call and (attempt := getattr(get_runtime(), "execution_info", None)):
                key = f"deepagents {attempt.thread_id} {attempt.checkpoint_id} {attempt.task_id} {call}"
                if self._attempts.setdefault(key, (attempt, Series(key)))[0] is not attempt:
                    self._attempts[key] = attempt, Series(key)
                return self._workspace._inner._with(self._attempts[key][1])
        return self._workspace._inner

    def _run(self, command: str, timeout: int | None) -> Any:
        # To deepagents, 0 is no limit.
        timeout = (self._timeout if timeout is None else timeout) or None
        return self._tree().run(command, merge=True, timeout=timeout, max_output=MAX_COMMAND_OUTPUT)

    def execute(self, command: str, *, timeout: int | None = None) -> api.ExecuteResponse:
        try:
            return _response(wait(self._run(command, timeout)))
        except Error as error:
            return api.ExecuteResponse(_why(error))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> api.ExecuteResponse:
        """Unlike the default, which is a thread, this ends the command when it is cancelled."""
        try:
            return _response(await awaited(self._run(command, timeout)))
        except Error as error:
            return api.ExecuteResponse(_why(error))

    def ls(self, path: str) -> api.LsResult:
        try:
            tree = self._tree()
            if not _is_dir(tree, path):
                return api.LsResult(error=f"{path!r} is not a directory")
            entries = wait(tree.ls(path, cell=True)).entries
        except Error as error:
            return api.LsResult(error=_why(error))
        infos = [_info(posixpath.join(path, name_of(it)), it) for it in entries]
        for info, entry in zip(infos, entries, strict=True):
            with contextlib.suppress(Error):
                info["is_dir"] |= entry.kind == v1.FILE_KIND_SYMLINK and _is_dir(tree, info["path"])
        return api.LsResult(entries=infos)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> api.ReadResult:
        try:
            return _read(self._tree(), file_path, *normalize_read_bounds(offset, limit))
        except Error as error:
            return api.ReadResult(error=f"File '{file_path}': {_why(error)}")

    def write(self, file_path: str, content: str) -> api.WriteResult:
        try:
            wait(self._tree().write(file_path, content, cell=True))
        except Error as error:
            return api.WriteResult(error=_why(error))
        return api.WriteResult(path=file_path)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> api.EditResult:
        try:
            edited = wait(self._tree().edit(file_path, old_string, new_string, all=replace_all, cell=True))
        except Error as error:
            return api.EditResult(error=_why(error))
        return api.EditResult(path=file_path, occurrences=edited.replacements)

    def delete(self, file_path: str) -> api.DeleteResult:
        try:
            wait(self._tree().remove(file_path, recursive=True, cell=True))
        except Error as error:
            return api.DeleteResult(error=_why(error))
        return api.DeleteResult(path=file_path)

    def _found(
        self, action: v1.List | v1.Search, path: str | None, glob: str | None, skipped: list[v1.Skipped]
    ) -> Iterator[tuple[str, Any]]:
        """Each file that a glob selects, under the name by which it was asked for.

        Globs are matched here, since deepagents has rules of its own for them, as for names with a dot.
        """
        tree = self._workspace._inner._in(cell=True)
        selects: Callable[[str], object] = compile_grep_include_glob(glob) if glob else bool
        top = posixpath.normpath(posixpath.join(tree.workdir, path or ""))
        real, action.path = wait(tree.realpath(top)), tree._path(top)
        pages: Iterator[Any] = iterate(tree._pages(action))
        for page in pages:
            skipped += page.skipped
            for found in page.entries if isinstance(page, v1.ListResult) else page.files:
                name = posixpath.relpath(posixpath.join(tree.workdir, decode_path(found.path)), real)
                if selects(posixpath.basename(top) if name == "." else name):
                    yield posixpath.normpath(posixpath.join(top, name)), found

    def glob(self, pattern: str, path: str | None = None) -> api.GlobResult:
        matches: list[api.FileInfo] = []
        skipped: list[v1.Skipped] = []
        try:
            for name, entry in self._found(v1.List(recursive=True), path, pattern, skipped):
                if len(matches) == MAX_MATCHES:
                    return api.GlobResult(matches=matches, truncated=True, truncation_reason="budget")
                if entry.kind == v1.FILE_KIND_FILE:
                    matches.append(_info(name, entry))
        except (Error, InvalidGlobPatternError) as error:
            return api.GlobResult(error=_why(error) if isinstance(error, Error) else str(error))
        return api.GlobResult(None, matches, bool(skipped), "unreadable" if skipped else None)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> api.GrepResult:
        matches: list[api.GrepMatch] = []
        skipped: list[v1.Skipped] = []
        search = v1.Search(pattern=pattern, literal=True, include_ignored=True)
        try:
            for name, file in self._found(search, path, glob, skipped):
                matches += [api.GrepMatch(path=name, line=it.number, text=it.text) for it in file.lines]
                if len(matches) > (most := MAX_MATCHES if max_count is None else max_count):
                    return api.GrepResult(matches=matches[:most], truncated=True)
        except (Error, InvalidGlobPatternError) as error:
            return api.GrepResult(error=_why(error) if isinstance(error, Error) else str(error))
        missed = (v1.SKIP_REASON_UNREADABLE, v1.SKIP_REASON_TOO_DEEP, v1.SKIP_REASON_LONG_LINE)
        return api.GrepResult(matches=matches, truncated=any(it.reason in missed for it in skipped))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[api.FileUploadResponse]:
        tree = self._tree()
        return [api.FileUploadResponse(path, _moved(tree.write, path, data)[1]) for path, data in files]

    def download_files(self, paths: list[str]) -> list[api.FileDownloadResponse]:
        tree = self._tree()
        return [api.FileDownloadResponse(path, *_moved(tree.read, path)) for path in paths]


def _moved(move: Callable[..., Any], path: str, *data: bytes) -> tuple[Any, str | None]:
    """The result of a read or a write, or else deepagents' name for its error."""
    if not path.startswith("/"):
        return None, api.INVALID_PATH
    try:
        return wait(move(path, *data, cell=True)), None
    except Error as error:
        return None, _FILE_ERRORS.get(error.errno) or _why(error)


def _response(result: Result) -> api.ExecuteResponse:
    note = "\n[the command timed out]" if result.proto.ending.timed_out else ""
    return api.ExecuteResponse(result.excerpt() + note, result.exit_code, bool(result.omitted_bytes))


def _is_dir(tree: Tree, path: str) -> bool:
    return wait(tree.stat(path, follow=True, cell=True)).kind == v1.FILE_KIND_DIRECTORY


def _info(path: str, entry: v1.ListEntry) -> api.FileInfo:
    return api.FileInfo(path=path, is_dir=entry.kind == v1.FILE_KIND_DIRECTORY, size=entry.size)


def _read(tree: Tree, path: str, offset: int, limit: int) -> api.ReadResult:
    def text(content: str, **window: Any) -> api.ReadResult:
        return api.ReadResult(file_data=api.FileData(content=content, encoding="utf-8"), **window)

    def read(**what: Any) -> v1.ReadResult:
        return wait(tree.call(v1.Read(path=tree._path(path), **what), cell=True))

    is_media = _get_backend_read_file_type(path) != "text"
    # Its text, since UTF-16 is full of NULs.
    start = read(length=0, text=not is_media)
    if not start.size:
        return text(EMPTY_CONTENT_WARNING)
    if is_media or start.binary:
        if len(data := read(length=MAX_BINARY_BYTES + 1).data) > MAX_BINARY_BYTES:
            why = f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
            return api.ReadResult(error=f"File '{path}': {why}")
        return api.ReadResult(
            file_data=api.FileData(content=base64.b64encode(data).decode(), encoding="base64")
        )
    if not limit:
        return text("", no_lines_requested=True)
    # One page says where the lines are, and only so much of them is fetched.
    lines = v1.Read(path=tree._path(path), text=True, first_line=offset + 1, line_count=limit)
    first = wait(tree._in(cell=True)._once(lines))
    if offset >= first.lines:
        return api.ReadResult(error=f"Line offset {offset} exceeds file length ({first.lines} lines)")
    size, data = first.end - first.offset, first.data
    if len(data) < size:
        data = read(text=True, offset=first.offset, length=min(size, MAX_OUTPUT_BYTES)).data
    note = TRUNCATION_MSG if len(data) < size else ""
    # The next read starts at a line that was cut, unless that is the only one.
    data = data[: data.rfind(b"\n") + 1 or None] if note else data
    shown = data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")
    end = offset + shown.count("\n") + 1
    next = end if end < first.lines else None
    return text(shown + note, total_lines=first.lines, start_line=offset + 1, end_line=end, next_offset=next)
