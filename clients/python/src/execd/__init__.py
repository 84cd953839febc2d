"""Read, edit and run things on a real checkout, contained by the kernel.

    with execd.open("project") as workspace:
        print(workspace.run(["make", "test"]).text)

`execd.aio` is the same for asyncio, and `execd.v1` has the messages.
"""

from . import aio, v1
from ._blocking import Branch, Host, Process, Workspace, connect, open
from ._errors import Error
from ._paths import decode_path, encode_path
from .aio._result import Output, Result

__version__ = "0.1.0"

__all__ = [
    "Branch",
    "Error",
    "Host",
    "Output",
    "Process",
    "Result",
    "Workspace",
    "__version__",
    "aio",
    "connect",
    "decode_path",
    "encode_path",
    "open",
    "v1",
]
