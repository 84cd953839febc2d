"""Names in messages: as text, or in git's quoted form if they are not UTF-8 or start with a quote."""

import codecs
import os
import re

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_QUOTED = re.compile(rb'"((?:[^"\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*)"')


def encode_path(path: AnyPath) -> str:
    """A name in the form that messages hold."""
    raw = os.fsencode(path)
    try:
        if not raw.startswith(b'"'):
            return raw.decode()
    except UnicodeDecodeError:
        pass
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda it: b"\\%03o" % it[0][0], raw).decode() + '"'


def decode_path(path: str) -> str:
    """The file name that a path in a message stands for, as `os` functions take it."""
    quoted = _QUOTED.fullmatch(path.encode())
    return os.fsdecode(codecs.escape_decode(quoted[1])[0] if quoted else path.encode())


def relative(path: AnyPath, roots: list[str]) -> str:
    """A path for a request. An absolute one beneath one of `roots` is made relative to that."""
    if isinstance(path, str) and _QUOTED.fullmatch(os.fsencode(path)):
        return path
    name = os.fsdecode(path)
    for root in roots:
        if f"{name}/".startswith(f"{root}/"):
            return encode_path(name[len(root) :].lstrip("/") or ".")
    return encode_path(name)
