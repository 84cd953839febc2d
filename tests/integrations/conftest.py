"""mod.rs gives these tests a home of their own, and a network that has only loopback."""

import os
import subprocess

import pytest

import execd


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def host():
    with execd.connect() as host:
        yield host
    subprocess.run(["execctl", "shutdown"], check=True)


@pytest.fixture
def workspace(host, tmp_path_factory):
    return host.open(tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="session")
def image():
    return os.environ["TEST_IMAGE"]
