"""What the adapters share: execd's results and errors, as Python's own."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import shutil
from collections.abc import Iterator

from .. import Error, Result, decode_path, v1

_GONE = {"destroyed", "stale_workspace", "already_settled", "wrong_phase"}
_ERRNOS = {"wrong_type": errno.EINVAL, "too_large": errno.EFBIG, "denied": errno.EACCES, "io": errno.EIO}


def is_gone(error: Error) -> bool:
    """Whether the workspace or branch is no longer there. A missing file has an errno."""
    return error.code in _GONE or (error.code == "not_found" and not error.errno)


def was_cut_off(result: Result) -> bool:
    """Whether the workspace or branch went while the command ran."""
    return result.proto.ending.stopped_by in (v1.STOPPED_BY_DESTROY, v1.STOPPED_BY_DECISION)


@contextlib.contextmanager
def os_errors(path: str | None) -> Iterator[None]:
    """Raises what `open` would for a refusal that is about a file."""
    try:
        yield
    except Error as error:
        if number := error.errno or _ERRNOS.get(error.code):
            raise OSError(number, f"{os.strerror(number)} ({error.message})", path) from error
        raise


def not_started(result: Result) -> str:
    """The line that a shell would print for a program that it cannot run, or nothing."""
    message = result.proto.ending.not_started.message
    return message and f"{message}\n"


def name_of(entry: v1.ListEntry) -> str:
    return posixpath.basename(decode_path(entry.path))


def remove_tree(top: str | os.PathLike[str]) -> None:
    """Removes a directory in which no command runs any more, whatever modes they left."""
    os.chmod(top, 0o700)
    for parent, directories, _ in os.walk(top):
        for path in (os.path.join(parent, it) for it in directories):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(top)
