import asyncio

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from langgraph.checkpoint.memory import InMemorySaver

from execd import v1
from execd.integrations.deepagents import ExecdSandbox

pytestmark = pytest.mark.anyio


class TestSuite(SandboxIntegrationTests):
    # These contradict deepagents' own protocol, so its base class fails them too: there, a write replaces a
    # file, and a glob gives only files, by their absolute paths.
    OUTDATED = """
        write_existing_file_fails glob glob_basic_pattern glob_with_directories glob_hidden_files_explicitly
        glob_with_character_class glob_with_question_mark
    """

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, host, tmp_path_factory):
        # Two cases run `python`, which Debian lacks.
        work = tmp_path_factory.mktemp("work")
        (work / "python").symlink_to("/usr/bin/python3")
        return ExecdSandbox(host.open(work, policy=v1.Policy(env={"PATH": f"{work}:/usr/bin:/bin"})))

    @pytest.fixture(autouse=True)
    def _outdated(self, request):
        if request.node.name.removeprefix("test_") in self.OUTDATED.split():
            request.applymarker(pytest.mark.xfail(strict=True, raises=AssertionError))


def test_globs_and_searches_follow_the_protocol(workspace):
    workspace.run("mkdir -p src/d .github; ln -s src link; echo '*.log' > .gitignore")
    for name in ["top.py", "src/a.py", "src/d/b.py", "src/.c.py", ".github/e.py", "x.log"]:
        workspace.write(name, "needle\nneedle\n")
    sandbox, top = ExecdSandbox(workspace), workspace.workdir

    def found(result):
        return [it["path"].removeprefix(f"{top}/") for it in result.matches]

    assert found(sandbox.glob("*.py")) == [".github/e.py", "src/a.py", "src/d/b.py", "top.py"]
    assert found(sandbox.glob("/*.py")) == ["top.py"]
    assert found(sandbox.glob("d/[a-c].p?", f"{top}/link")) == ["link/d/b.py"]
    assert found(sandbox.glob(".*", "src")) == ["src/.c.py"]
    assert sandbox.glob("../*").error and sandbox.grep("x", "missing").error
    assert found(sandbox.grep("needle", glob="*.log")) == ["x.log"] * 2
    assert [sandbox.grep("needle", "top.py", max_count=n).truncated for n in (1, 2)] == [True, False]
    assert {"path": f"{top}/link", "is_dir": True, "size": 0} in sandbox.ls(top).entries


def test_pages_of_a_file_leave_no_line_out(workspace):
    lines = [f"{n} {'é' * 2000}" for n in range(400)]
    workspace.write("f", "\r\n".join(lines).encode("utf-16"))
    sandbox, offset, seen = ExecdSandbox(workspace), 0, []
    while offset is not None:
        page = sandbox.read("f", offset)
        seen += page.file_data["content"].split("\n")[: page.end_line - offset]
        offset = page.next_offset
    assert seen == lines


def test_output_is_in_order_and_says_what_it_lacks(workspace):
    sandbox = ExecdSandbox(workspace, timeout=1)
    assert sandbox.execute("echo 1; echo 2 >&2; echo 3").output == "1\n2\n3\n"
    flood = sandbox.execute("seq 400000", timeout=0)
    assert flood.truncated and "left out]" in flood.output and flood.output.endswith("400000\n")
    assert sandbox.execute("sleep 600").exit_code == 124


async def test_a_cancelled_command_ends(workspace):
    running = asyncio.create_task(ExecdSandbox(workspace).aexecute("echo $$ > pid; exec sleep 600"))
    await asyncio.to_thread(workspace.run, "until test -s pid; do sleep 0.01; done")
    running.cancel()
    wait = "while kill -0 $(cat pid); do sleep 0.01; done"
    assert (await asyncio.to_thread(workspace.run, wait, timeout=60)).ok


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def test_a_graph_that_is_resumed_repeats_no_command(workspace):
    crashes = [RuntimeError("after the command ran")]

    @wrap_tool_call
    def crash_once(request, handler):
        result = handler(request)
        if crashes:
            raise crashes.pop()
        return result

    args = {"command": "echo x >> runs; wc -l < runs"}
    calls = [AIMessage("", tool_calls=[{"name": "execute", "args": args, "id": it}]) for it in "ab"]
    agent = create_deep_agent(
        Scripted(messages=iter([*calls, AIMessage("done")])),
        backend=ExecdSandbox(workspace),
        middleware=[crash_once],
        checkpointer=InMemorySaver(),
    )
    config = {"configurable": {"thread_id": "t"}}
    with pytest.raises(RuntimeError, match="after the command"):
        agent.invoke({"messages": "go"}, config)
    said = [it.content.split()[0] for it in agent.invoke(None, config)["messages"] if it.type == "tool"]
    assert said == ["1", "2"] and workspace.read("runs") == b"x\nx\n"
