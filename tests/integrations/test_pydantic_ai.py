import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceOutputLimitError, WorkspaceRef
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from execd.integrations.pydantic_ai import ExecdBackend, ExecdWorkspace


class TestHeld(WorkspaceBackendSuite):
    @pytest.fixture
    def fresh_backend(self, workspace):
        return lambda: ExecdBackend(workspace, held=True)

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self, workspace):
        return lambda ref: ExecdBackend(workspace, held=True, ref=ref)

    @pytest.fixture
    def destroy_environment(self, workspace):
        async def abort(backend):
            workspace.open_branch(backend.ref.id).abort()

        return abort


class TestInPlace(WorkspaceBackendSuite):
    # A directory has its ref from the start, so there is no first use that could make two.
    test_concurrent_first_use_shares_one_environment = None

    @pytest.fixture
    def destructive_backend(self, workspace):
        return lambda: ExecdBackend(workspace)

    @pytest.fixture
    def backend(self, workspace):
        return ExecdBackend(workspace)

    @pytest.fixture
    def attach_backend(self, workspace):
        return lambda ref: ExecdBackend(workspace, ref=ref)

    @pytest.fixture
    def destroy_environment(self, workspace):
        async def destroy(_):
            workspace.destroy()

        return destroy


def agent_that_counts(*capabilities):
    """Its model calls a tool twice, under one id as some models do. Each call adds two lines to a file."""

    def model(messages, _):
        calls = sum(isinstance(it, ModelResponse) for it in messages) % 3
        return ModelResponse([TextPart("done") if calls == 2 else ToolCallPart("count", {}, "call_0")])

    agent = Agent(FunctionModel(model), capabilities=capabilities)

    @agent.tool
    async def count(ctx: RunContext) -> str:
        for _ in range(2):
            await ctx.workspace.run("echo x >> runs", shell=True)
        return await ctx.workspace.read_text("runs")

    return agent


def test_a_run_that_is_tried_again_repeats_nothing(workspace):
    agent = agent_that_counts(ExecdWorkspace(workspace))
    for run_id, lines in [("a", 4), ("a", 4), ("b", 8)]:
        assert agent.run_sync("go", run_id=run_id).output == "done"
        assert workspace.read("runs") == b"x\n" * lines


def test_hooks_around_a_call_each_run_their_command(workspace):
    class Hooks(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, args, handler, **_):
            await ctx.workspace.run("echo x >> runs", shell=True)
            result = await handler(args)
            await ctx.workspace.run("echo x >> runs", shell=True)
            return result

    agent_that_counts(ExecdWorkspace(workspace), Hooks()).run_sync("go")
    assert workspace.read("runs") == b"x\n" * 8


def test_a_conversation_keeps_its_branch_and_cannot_name_another(workspace):
    agent = agent_that_counts(ExecdWorkspace(workspace, held=True))
    first = agent.run_sync("go")
    again = agent.run_sync("more", message_history=first.all_messages())
    assert again.workspace.ref == first.workspace.ref and not workspace.ls().entries
    workspace.open_branch(first.workspace.ref.id).commit()
    assert workspace.read("runs") == b"x\n" * 8

    with pytest.raises(ValueError):
        ExecdBackend(workspace, held=True, ref=WorkspaceRef(provider="execd", id=workspace.branch().name))


@pytest.mark.anyio
async def test_the_cell_contains_it_and_lost_output_is_an_error(workspace, tmp_path):
    (tmp_path / "private").write_text("made up")
    backend = ExecdBackend(workspace)
    with pytest.raises(FileNotFoundError):
        await backend.read_bytes(str(tmp_path / "private"))
    with pytest.raises(WorkspaceOutputLimitError):
        await backend.run(["head", "-c", "65M", "/dev/zero"])
