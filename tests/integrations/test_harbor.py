import json
import shutil
import subprocess
import sys
from pathlib import Path


def test_a_task_rewards_only_the_right_solution_and_never_runs_as_another_user(host, image, tmp_path):
    def variant(name, *edits):
        task = shutil.copytree(Path(__file__).with_name("task"), tmp_path / "tasks" / name)
        for file, old, new in [("task.toml", "IMAGE", image), *edits]:
            (task / file).write_text((task / file).read_text().replace(old, new))

    variant("right")
    variant("wrong", ("solution/solve.sh", "wc -w", "wc -l"), ("task.toml", "no-network", "public"))
    user = ("task.toml", "[environment]", '[agent]\nuser = "nobody"\n[environment]')
    variant(
        "user", user, ("task.toml", '"no-network"', '"allowlist"\nallowed_hosts = ["*.example.com", "db"]')
    )
    harbor = [
        Path(sys.executable).with_name("harbor"),
        "run",
        "--path",
        "tasks",
        "--agent",
        "oracle",
        "--quiet",
    ]
    subprocess.run([*harbor, "--env", "execd.integrations.harbor:ExecdEnvironment"], cwd=tmp_path, check=True)

    trials = {it.parent.name.split("__")[0]: it for it in tmp_path.glob("jobs/*/*/result.json")}
    right, wrong, user = (json.loads(trials[it].read_text()) for it in ("right", "wrong", "user"))
    assert (right["exception_info"], wrong["exception_info"]) == (None, None)
    assert [it["verifier_result"]["rewards"]["reward"] for it in (right, wrong)] == [1, 0]
    assert "one user" in user["exception_info"]["exception_message"]
    assert [it.read_text() for it in trials["right"].parent.glob("artifacts/**/answer")] == ["5 words\n"]
    assert not list(tmp_path.glob("jobs/**/link")) and not host.workspaces()
