"""A project, its owner at a terminal, and an MCP client of `execctl mcp`."""

import asyncio
import contextlib
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from mcp import Client, StdioServerParameters

OWNER = Path.home().stat().st_uid
AS_OWNER = [] if os.geteuid() == OWNER else f"setpriv --reuid {OWNER} --regid {OWNER} --clear-groups".split()
EXECCTL = [*AS_OWNER, os.environ["EXECCTL"]]
# A client with a handshake, and one of the stateless protocol that followed.
MODES = ["legacy", "auto"]
HALT = "until [ -e go ]; do sleep 0.01; done"


class Agent:
    def __init__(self, client):
        self.client = client

    async def answer(self, tool, arguments, is_error):
        result = await self.client.call_tool(tool, arguments, read_timeout_seconds=60)
        (content,) = result.content
        assert bool(result.is_error) == is_error, content
        return content.text

    async def __call__(self, tool, **arguments):
        return await self.answer(tool, arguments, False)

    async def refused(self, code, tool, **arguments):
        text = await self.answer(tool, arguments, True)
        assert re.fullmatch(rf"error\[{code}\]: .*\neffect: \w+\nretry: [\w ]+\nnext: .+", text, re.DOTALL), (
            text
        )
        return text


class Case(unittest.IsolatedAsyncioTestCase):
    maxDiff = 2000

    def setUp(self):
        self.root = self.directory()

    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)

    def directory(self):
        path = Path(tempfile.mkdtemp(dir=Path.cwd()))
        os.chown(path, OWNER, -1 if not AS_OWNER else OWNER)
        return path

    def outside(self, *command):
        ran = subprocess.run(command, cwd=self.root, capture_output=True, text=True, check=False)
        self.assertEqual(ran.returncode, 0, ran.stderr)
        return ran.stdout

    def shell(self, line):
        return self.outside(*AS_OWNER, "sh", "-c", line)

    def execctl(self, *words):
        return self.outside(*EXECCTL, *words)

    def at_a_terminal(self, line):
        """Runs a quoted command in another directory, with variables that the server lacks."""
        variables = f"XDG_STATE_HOME={self.root}.state EXECD_SOCKET={self.root}.socket"
        return self.shell(f"cd /; {variables} PATH={Path(EXECCTL[-1]).parent} {line}")

    @contextlib.asynccontextmanager
    async def agent(self, *flags, **options):
        server = StdioServerParameters(command=EXECCTL[0], args=[*EXECCTL[1:], "mcp", *flags], cwd=self.root)
        async with Client(server, **options) as client:
            yield Agent(client)

    async def until(self, holds):
        async with asyncio.timeout(60):
            while not holds():  # noqa: ASYNC110 - no event announces it
                await asyncio.sleep(0.01)


def find(pattern, text):
    found = re.search(pattern, text)
    assert found, f"no {pattern} in {text}"
    return found[1]


def handle(text):
    return find(r"handle\W+([0-9a-f]{20})", text)


def numbers(first, last):
    return [str(n) for n in range(first, last + 1)]


def unbracketed(text):
    return [line for line in text.splitlines() if not line.startswith("[")]
