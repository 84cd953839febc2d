import errno
import os
import pickle
import random
import subprocess

import pytest
from conftest import refused

import execd
from execd import v1


def test_the_main_job(workspace, tree):
    assert workspace.write("src/a.txt", "one\ntwo\n").created
    assert workspace.edit(tree / "src/a.txt", "two", "deux").replacements == 1
    workspace.patch("--- a/src/a.txt\n+++ b/src/a.txt\n@@ -1,2 +1,2 @@\n-one\n+un\n deux\n")
    assert workspace.read("src/a.txt", first_line=2) == b"deux\n"
    workspace.rename("src/a.txt", "b.txt")
    workspace.remove("src")
    workspace.mkdir("out")
    assert [entry.path for entry in workspace.ls().entries] == ["b.txt", "out"]
    assert workspace.stat("b.txt").size == 8
    assert workspace.git("init", "-q").ok
    assert workspace.git("status", "--short").text == "?? b.txt\n"
    assert (tree / "b.txt").read_text() == workspace.read_text("b.txt") == "un\ndeux\n"


@pytest.mark.parametrize("size", [0, 96 << 10, (96 << 10) + 1, 240 << 10, 3_000_001])
def test_chunks_are_hidden_and_execctl_sees_the_same_request(workspace, tree, size):
    data = random.Random(size).randbytes(size)
    workspace.write("big", data, id="once")
    assert (tree / "big").read_bytes() == workspace.read("big") == data
    (tree / "big").unlink()
    subprocess.run(["execctl", "-C", tree, "--id", "once", "write", "big"], input=data, check=True)
    assert not (tree / "big").exists()


def test_text_has_the_encoding_that_is_named(workspace, tree):
    filler = "表\n" * 100_000
    workspace.write("f", "a\nb\n" + filler, encoding="shift_jis")
    workspace.edit("f", "a", "名", encoding="shift_jis")
    workspace.patch("--- a/f\n+++ b/f\n@@ -2 +2 @@\n-b\n+前\n", encoding="shift_jis")
    assert (tree / "f").read_text("sjis") == workspace.read_text("f", encoding="sjis") == "名\n前\n" + filler


def test_pages_are_hidden(workspace, tree):
    names = [f"{n:04}{'x' * 200}" for n in range(1500)]
    for name in names:
        (tree / name).touch()
    (tree / "long").write_text(f"needle {'y' * 100}\n" * 5000)
    assert [entry.path for entry in workspace.ls().entries] == [*names, "long"]
    [found] = workspace.search("needle").files
    assert [line.number for line in found.lines] == list(range(1, 5001))
    workspace.run("git init -q && git add long")
    [diff] = workspace.call(v1.RepoDiff(staged=True)).files
    assert diff.patch == workspace.git("diff", "--cached", "--full-index").stdout


def test_any_name_travels(workspace, tree):
    for name in [b"caf\xe9", b'"quoted', b'a\\"\xff\n']:
        workspace.write(name, name)
        assert (tree / os.fsdecode(name)).read_bytes() == name
        assert workspace.run([b"cat", name]).stdout == name
    listed = [entry.path for entry in workspace.ls().entries]
    assert sorted(map(execd.decode_path, listed)) == sorted(os.listdir(tree))
    assert all(workspace.read(path) == os.fsencode(execd.decode_path(path)) for path in listed)


def test_an_error_keeps_its_parts(workspace, tree):
    workspace.write("a", "x")
    error = pickle.loads(pickle.dumps(refused("no_match", workspace.edit, "a", "y", "z", id="e")))
    assert (error.effect, error.retry, error.id) == ("none", "after_change", "e")
    assert error.next and error.next in str(error)
    refused("outside_workspace", workspace.read, f"{tree}2/a")
    refused("invalid_request", workspace.mkdir, "b", id="i" * 129)
    refused("too_large", workspace.edit, "a", "x", "y" * (33 << 20))
    assert workspace.read("a") == b"x"


def test_the_cells_paths_copy_and_realpath(workspace, tree):
    workspace.run("mkdir /tmp/d && echo a >/tmp/d/a")
    refused("outside_workspace", workspace.read, "/tmp/d/a")
    workspace.write("/tmp/d/b", b"b" * 300_000, cell=True)
    assert workspace.read("/tmp/d/b", cell=True) == b"b" * 300_000
    assert workspace.copy("/tmp/d", "d", recursive=True, cell=True).entries == 3
    assert workspace.realpath("d/../d/a") == f"{tree}/d/a"
    assert workspace.run("cat a", cwd="/tmp/d", cell=True).text == "a\n"
    assert refused("not_found", workspace.read, "missing").errno == errno.ENOENT


def test_arguments_and_edits_of_any_size(workspace, tree):
    workspace.write("a", "x")
    workspace.edit("a", "x", "é" * 200_000)
    assert workspace.read_text("a") == "é" * 200_000
    assert workspace.run(f"x={'é' * 200_000}; printf %s $x").text == "é" * 200_000
    command = ["sh", "-c", "echo $# >>count", *(f"word-{number:020}" for number in range(20_000))]
    assert workspace.run(command, id="long").ok and workspace.run_held(command).ok
    # Another client splits it in the same way.
    subprocess.run(["execctl", "-C", tree, "--id", "long", "run", "--", *command], input=b"", check=True)
    assert workspace.read("count") == b"19999\n" * 2


def test_an_id_runs_once(workspace):
    replies = [workspace.reply(v1.Mkdir(path="d"), id="m") for _ in range(2)]
    assert [(reply.replayed, reply.mkdir.created) for reply in replies] == [(False, True), (True, True)]
    refused("id_conflict", workspace.mkdir, "other", id="m")


def test_a_watch_misses_nothing_after_its_first_result(workspace, tree):
    news = workspace.watch()
    assert not next(news).changes
    (tree / "new").touch()
    assert [change.path for change in next(news).changes] == ["new"]


def test_what_is_not_content_empties_no_file(workspace):
    workspace.write("a", bytearray(b"kept"))
    for wrong in [None, 0]:
        with pytest.raises(TypeError):
            workspace.write("a", wrong)
    assert workspace.read("a") == b"kept"


def test_one_glob_is_not_a_list_of_its_letters(workspace):
    for name in ["a.py", "b.rs"]:
        workspace.write(name, "x")
    assert [it.path for it in workspace.ls(globs="*.py").entries] == ["a.py"]
    assert [it.path for it in workspace.search("x", globs="*.py").files] == ["a.py"]
