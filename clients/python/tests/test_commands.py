import asyncio
import random
import signal
import subprocess
import sys

import pytest
from conftest import PATIENCE, eventually, refused

import execd
from execd import v1

NUMBERS = "".join(f"{n}\n" for n in range(1, 400_001)).encode()


def running(workspace):
    return workspace.call(v1.Ps()).running


def test_a_result_has_both_streams_and_the_ending(workspace):
    workspace.mkdir("sub")
    result = workspace.run('echo "$A" "${PWD##*/}"; echo no >&2; exit 3', env={"A": "a"}, cwd="sub")
    assert (result.text, result.stderr, result.exit_code, result.ok) == ("a sub\n", b"no\n", 3, False)
    assert "exit_code=137" in repr(workspace.run("kill -9 $$", cwd=None, env=None, stdin=None))
    assert workspace.run(["sleep", "600"], timeout=0.01).exit_code == 124
    assert workspace.run(["no-such-program"]).exit_code == 127
    with pytest.raises(TypeError):
        workspace.run("true", timeuot=1)


def test_a_command_is_contained(workspace, home):
    (home / "canary").write_text("secret")
    assert not workspace.run(["cat", home / "canary"]).ok


def test_a_result_names_the_wall_that_its_command_met(workspace, home, monkeypatch):
    (home / "canary").write_text("secret")
    [wall] = workspace.run(["cat", home / "canary"]).walls
    assert list(wall.grant.allow_read) == [str(home / "canary")]
    monkeypatch.setenv("API_KEY", "secret")
    assert "--set-env API_KEY" in repr(workspace.run("set -u; echo $API_KEY"))


def test_input_and_output_of_any_size_are_exact(workspace):
    data = random.Random(1).randbytes(3_000_000)
    assert workspace.run(["cat"], stdin=data).stdout == data
    assert workspace.run(["head", "-c3"], stdin=data).stdout == data[:3]


@pytest.mark.parametrize("kept", [0, 10, 100_000])
def test_a_result_that_lost_output_does_not_pass_for_a_whole_one(workspace, kept):
    cut, text = workspace.run("seq 400000", max_output=2 * kept), NUMBERS.decode()
    assert cut.omitted_bytes == len(text) - 2 * kept and "left out" in repr(cut)
    gap = f"\n[{cut.omitted_bytes} bytes of output are left out]\n"
    assert cut.excerpt() == text[:kept] + gap + text[len(text) - kept :]
    for name in ("stdout", "stderr", "text"):
        assert refused("too_large", getattr, cut, name).effect == "applied"
    assert workspace.run("printf abc", max_output=3).text == "abc"


def test_a_reply_that_outlived_its_output_says_so(tree):
    """A host keeps the output under a made-up id only in memory."""

    async def main():
        async with await execd.aio.open(tree) as workspace:
            id = (await workspace._send(v1.Exec(shell="echo gone"))).id
        await asyncio.to_thread(subprocess.run, ["execctl", "shutdown"], check=True)
        async with await execd.aio.open(tree) as workspace:
            return await workspace.run("echo gone", id=id)

    again = asyncio.run(main())
    assert (again.replayed, again.omitted_bytes) == (True, 5)


def test_a_wait_that_is_cancelled_loses_no_output(tree):
    async def main():
        async with await execd.aio.open(tree) as workspace:
            process = await workspace.start("echo first; cat", keep_stdin=True)
            waiting = asyncio.create_task(process.wait())
            while not process._gathered.parts():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            waiting.cancel()
            await process.write("second", close=True)
            return [(await process.wait()).text for _ in range(2)]

    assert asyncio.run(main()) == ["first\nsecond"] * 2


def test_merged_streams_are_in_the_order_written(workspace):
    line = "for n in $(seq 500); do echo $n; echo -$n >&2; done"
    merged = workspace.run(line, merge=True)
    assert (merged.text, merged.stderr) == ("".join(f"{n}\n-{n}\n" for n in range(1, 501)), b"")
    workspace.run("echo apart >&2", id="a")
    assert workspace.run("echo apart >&2", id="a", merge=True).text == "apart\n"


def test_code_that_runs_again_under_its_key_repeats_nothing(workspace):
    def count(tree):
        tree.run("echo x >> runs")
        tree.write("n", str(int(tree.read("n")) + 1))
        with tree.start("cat >> runs", keep_stdin=True) as process:
            process.write("y\n", close=True)
            process.wait()
        return tree.read("n")

    workspace.write("n", "0")
    assert [count(workspace.repeatable(key)) for key in "aab"] == [b"1", b"1", b"2"]
    assert workspace.read("runs") == b"x\ny\n" * 2
    refused("id_conflict", workspace.repeatable("a").run, "echo another way")


def test_notes_keep_what_a_first_run_read_and_was_refused(tree, tmp_path):
    for _ in range(2):
        with execd.open(tree) as workspace:
            job = workspace.repeatable("key", notes=tmp_path / "notes")
            refused("not_found", job.read, "n")
            refused("not_found", job.remove, "n")
            job.write("n", "1")
            job.write("n", job.read("n") + b"2")
        subprocess.run(["execctl", "shutdown"], check=True)
        assert (tree / "n").read_text() == "12"


def test_the_version_is_that_of_the_programs():
    assert subprocess.check_output(["execctl", "--version"], text=True).split()[1] == execd.__version__


def test_output_comes_while_the_command_runs(workspace):
    with workspace.start('echo name?; read name; echo "hi $name" >&2; cat', keep_stdin=True) as process:
        assert next(iter(process)) == execd.Output(b"name?\n", stderr=False)
        process.write("you\n")
        assert process.wait_for("hi", timeout=PATIENCE).matched == "hi"
        process.write("end", close=True)
        result = process.wait()
    assert (result.stdout, result.stderr) == (b"end", b"hi you\n")


def test_a_terminal(workspace):
    with workspace.start("test -t 0 && printf 'ab\\rc'; sleep 600", tty=True) as process:
        process.wait_for("c")
        assert process.screen().strip() == "cb"
        process.signal(signal.SIGTERM)
        assert process.wait().exit_code == 143


def test_a_replay_runs_nothing_and_counts_what_is_gone(workspace):
    first, again = (workspace.run("echo x >> runs; seq 400000", id="r") for _ in range(2))
    assert (first.stdout, first.replayed, again.replayed) == (NUMBERS, False, True)
    assert again.omitted_bytes > 0 and sum(len(it.data) + it.gap_bytes for it in again.parts) == len(NUMBERS)
    assert workspace.read("runs") == b"x\n"


@pytest.mark.parametrize("size", [10, 100_000])
def test_another_stdin_is_another_request(workspace, size):
    for replayed in False, True:
        ran = workspace.run("tail -c 1", id="fed", stdin=b"a" * size)
        assert (ran.text, ran.replayed) == ("a", replayed)
    refused("id_conflict", workspace.run, "tail -c 1", id="fed", stdin=b"b" * size)


def test_leaving_ends_a_command_unless_it_has_an_id(workspace):
    with workspace.start("sleep 600"):
        assert running(workspace) == 1
    assert running(workspace) == 0
    with workspace.start("echo mine; cat", id="kept", keep_stdin=True):
        pass
    refused("id_conflict", workspace.run, "cat", id="kept", stdin=b"x" * 100_000)
    with workspace.start("echo mine; cat", id="kept", keep_stdin=True) as joined:
        joined.write(close=True)
        assert joined.wait().text == "mine\n"


def test_ctrl_c_ends_the_command(workspace, tree):
    script = "import execd; execd.open().run('touch started; sleep 600')"
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {script}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tree, stderr=subprocess.PIPE) as caller:
        eventually((tree / "started").exists)
        caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.communicate()[1]
    assert running(workspace) == 0


def test_asyncio_runs_commands_side_by_side_and_cancels_them(tree):
    async def main():
        async with await execd.aio.open(tree) as workspace:
            await workspace.run("mkfifo pipe")
            read, _ = await asyncio.gather(workspace.run("cat pipe"), workspace.run("echo hi > pipe"))
            assert read.text == "hi\n"
            async with await workspace.start("seq 400000") as process:
                assert b"".join([output.data async for output in process]) == NUMBERS

            task = asyncio.create_task(workspace.run("echo > pipe; sleep 600"))
            await workspace.run("cat pipe")
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and (await workspace.call(v1.Ps())).running == 0

    asyncio.run(main())


@pytest.mark.parametrize("name", ["Host", "Workspace", "Branch", "Process"])
def test_the_blocking_client_has_every_method(name):
    public = [{it for it in dir(getattr(module, name)) if it[0] != "_"} for module in (execd.aio, execd)]
    assert public[0] <= public[1]


def test_unread_output_holds_up_neither_a_wait_nor_a_write(workspace):
    with workspace.start("seq 400000; seq 400000; echo ready; cat", keep_stdin=True) as process:
        assert process.wait_for("ready", timeout=PATIENCE).matched == "ready"
        process.write(4 * NUMBERS, close=True)
        assert process.wait().stdout == 2 * NUMBERS + b"ready\n" + 4 * NUMBERS


def test_one_task_may_read_while_another_writes(tree):
    async def main():
        async with await execd.aio.open(tree) as workspace:
            process = await workspace.start(["cat"], keep_stdin=True)
            return (await asyncio.gather(process.wait(), process.write(NUMBERS, close=True)))[0]

    assert asyncio.run(main()).stdout == NUMBERS


@pytest.mark.parametrize("why", ["killed", "out_of_memory", "out_of_processes"])
def test_an_exit_of_0_is_not_ok_if_part_of_the_command_was_killed(why):
    # `run_held` commits on `ok`, and must decide as `execctl run --atomic` does.
    for flag in [False, True]:
        proto = v1.ExecResult(ending=v1.Ending(exit_code=0, **{why: flag}))
        assert execd.Result("id", False, (), proto).ok is not flag
