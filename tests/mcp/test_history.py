"""The tools that list steps and rewind."""

import json
import unittest

from rig import Case, find, handle, numbers, unbracketed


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


if __name__ == "__main__":
    unittest.main()
