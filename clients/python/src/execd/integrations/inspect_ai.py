"""A sandbox for Inspect, which knows it as `execd`. Each sample has a workspace of its own."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import shlex
import shutil
import tempfile
from typing import Any, Literal, overload

from google.protobuf import json_format
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict, field_validator

from .. import Error, aio, decode_path, v1
from .._ids import fresh_id
from ._common import is_gone, not_started, os_errors, remove_tree, was_cut_off

_NAME = re.compile("inspect-[0-9a-f]{12}")
# Workspaces that the host may have made for a sample whose start was cancelled.
_abandoned: set[str] = set()


class ExecdConfig(BaseModel):
    """Without an image, a sample starts in an empty directory, on this machine's system."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str = ""
    workdir: str = ""
    policy: dict[str, Any] = {}
    """The fields of `execd.v1.Policy`, such as `{"allow_net": ["pip"]}`."""

    @field_validator("policy")
    @classmethod
    def _is_a_policy(cls, policy: dict[str, Any]) -> dict[str, Any]:
        json_format.ParseDict(policy, v1.Policy())
        return policy

    def __hash__(self) -> int:
        return hash((self.image, self.workdir))


@sandboxenv(name="execd")
class ExecdSandbox(SandboxEnvironment):
    """Its config is an `ExecdConfig`, or the name of an image."""

    def __init__(self, host: aio.Host, workspace: aio.Workspace, users: list[str]) -> None:
        super().__init__()
        self._host, self.workspace, self._users = host, workspace, users

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ExecdConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        config = (
            config if isinstance(config, ExecdConfig) else ExecdConfig.model_validate({"image": config or ""})
        )
        policy, name = json_format.ParseDict(config.policy, v1.Policy()), f"inspect-{fresh_id()[:12]}"
        has_image = bool(config.image or policy.image)
        directory = None if has_image else tempfile.mkdtemp(prefix=f"{name}-")
        async with contextlib.AsyncExitStack() as on_failure:
            if directory:
                on_failure.callback(shutil.rmtree, directory, ignore_errors=True)
            on_failure.callback(_abandoned.add, name)
            host = await on_failure.enter_async_context(await aio.connect())
            workspace = await host.create(
                name, directory, policy=policy, image=config.image, workdir=config.workdir
            )
            # The cell's user is not always the caller: root's commands run as another.
            users = ["root", "0"] if has_image else (await workspace.run("id -un; id -u")).text.split()
            on_failure.pop_all()
        return {"default": cls(host, workspace, users)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for sandbox in (it.as_type(cls) for it in environments.values()):
            async with sandbox._host as host:
                await _destroy(host, sandbox.workspace.name)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        while _abandoned:
            with contextlib.suppress(Error, FileNotFoundError):
                await cls.cli_cleanup(_abandoned.pop())

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with await aio.connect() as host:
            for it in await host.workspaces():
                if _NAME.fullmatch(it.name) and it.owner == os.geteuid() and id in (None, it.name):
                    await _destroy(host, it.name)

    def default_polling_interval(self) -> float:
        return 0.2

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        self._require(user)
        command = shlex.join(["execctl", "--workspace", self.workspace.name, "shell"])
        return SandboxConnection(type="execd", command=command, container=self.workspace.name)

    def _require(self, user: str | None) -> None:
        if user is not None and user not in self._users:
            raise SandboxUserUnsupportedError(f"the sandbox has one user, and that is not {user!r}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        self._require(user)
        # Inspect's limit is for each stream.
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with os_errors(cwd):
            try:
                result = await self.workspace.run(
                    cmd, stdin=input, cwd=cwd, env=env, timeout=timeout, max_output=2 * most, cell=True
                )
            except Error as error:
                if is_gone(error):
                    raise SandboxUnavailableError(error.message) from error
                raise
        ending = result.proto.ending
        if was_cut_off(result):
            raise SandboxUnavailableError("the workspace went while the command ran")
        if ending.timed_out:
            raise SandboxTimeoutError(
                f"the command took more than {timeout} s", result.excerpt(), reason="command"
            )
        if ending.not_started.errno == "EACCES":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        if result.omitted_bytes or max(len(result.stdout), len(result.stderr)) > most:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.excerpt()
            )
        stderr = result.excerpt("stderr") + not_started(result)
        return ExecResult(result.ok, result.exit_code, result.text, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        self._require(user)
        with os_errors(file):
            await self.workspace.write(file, contents, cell=True)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        self._require(user)
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with os_errors(file):
            read = await self.workspace.call(v1.Read(path=self.workspace._path(file), length=most), cell=True)
        if read.size > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return read.data.decode() if text else read.data


async def _destroy(host: aio.Host, name: str) -> None:
    directory = decode_path((await host.call(v1.Destroy(name=name, force=True))).directory)
    # Only a directory that `sample_init` made is named so.
    if os.path.basename(directory).startswith(f"{name}-"):
        await asyncio.to_thread(remove_tree, directory)
