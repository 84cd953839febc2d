"""A model that works in a branch, and the person who decides about it."""

import asyncio
import unittest

from rig import Case, find, handle, unbracketed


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


if __name__ == "__main__":
    unittest.main()
