"""The tools that run commands."""

import asyncio
import json
import os
import re
import unittest

from rig import HALT, MODES, Case, find, handle, numbers, unbracketed


class Commands(Case):
    async def test_a_progress_bar_leaves_its_last_frame(self):
        async with self.agent() as agent:
            for drawn, left in [
                (r"a\r\n 10%%\r100%%\r\nb\r", "a\n100%\nb\n"),
                (r"building 1/2\r\e[Kdone\n", "done\n"),
                (r"one\e[2K\e[1Gtwo\nwait |\b/\b-\n", "two\nwait -\n"),
            ]:
                self.assertEqual(await agent("run", command=f"printf '{drawn}'"), f"{left}[Exit code 0.]")
            bar = "seq 9000 | tr '\\n' '\\r'; echo"
            text = await agent("run", command=f"{bar}; echo warning; {bar}")
            self.assertEqual(text, "9000\nwarning\n9000\n[Exit code 0.]")
            text = await agent("run", command="echo start; seq 400000 | tr '\\n' '\\r'")
            self.assertEqual(unbracketed(text), ["start", "400000"])

    async def test_output_and_ending(self):
        async with self.agent() as agent:
            line = r"[[ -n $BASH ]] && echo a; echo b >&2; printf '\e[31mc\e[m'; exit 3"
            self.assertEqual(await agent("run", command=line), "a\nb\nc\n[Exit code 3.]")
            self.assertEqual(await agent("run", command="cat"), "[Exit code 0.]")
            self.assertIn("Timed out", await agent("run", command="sleep 600", timeout_seconds=0.05))
            (self.root.parent / "home/canary").write_text("secret")
            self.assertIn("No such file", await agent("run", command="cat ~/canary"))

    async def test_long_output_keeps_its_ends_and_the_rest_can_be_read(self):
        async with self.agent() as agent:
            text = await agent("run", command="seq 40000")
            self.assertLess(len(text), 24_300)
            head, call, tail = re.fullmatch(r"(?s)(.*)\[\d+ bytes left out.*?({.*})\.\]\n(.*)", text).groups()
            self.assertTrue(tail.endswith("\n40000\n[Exit code 0.]"))
            self.assertEqual(int(find(r"(\d+) bytes left", text)), 228_894 - len(head) - tail.index("["))
            lines = unbracketed(head)
            while call:
                text = await agent("process_output", **json.loads(call))
                lines += unbracketed(text)
                call = "left out" in text and find("({.*})", text)
            self.assertTrue(lines == numbers(1, 40000))

            text = await agent("run", command="seq 1000000; echo BROKEN")
            self.assertRegex(text, r"(?s)^1\n2\n.*BROKEN\n\[Exit code 0.\]$")
            text = await agent("process_output", handle=handle(text), offset=1_000_000)
            self.assertRegex(text, r"^\[\d+ bytes were too far .*\]\n\d*\n\d+\n")

    async def test_a_handle_gives_each_byte_once(self):
        async with self.agent() as agent:
            text = await agent(
                "run", command=rf"printf 'up\n\342\202'; {HALT}; printf '\254\n'", wait_for="^up"
            )
            self.assertRegex(text, r"^up\n\[Still running")
            self.assertRegex(await agent("process_output", handle=handle(text), wait_seconds=0), r"^\[Still")
            (self.root / "go").touch()
            text = await agent("process_output", handle=handle(text))
            self.assertRegex(text, r"^€\n\[Exit code 0.\]\n\[Step \w+ changed: A go\]$")

    async def test_input_screen_and_kill(self):
        async with self.agent() as agent:
            piped = handle(await agent("run", command="sort", interactive=True, wait_seconds=0))
            text = await agent("process_input", handle=piped, text="b\na\n", close=True, wait_for="never")
            self.assertEqual(text, "a\nb\n[Exit code 0.]")
            line = r"printf 'name? '; read name; printf '\e[2J\e[3;5Hhi %s' $name; sleep 600"
            typed = handle(await agent("run", command=line, tty=True, wait_for="name"))
            await agent("process_input", handle=typed, text="you\r", wait_for="hi you")
            self.assertRegex(
                await agent("process_screen", handle=typed), r"^\n\n    hi you\n.*row 3, column 11"
            )
            self.assertIn("Killed", await agent("process_kill", handle=typed))

    async def test_progress_and_cancellation(self):
        for mode in MODES:
            async with self.agent(mode=mode) as agent:
                heard = []

                async def progress(seconds, _total, message, heard=heard):
                    heard.append((seconds, message))

                arguments = {"command": f"trap 'touch {mode}; exit' TERM; echo step one; sleep 600 & wait"}
                call = asyncio.create_task(
                    agent.client.call_tool("run", arguments, progress_callback=progress)
                )
                await self.until(lambda heard=heard: [it[1] for it in heard[-2:]] == ["step one"] * 2)
                self.assertLess(heard[-2][0], heard[-1][0])
                self.assertEqual(await agent("run", command="true"), "[Exit code 0.]")
                call.cancel()
                await self.until((self.root / mode).exists)

    async def test_nothing_outlives_the_server(self):
        self.execctl("run", "--detach", "--", "tail", "-f", "/dev/null")
        async with self.agent() as agent:
            oldest = handle(await agent("run", command="setsid sleep 600 & seq 9000"))
            for _ in range(127):
                await agent("run", command="true")
            await agent("process_output", handle=oldest)
            await agent("run", command="sleep 601", wait_seconds=0)
            await agent.refused("not_found", "process_output", handle=oldest)
            self.assertIn("sleep 600", self.execctl("ps"))
        await self.until(lambda: "sleep" not in self.execctl("ps"))
        self.assertIn("tail", self.execctl("ps"))

    async def test_the_server_outlasts_its_host_and_is_still_an_agent(self):
        async with self.agent() as agent:
            await agent("write", path="before", content="")
            self.execctl("shutdown")
            await agent("write", path="after", content="")
            self.assertEqual(
                re.findall(r"role=(\w+) .* write ", self.execctl("-C", ".", "log")), ["agent"] * 2
            )

    async def test_a_workspace_that_is_gone_is_not_replaced(self):
        self.execctl("workspace", "create", "named", ".")
        async with self.agent("-w", "named") as agent:
            running = handle(await agent("run", command="sleep 600", wait_seconds=0))
            self.assertIn(running, await agent.refused("not_found", "process_kill", handle="other"))
            os.kill(json.loads(self.execctl("--json", "workspace", "show", "named"))["show"]["pid"], 9)
            text = await agent.refused("outcome_unknown", "process_output", handle=running)
            self.assertIn("effect: unknown\nretry: never\nnext: Look at what it did", text)
            self.execctl("workspace", "destroy", "named")
            self.execctl("workspace", "create", "named", ".")
            self.execctl("shutdown")
            self.assertIn("restart", await agent.refused("stale_workspace", "write", path="a", content=""))


class Slow(Case):
    async def test_no_wait_outlasts_the_client(self):
        async with self.agent() as agent:
            calls = [agent("run", command=f"{HALT}; echo done", **it) for it in [{}, {"wait_seconds": 600}]]
            texts = await asyncio.gather(*calls)
            (self.root / "go").touch()
            for text in texts:
                text = await agent("process_output", handle=handle(text))
                self.assertRegex(text, r"^done\n\[Exit code 0.\](\n\[Step .*)?$")


if __name__ == "__main__":
    unittest.main()
