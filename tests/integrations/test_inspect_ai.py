import os
import subprocess
import sys

import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from execd.integrations.inspect_ai import ExecdSandbox

pytestmark = pytest.mark.anyio

NEED_A_SECOND_USER = ["test_read_file_as_user", "test_write_file_as_user", "test_exec_as_user"]


@pytest.fixture
async def sandbox_env(host, request):
    if request.node.originalname in NEED_A_SECOND_USER:
        request.applymarker(pytest.mark.xfail(strict=True))
    environments = await ExecdSandbox.sample_init("task", None, {})
    yield environments["default"]
    await ExecdSandbox.sample_cleanup("task", None, environments, interrupted=False)


async def test_another_user_and_too_much_output_are_refused(sandbox_env):
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.write_file("f", "", user="root")
    own = (await sandbox_env.exec(["id", "-u"])).stdout.strip()
    await sandbox_env.write_file("f", "", user=own)
    with pytest.raises(OutputLimitExceededError):
        await sandbox_env.exec(["head", "-c", "11M", "/dev/zero"])


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def solve():
    async def solve(state, generate):
        line = "cat given; test ! -e mine && mkdir -m 0 mine && echo ' alone in' $PWD"
        state.output.completion = (await sandbox().exec(["sh", "-c", line])).stdout
        return state
    return solve

@task
def alone(where="-"):
    samples = [Sample("go", target=f"{n} alone in {where}", files={"given": f"{n}"}) for n in range(3)]
    return Task(samples, solver=solve(), scorer=match("any"))
"""


def evaluate(tmp_path, *args):
    """Runs Inspect's own command, which must find the sandbox by its entry point."""
    from inspect_ai.log import list_eval_logs, read_eval_log

    (tmp_path / "alone.py").write_text(TASK)
    command = [sys.executable, "-m", "inspect_ai._cli.main", "eval", "alone.py", "--model", "none", *args]
    subprocess.run([*command, "--display", "none"], cwd=tmp_path, check=True)
    log = read_eval_log(list_eval_logs(str(tmp_path / "logs"))[0])
    assert log.status == "success", log.error
    return log.results.scores[0].metrics["accuracy"].value


def left(host):
    named = [it.name for it in host.workspaces()] + os.listdir(os.environ["TMPDIR"])
    return [it for it in named if it.startswith("inspect-")]


async def test_an_evaluation_gives_each_sample_a_workspace_and_clears_it(host, tmp_path):
    where = f"where={os.environ['TMPDIR']}"
    assert evaluate(tmp_path, "--sandbox", "execd", "-T", where, "--no-sandbox-cleanup") == 1
    assert len(left(host)) == 6
    await ExecdSandbox.cli_cleanup(None)
    assert not left(host)


def test_an_evaluation_in_an_image(host, image, tmp_path):
    assert evaluate(tmp_path, "--sandbox", f"execd:{image}", "-T", "where=/workspace") == 1
    assert not left(host)
