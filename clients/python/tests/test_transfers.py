import io
import os
import random
import signal
import socket
import struct
import subprocess
import tracemalloc

import pytest
from conftest import refused, socket_at

import execd


def describe(top):
    line = "find . -printf '%p %y %m %l\\n' | LC_ALL=C sort; find . -type f -exec md5sum {} + | LC_ALL=C sort"
    return subprocess.check_output(line, shell=True, cwd=top)


def test_a_large_file_goes_both_ways_in_little_memory(workspace, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.writelines(random.Random(n).randbytes(1_000_003) for n in range(48))
    tracemalloc.start()
    workspace.upload(tmp_path / "big", "a/big")
    workspace.download("a/big", tmp_path / "new/back")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    subprocess.run(["cmp", tmp_path / "big", tmp_path / "new/back"], check=True)
    assert peak < 16 << 20


@pytest.mark.parametrize("size", [0, 96 << 10, (96 << 10) + 1, 16 * (120 << 10)])
def test_a_pipe_is_the_same_request_as_its_bytes(workspace, size):
    with subprocess.Popen(["head", "-c", str(size), "/dev/zero"], stdout=subprocess.PIPE, bufsize=0) as head:
        workspace.upload(head.stdout, "/tmp/f", id="once", cell=True)
    workspace.download("/tmp/f", back := io.BytesIO(), cell=True)
    assert back.getvalue() == bytes(size)
    assert workspace.write("/tmp/f", bytes(size), id="once", cell=True).created


@pytest.mark.parametrize("path", ["", "deep/er", "/tmp/there"])
def test_a_tree_comes_back_as_it_went(workspace, tmp_path, path):
    (tmp_path / "tree").mkdir()
    make = """mkdir -p a/b empty; for n in $(seq 100); do echo $n > a/$n; done; seq 100000 > a/b/long
        chmod 750 a/1; chmod 444 a/2; ln -s ../1 a/b/up; ln -s a down; ln -s nowhere dangling
        touch "$(printf 'odd\\377\\n')" '"quoted"'"""
    subprocess.run(["sh", "-ec", make], cwd=tmp_path / "tree", check=True)
    for _ in range(2):
        workspace.upload(tmp_path / "tree", path, id="once", cell=True)
        workspace.download(path, tmp_path / "back", cell=True)
        assert describe(tmp_path / "back") == describe(tmp_path / "tree")
    there = workspace.stat(os.path.join(path, "a/1"), cell=True)
    assert (tmp_path / "back/a/1").stat().st_mtime_ns == there.modified_ns


def test_a_tree_that_fails_halfway_does_not_claim_to_have_done_nothing(workspace, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "taken").write_text("file")
    workspace.write("file", "")
    assert refused("wrong_type", workspace.upload, source, "file/tree").effect == "none"
    workspace.mkdir("tree/taken")
    assert refused("wrong_type", workspace.upload, source, "tree").effect == "unknown"


def test_a_tree_crosses_a_stream(tree, tmp_path):
    (tmp_path / "tree/d").mkdir(parents=True)
    (tmp_path / "tree/d/f").write_bytes(random.Random(1).randbytes(3_000_000))
    with execd.open(tree, via="env") as workspace:
        workspace.upload(tmp_path / "tree", "t")
        workspace.download("t", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(tmp_path / "tree")


def test_a_download_says_what_it_cannot_copy(workspace, tmp_path):
    bad = {
        "mkfifo it": "wrong_type",
        "touch it; chmod 0 it": "denied",
        "mkdir -p it/x; chmod 0 it": "io",
        "ln -s /etc/passwd it": "denied",
        "ln -s ../x it": "denied",
        "ln -s . here; ln -s here/.. it": "denied",
    }
    for n, (line, code) in enumerate(bad.items()):
        assert workspace.run(f"mkdir {n}; cd {n}; touch good; {line}").ok
        refused(code, workspace.download, str(n), tmp_path / "refused")
        skipped = []
        workspace.download(str(n), tmp_path / str(n), on_skip=skipped.append)
        assert [it.code for it in skipped] == [code] and (tmp_path / f"{n}/good").exists()
        assert not (tmp_path / f"{n}/it").is_symlink()
    assert not list(tmp_path.glob("*/.download-*"))


def test_a_download_writes_through_no_link(workspace, tmp_path):
    (tmp_path / "private").mkdir()
    workspace.run(f"ln -s {tmp_path}/private d; ln -s {tmp_path}/private/f f")
    workspace.download("", tmp_path / "to", outside_links=True)
    workspace.run("rm d f; mkdir d; echo x > d/f; echo y > f; chmod u+s f")
    workspace.download("", tmp_path / "to")
    assert not os.listdir(tmp_path / "private") and (tmp_path / "to/d/f").read_text() == "x\n"
    assert not (tmp_path / "to/f").stat().st_mode & 0o7000


def test_a_file_that_changes_on_its_way_is_refused(workspace, tree):
    class Meddling(io.BytesIO):
        def write(self, data):
            (tree / "f").write_bytes(b"y" * 5_000_000)
            return super().write(data)

    workspace.write("f", b"x" * 5_000_000)
    refused("conflict", workspace.download, "f", Meddling())


def test_an_upload_starts_again_with_a_new_host(tree, home):
    class Interrupted(io.BytesIO):
        is_first = True

        def read(self, size):
            if self.tell() and self.is_first:
                self.is_first = False
                with socket_at(home / ".local/state/execd/host.sock", socket.socket.connect) as peer:
                    pid, _, _ = struct.unpack(
                        "iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    )
                os.kill(pid, signal.SIGKILL)
            return super().read(size)

    data = random.Random(1).randbytes(5_000_000)
    with execd.open(tree) as workspace:
        workspace.upload(Interrupted(data), "f")
    assert (tree / "f").read_bytes() == data
