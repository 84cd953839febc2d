"""Asking the person for more than the policy gives."""

import asyncio
import json
import socket
import unittest

from mcp.types import ElicitResult
from rig import HALT, MODES, Case, find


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


if __name__ == "__main__":
    unittest.main()
