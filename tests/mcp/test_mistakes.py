"""What a model is told when it calls a tool wrongly."""

import asyncio
import json
import unittest

from rig import EXECCTL, Case, find


class Mistakes(Case):
    async def test_an_argument_of_another_type_is_taken_if_it_can_mean_one_thing(self):
        self.shell("git init -q; seq 20 > f")
        async with self.agent() as agent:
            for five in ["5", " 5 ", 5.0, "5.0"]:
                self.assertRegex(
                    await agent("read", path="f", offset=five, limit="1", encoding=""), "^5\t5\n"
                )
            for yes in ["true", "True", 1]:
                self.assertEqual(await agent("search", pattern=20, paths_only=yes, context=""), "f")
            self.assertEqual(await agent("search", pattern="20", paths_only="false"), "f:20:20")
            for args in ['["status"]', "status"]:
                self.assertIn("Untracked", await agent("git", args=args))
            self.assertIn("'5'", await agent("git", args=["rev-parse", "--sq-quote", 5]))
            self.assertIn("Timed out", await agent("run", command="sleep 600", timeout_seconds="0.05"))
            self.assertIn("Not answered", await agent("request_access", ports='["5432"]', why="x"))
            for text in ["null", "", '["a"]', "1.10"]:
                await agent("write", path="text", content=text)
                self.assertEqual((self.root / "text").read_text(), text)

    async def test_a_refusal_names_the_field(self):
        async with self.agent() as agent:
            for tool, arguments, field in [
                ("read", {"path": "f", "offset": "five"}, "offset"),
                ("read", {"path": "f", "limit": 1.5}, "limit"),
                ("read", {"path": "f", "limit": -1}, "limit"),
                ("read", {"path": None}, "path"),
                ("list", {"recursive": "maybe"}, "recursive"),
                ("write", {"path": "f", "content": {"a": 1}}, "content"),
                ("write", {"path": "f", "content": 1.10}, "content"),
                ("git", {"args": "commit -m x"}, "args"),
                ("git", {"args": ["log", None]}, "args[1]"),
                ("run", {"command": "true", "wait_seconds": "-1"}, "wait_seconds"),
                ("request_access", {"why": "x", "ports": [70000]}, "ports[0]"),
            ]:
                self.assertIn(f"`{field}`", await agent.refused("invalid_request", tool, **arguments))

    async def test_a_request_that_is_not_json_is_answered_under_its_id(self):
        pipe = asyncio.subprocess.PIPE
        server = await asyncio.create_subprocess_exec(*EXECCTL, "mcp", cwd=self.root, stdin=pipe, stdout=pipe)

        async def ask(line):
            server.stdin.write(line + b"\n")
            return json.loads(await asyncio.wait_for(server.stdout.readline(), 60))

        def call(arguments, key):
            start = b'{"method":"tools/call","params":{"name":"write","arguments":'
            return start + arguments + b'},"jsonrpc":"2.0","id":' + json.dumps(key).encode() + b"}"

        def write(content, key):
            return call(b'{"id":0,"path":"f","content":' + content + b"}", key)

        client = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        await ask(json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": client}).encode())
        server.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        server.stdin.write(b'\nnoise\n{"jsonrpc":"2.0","method":"notifications/x","params":{"a":"\xff"}}\n')
        for content in [rb'"\ud83d"', rb'"\ude00}\""', b'"\xff"', b'"\t"', rb'"\x"', b"NaN", b"1e999"]:
            for key in [7, 'a"}']:
                answer = await ask(write(content, key))
                self.assertEqual(answer["id"], key)
                self.assertIn("arguments.content", answer["error"]["message"])
        for line in [
            write(b"[" * 500 + b"]" * 500, 8),
            write(b'"' + b"x" * (16 << 20) + b'"', 8),
            b'{"jsonrpc":"2.0","id":8,"method":"tools/call","params":{"name":"wri',
            b'{"jsonrpc":"2.0","id":8,"method":5}',
        ]:
            answer = await ask(line)
            self.assertTrue(answer["id"] == 8 and "error" in answer, answer)
        self.assertFalse((self.root / "f").exists())
        as_text = json.dumps(json.dumps({"path": "f", "content": "😀"})).encode()
        self.assertEqual((await ask(call(as_text, 9)))["id"], 9)
        self.assertEqual((self.root / "f").read_text(), "😀")
        server.stdin.close()
        self.assertEqual(await server.wait(), 0)

    async def test_a_name_that_cannot_be_typed_is_given_in_a_form_that_can(self):
        self.shell("echo real > '9\u202fAM'")
        async with self.agent() as agent:
            text = await agent.refused("not_found", "read", path="9 AM")
            self.assertEqual(await agent("read", path=find('(".*")', text)), "1\treal")
            self.assertIn("`if_absent`", await agent.refused("exists", "write", path="9 AM", content=""))
            self.assertIn("Created", await agent("write", path="9 AM", content="", if_absent=True))

            await agent("run", command="cp 9\u202fAM /tmp")
            text = await agent.refused("not_found", "read", path="/tmp/9 AM")
            self.assertEqual(await agent("read", path=find('(".*")', text)), "1\treal")
            await agent.refused("exists", "write", path="/tmp/9 AM", content="")


if __name__ == "__main__":
    unittest.main()
