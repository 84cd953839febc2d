"""What a model and its person see of `execctl mcp`."""

import asyncio
import base64
import json
import os
import re
import socket
import unittest

from mcp.types import ElicitResult
from rig import EXECCTL, MODES, Case, find, handle

HALT = "until [ -e go ]; do sleep 0.01; done"


def numbers(first, last):
    return [str(n) for n in range(first, last + 1)]


def unbracketed(text):
    return [line for line in text.splitlines() if not line.startswith("[")]


class Files(Case):
    async def test_tools_say_what_they_can_do(self):
        for mode in MODES:
            async with self.agent(mode=mode) as agent:
                tools = (await agent.client.list_tools()).tools
                self.assertIn(str(self.root), agent.client.instructions)

            def having(hint, tools=tools):
                return " ".join(tool.name for tool in tools if getattr(tool.annotations, hint))

            self.assertEqual(
                having("read_only_hint"), "read list search process_output process_screen changes history"
            )
            self.assertEqual(
                having("destructive_hint"),
                "write edit patch run process_input process_kill git update rewind",
            )
            self.assertEqual(having("open_world_hint"), "run process_input git")
            for tool in tools:
                self.assertTrue(tool.description)
                for field in tool.input_schema["properties"].values():
                    self.assertTrue(field["description"] and isinstance(field["type"], str), tool.name)

    async def test_write_edit_patch_read(self):
        async with self.agent() as agent:
            self.assertEqual(
                await agent("write", path="src/a", content="one\ntwo\n"), "Created src/a, 8 bytes."
            )
            self.assertIn("-two\n+$2", await agent("edit", path=f"{self.root}/src/a", old="two", new="$2"))
            patch = "*** Begin Patch\n*** Add File: b\n+new\n*** End Patch\n"
            self.assertEqual(await agent("patch", patch=patch), "Applied.\nA b")
            self.assertEqual(await agent("read", path="src/a", limit=None), "1\tone\n2\t$2")
            await agent("write", path="large", content="é" * 300_000)
            self.assertRegex(await agent("read", path="large"), r"^1\té{1000} \[cut\]\n\[Long lines")
        self.assertEqual((self.root / "large").read_text(), "é" * 300_000)

    async def test_write_keeps_the_form_of_the_file(self):
        file = self.root / "f"
        self.shell("touch f")
        async with self.agent() as agent:
            for codec in ["utf-8", "utf-16-le", "utf-16-be"]:
                file.write_bytes("\ufeffa\r\nb\r\n".encode(codec))
                self.assertEqual(await agent("read", path="f"), "1\ta\n2\tb")
                await agent("write", path="f", content="A\né\n")
                self.assertEqual(file.read_bytes(), "\ufeffA\r\né\r\n".encode(codec))
                self.assertEqual(await agent("read", path="f", offset=2), "2\té")
            file.write_bytes("表\r\n".encode("sjis"))
            self.assertIn("`encoding`", await agent("read", path="f"))
            await agent.refused("wrong_type", "write", path="f", content="名\n")
            await agent("write", path="f", content="名\n", encoding="shift_jis")
            await agent("edit", path="f", old="名", new="名前", encoding="shift_jis")
            self.assertEqual(await agent("read", path="f", encoding="shift_jis"), "1\t名前")
            self.assertEqual(file.read_bytes(), "名前\r\n".encode("sjis"))

    async def test_errors_show_a_way_on(self):
        self.shell(r"printf 'a\na\n' > twice; printf 'a\0' > binary; ln -s ../home/.gitconfig link")
        async with self.agent() as agent:
            await agent.refused("not_found", "read", path="missing")
            await agent.refused("wrong_type", "read", path="binary")
            await agent.refused("ambiguous", "edit", path="twice", old="a", new="b")
            for path in ["link", "../home/.gitconfig"]:
                await agent.refused("outside_workspace", "read", path=path)
            await agent.refused("not_found", "read", path=f"{self.root.parent}/home/.gitconfig")
            self.assertIn("`path`", await agent.refused("invalid_request", "read", file_path="twice"))
            await agent.refused("invalid_request", "search", pattern="(")
            await agent.refused("invalid_request", "run", command="touch ran", wait_for="(")
            await agent.refused("invalid_request", "run", command="touch ran", wait_seconds=-1)
            await agent.refused("not_found", "run", command="touch ran", cwd="missing")
            await agent.refused("not_found", "process_output", handle="cmd-0")
        self.assertFalse((self.root / "ran").exists())

    async def test_the_agent_cannot_rewrite_its_policy(self):
        self.shell("touch policy.toml")
        async with self.agent("--policy", "policy.toml") as agent:
            await agent.answer("write", {"path": "policy.toml", "content": "allow-net = ['all']"}, True)
        self.assertEqual((self.root / "policy.toml").read_text(), "")

    async def test_images_are_images_up_to_a_limit(self):
        image = b"\x89PNG\r\n\x1a\n".ljust(3_750_000, b"\0")
        (self.root / "fits").write_bytes(image)
        (self.root / "over").write_bytes(image + b"\0")
        async with self.agent() as agent:
            (content,) = (await agent.client.call_tool("read", {"path": "fits"})).content
            self.assertEqual((content.type, content.mime_type), ("image", "image/png"))
            self.assertTrue(base64.b64decode(content.data) == image)
            await agent.refused("too_large", "read", path="over")

    async def test_following_each_cut_gives_everything_once(self):
        self.shell("seq 700 > file; mkdir dir; cd dir; touch $(seq 100 699)")
        async with self.agent("--budget", "1000") as agent:
            for tool, arguments, expected in [
                ("read", {"path": "file"}, [f"{n}\t{n}" for n in numbers(1, 700)]),
                ("search", {"pattern": "."}, [f"file:{n}:{n}" for n in numbers(1, 700)]),
                ("list", {"path": "dir"}, [f"dir/{n}" for n in numbers(100, 699)]),
            ]:
                lines, offset = [], 0
                while offset is not None:
                    text = await agent(tool, **arguments, offset=offset)
                    self.assertLess(len(text), 1100)
                    lines += unbracketed(text)
                    offset = int(find(r"offset (\d+)", text)) if "offset" in text else None
                self.assertEqual(lines, expected)

    async def test_what_git_ignores_is_not_silently_missing(self):
        self.shell(
            "git init -q; echo out > .gitignore; mkdir out src; echo needle > out/a.rs; touch src/b.rs"
        )
        async with self.agent() as agent:
            self.assertRegex(await agent("search", pattern="needle"), r"^No matches.\n.*include_ignored")
            self.assertEqual(
                await agent("search", pattern="needle", include_ignored=True), "out/a.rs:1:needle"
            )
            self.assertEqual(unbracketed(await agent("list", glob="*.rs")), ["src/b.rs"])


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


class Review(Case):
    def setUp(self):
        super().setUp()
        self.shell("git init -q; echo old > file; git add .; git commit -qm first")

    async def test_git_and_changes_without_a_branch(self):
        async with self.agent("--budget", "1000") as agent:
            await agent("run", command="seq 1000 > file; touch new")
            self.assertEqual(await agent("changes"), " M file\n?? new")
            self.assertEqual(await agent("changes", stat=True), "M file +1000 -1\n1 file changed, +1000 -1")
            text = await agent("changes", diff=True)
            self.assertRegex(text, r"(?s)^diff --git.*-old\n\+1\n.*bytes left out.*\+1000$")
            lines = unbracketed(text[: text.index("\n[")])
            while "offset" in text:
                text = await agent("changes", diff=True, offset=int(find(r"offset (\d+)", text)))
                lines += unbracketed(text)
            self.assertEqual(lines, self.shell("git diff --full-index").splitlines())
            self.assertIn("Exit code 0", await agent("git", args=["commit", "-am", "it's $done"]))
        self.assertEqual(self.shell("git log -1 --format='%an %s'"), "Owner it's $done\n")

    async def test_a_branch_holds_all_work_across_sessions_and_decisions(self):
        async with self.agent("--branch", "agent") as agent:
            line = find("`(execctl [^`]*branch commit agent)`", agent.client.instructions)
            await agent("edit", path="file", old="old", new="new")
            await agent("git", args=["commit", "-qam", "second"])
        async with self.agent("--branch", "agent") as agent:
            ended = handle(await agent("run", command="touch made; seq 9000"))
            self.assertRegex(await agent("changes"), r"(?s)M file\nA made\n.*commit \w+ second")
            self.assertIn("-old\n+new", await agent("changes", diff=True, paths=["file"]))
            self.assertRegex(await agent("changes", diff=True), r"(?s)\+new\n.*left out: M .git/ .*state$")
            stat = await agent("changes", stat=True)
            self.assertRegex(stat, r"^M file \+1 -1\nA made \+0 -0\n2 files changed, \+1 -1\nleft out: ")
            self.assertEqual(self.shell("ls; cat file; git log --format=%s"), "file\nold\nfirst\n")

            self.at_a_terminal(line)
            self.assertRegex(await agent("read", path="file"), r"^1\tnew\n\[The person has committed your")
            self.assertEqual(await agent("read", path="file"), "1\tnew")
            self.assertIn("committed", await agent("changes"))
            await agent.refused("already_settled", "process_input", handle=ended, text="x")
            self.assertIn("do again", await agent.refused("already_settled", "process_kill", handle=ended))

            await agent("write", path="later", content="")
            self.assertIn("do again", await agent.refused("already_settled", "process_kill", handle=ended))
            self.execctl("branch", "undo", "agent")
            self.assertEqual(self.shell("ls"), "file\n")
            self.assertEqual(self.execctl("branch", "changes", "agent"), "A later\n")
            self.assertIn("A made\n", self.execctl("branch", "changes", "agent.1"))

    async def test_the_next_answer_says_what_the_person_did_with_the_branch(self):
        async with self.agent("--branch", "agent") as agent:
            await agent("write", path="a", content="")
            self.execctl("branch", "abort", "agent")
            self.assertIn("has aborted your", await agent.refused("not_found", "read", path="a"))
            self.assertEqual(await agent("write", path="b", content=""), "Created b, 0 bytes.")

            self.execctl("branch", "commit", "agent")
            self.assertIn("has committed your", await agent("list"))
            self.execctl("branch", "undo", "agent")
            self.assertIn("has undone", await agent("list"))

            running = asyncio.create_task(agent.client.call_tool("run", {"command": "sleep 600"}))
            await self.until(lambda: "sleep" in self.execctl("--branch", "agent", "ps"))
            self.execctl("branch", "abort", "agent")
            self.assertIn("has aborted your", (await running).content[0].text)

            await agent("write", path="c", content="")
            self.execctl("branch", "abort", "agent")
            self.execctl("branch", "create", "agent")
            self.assertIn("aborted your", await agent("write", path="d", content=""))

    async def test_a_branch_follows_beside_a_server_and_the_model_updates_it_when_it_is_behind(self):
        async with self.agent("--branch", "agent") as agent:
            server = handle(await agent("run", command="echo up; sleep 600", wait_for="up"))
            self.shell("echo saved > file")
            self.assertEqual(await agent("read", path="file"), "1\tsaved")

            await agent("run", command="echo model > file; git commit -qam model")
            self.shell("echo other > other; git add other; git commit -qm other")
            self.assertRegex(
                await agent("read", path="file"), r"^1\tmodel\n\[Your branch is behind.*`update`"
            )
            self.assertIn("replayed: 1 git commit", await agent("update"))
            self.assertEqual(await agent("read", path="other"), "1\tother")

            await agent("write", path="other", content="ours\n")
            self.shell("echo theirs > other")
            self.assertRegex(await agent.refused("conflict", "update"), r"(?s)(?=.*ours)(?=.*theirs)")
            self.assertIn("conflict markers: other", await agent("update", markers=True))
            self.assertIn("<<<<<<<", await agent("read", path="other"))
            self.assertIn(server, self.execctl("--branch", "agent", "ps"))


class History(Case):
    def setUp(self):
        super().setUp()
        self.shell("git init -q; seq 9 > file; git add .; git commit -qm first")

    async def test_the_model_sees_what_it_changed_and_takes_it_back(self):
        for flags in [[], ["--branch", "agent"]]:
            self.setUp()
            async with self.agent(*flags) as agent:
                self.assertEqual(await agent("checkpoint"), "Made the checkpoint c1.")
                text = await agent("run", command="echo 10 >> file; touch new")
                step = find(r"^\[Exit code 0.\]\n\[Step (\w{8}) changed: M file, A new\]$", text)
                self.assertEqual(await agent("run", command="cat new"), "[Exit code 0.]")
                self.assertRegex(await agent("git", args=["add", "new"]), r"\[Step \w{8} changed: M .git/")
                self.assertRegex(await agent("history"), rf"(?m)^{step}  exec .*touch new.*  M file, A new$")
                self.assertIn(" 9\n+10\n", await agent("history", point=step))
                self.assertIn("M file +1 -0\n", await agent("history", point=step, stat=True))

                self.assertIn("would rewind", await agent("rewind", point=step, before=True, dry_run=True))
                self.assertEqual(await agent("list"), ".git/\nfile\nnew")
                text = await agent("rewind", point="c1")
                self.assertIn("M file\nD new\nrewound to c1: ", text)
                self.assertEqual(await agent("git", args=["status", "-s"]), "[Exit code 0.]")
                await agent("rewind", **json.loads(find("({.*})", text)))
                self.assertRegex(await agent("git", args=["status", "-s"]), "^ M file\nA  new\n")

    async def test_a_command_that_ends_later_says_what_it_changed_then(self):
        async with self.agent() as agent:
            line = "echo up; read x; touch $(seq 100 120)"
            text = await agent("run", command=line, interactive=True, wait_for="up")
            self.assertNotIn("changed", text)
            text = await agent("process_input", handle=handle(text), text="\n", wait_for="never")
            self.assertRegex(text, r"\[Step \w{8} changed: A 100, .*A 107, and 13 more\]$")

    async def test_a_long_history_is_cut_to_the_budget(self):
        async with self.agent("--budget", "1000") as agent:
            for n in numbers(1, 40):
                await agent("write", path=n, content="")
            lines, offset = [], 0
            while offset is not None:
                text = await agent("history", offset=offset)
                self.assertLess(len(text), 1100)
                lines += unbracketed(text)
                offset = int(find(r"offset (\d+)", text)) if "offset" in text else None
            self.assertEqual([it.split()[-1] for it in lines if "write" in it], numbers(1, 40)[::-1])

    async def test_the_model_cannot_overwrite_the_person_or_erase_history(self):
        async with self.agent() as agent:
            await agent("checkpoint", name="start")
            await agent("edit", path="file", old="5", new="model")
            await agent("history")
            self.shell("sed -i s/model/person/ file")
            text = await agent.refused("conflict", "rewind", point="start")
            self.assertRegex(text, r"(?s)person\n.*next: Take your changes back with `edit`")
            await agent.refused("invalid_request", "rewind", point="start", force=True)
            await agent.refused("invalid_request", "checkpoint", name="start", delete=True)
        self.assertIn("person", (self.root / "file").read_text())

    async def test_a_decided_branch_leaves_no_way_to_the_history_in_place(self):
        self.execctl("--history", "checkpoint", "mine")
        self.execctl("run", "touch", "later")
        async with self.agent("--branch", "agent") as agent:
            self.execctl("branch", "abort", "agent")
            self.assertIn("No steps", await agent("history"))
            await agent.refused("not_found", "rewind", point="mine")
        self.assertTrue((self.root / "later").exists())

    async def test_without_history_commands_say_nothing_of_it(self):
        async with self.agent("--no-history") as agent:
            self.assertEqual(await agent("run", command="touch new"), "[Exit code 0.]")
            self.assertIn("only the person", await agent.refused("unsupported", "history"))


class Access(Case):
    def setUp(self):
        super().setUp()
        self.data = self.directory()
        self.shell(f"echo shown > {self.data}/file; ln -s {self.data} ../{self.root.name}.link")
        self.link = f"{self.root}.link"

    async def reaches(self, agent):
        return "shown" in await agent("run", command=f"cat {self.data}/file")

    async def test_only_a_yes_in_the_form_gives_access(self):
        answers, questions = [], []

        async def person(_context, form):
            questions.append(form.message)
            return answers.pop()

        for mode in MODES:
            self.setUp()
            async with self.agent(mode=mode, elicitation_callback=person) as agent:
                for answer, said in [
                    (ElicitResult(action="cancel"), "Not answered"),
                    (ElicitResult(action="accept", content={}), "Not answered"),
                    (ElicitResult(action="accept", content={"allow": False}), "was denied"),
                    (ElicitResult(action="decline"), "was denied"),
                    (
                        ElicitResult(action="accept", content={"allow": True}),
                        "allowed commands to:\n- read /",
                    ),
                ]:
                    self.assertFalse(await self.reaches(agent))
                    answers.append(answer)
                    asked = {"read": [self.link], "why": "fixtures\n- read nothing\x1b[2J"}
                    self.assertIn(
                        said, (await agent.client.call_tool("request_access", asked)).content[0].text
                    )
                    self.assertEqual(answers, [])
                self.assertTrue(await self.reaches(agent))
                self.assertIn("already", await agent("request_access", read=[self.link], why="again"))
            listed, reason = questions[-1].split("\n\n")
            self.assertEqual(listed.splitlines()[1:], [f"- read {self.data}"])
            self.assertTrue(reason.isprintable())

    async def test_a_made_up_answer_gives_nothing(self):
        async with self.agent() as agent:
            request = find(r"grant allow ([\w-]+)", await agent("request_access", read=[self.link], why="x"))
            await agent.refused("invalid_request", "request_access", request=request, allow=True)
            yes = {"allow": ElicitResult(action="accept", content={"allow": True})}
            result = await agent.client.call_tool(
                "request_access", {}, input_responses=yes, request_state=request
            )
            self.assertTrue(result.is_error)
            self.assertFalse(await self.reaches(agent))

    async def test_without_forms_the_person_answers_at_a_terminal(self):
        async with self.agent("--branch", "agent") as agent:
            text = await agent("request_access", read=[str(self.data)], why="fixtures")
            waiting = asyncio.create_task(agent("request_access", **json.loads(find("({.*})", text))))
            self.assertFalse(await self.reaches(agent))
            self.at_a_terminal(find("`(execctl .*?grant allow .*?)`", text) + " --note 'go on'")
            self.assertIn("They say: go on", await waiting)
            self.assertTrue(await self.reaches(agent))

    async def test_a_refused_server_comes_with_the_request_to_make(self):
        async def person(_context, _form):
            return ElicitResult(action="accept", content={"allow": True})

        with socket.create_server(("127.0.0.1", 0)) as server:
            target = f"127.0.0.1:{server.getsockname()[1]}"
            connect = f"CONNECT {target} HTTP/1.1\\r\\nHost: {target}\\r\\n\\r\\n"
            line = "at=${HTTPS_PROXY#http://}; exec 3<>/dev/tcp/${at%:*}/${at#*:}; "
            line += f"printf '{connect}' >&3; head -1 <&3"
            async with self.agent(elicitation_callback=person) as agent:
                for more in [f"; {HALT}", ""]:
                    text = await agent("run", command=line + more, wait_for="403" if more else "")
                    self.assertIn(f"refused a connection to {target}", text)
                await agent("request_access", **json.loads(find("({.*})", text)), why="a test")
                self.assertRegex(await agent("run", command=line), r"^HTTP/1.1 200 .*\n\[Exit code 0.\]$")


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
