"""An environment for Harbor's tasks that name a prebuilt image. Each trial has a workspace of its own."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.models.trial.config import ResourceMode

from .. import Error, aio, v1
from .._ids import fresh_id
from ..aio._result import MAX_OUTPUT, Gathered, Result
from ._common import not_started, os_errors, was_cut_off


class ExecdEnvironment(BaseEnvironment):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._name = f"harbor-{fresh_id()[:12]}"
        self._host: aio.Host | None = None
        self._workspace: aio.Workspace | None = None

    @staticmethod
    def type() -> str:
        return "execd"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def workspace(self) -> aio.Workspace:
        if not self._workspace:
            raise RuntimeError("the environment is not started")
        return self._workspace

    def _validate_definition(self) -> None:
        if not self.task_env_config.docker_image:
            raise ValueError("execd builds no image: name one as `docker_image` under [environment]")
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError(f"execd runs one image, and the task has a {COMPOSE_FILE_NAME}")
        if self._host_mounts:
            raise ValueError("execd mounts nothing of this machine in a task")

    def _policy(self) -> v1.Policy:
        # A limit needs a host with a cgroup, so it is set only where Harbor was told to enforce it.
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.IGNORE) or 0
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.IGNORE) or 0
        limits = v1.Limits(cpu_millis=round(cpus * 1000), memory_bytes=memory_mb << 20)
        # Without a port, a host that is named like a preset, such as `all`, would be taken for that.
        hosts = [it if "." in it else f"{it}:443" for it in self.network_policy.allowed_hosts]
        return v1.Policy(allow_net=["all"] if self._network_is_public else hosts, limits=limits)

    async def start(self, force_build: bool) -> None:
        image, workdir = self.task_env_config.docker_image or "", self.task_env_config.workdir or ""
        self._host = await aio.connect()
        if force_build:
            await self._host.pull_image(image)
        self._workspace = await self._host.create(
            self._name, policy=self._policy(), image=image, workdir=workdir
        )
        for path in self._mount_targets(writable_only=True):
            await self.workspace.mkdir(path, cell=True)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        host, self._host, self._workspace = self._host, None, None
        if host:
            async with host:
                try:
                    await host.call(
                        v1.Destroy(name=self._name, force=True) if delete else v1.Stop(name=self._name)
                    )
                except Error as error:
                    # Its start failed.
                    if error.code != "not_found":
                        raise

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if (user := self._resolve_user(user)) not in (None, "root", "0", 0):
            raise RuntimeError(f"execd has one user in an image, root, and cannot run as {user!r}")
        emit, gathered = self._output_callback(), Gathered()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Tasks are written for Harbor's Docker environment, which has bash and one stream.
        async with await self.workspace.start(
            ["bash", "-c", command],
            cwd=cwd,
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            merge=True,
            cell=True,
            cancel_on_disconnect=True,
        ) as process:
            async for output in process:
                gathered.add(output, MAX_OUTPUT)
                if emit:
                    await emit(decoder.decode(output.data), "stdout")
            ended = await process.wait()
        result = Result(ended.id, ended.replayed, gathered.parts(), ended.proto)
        if was_cut_off(result):
            raise RuntimeError("the environment went while the command ran")
        if result.proto.ending.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.excerpt() + not_started(result), return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with os_errors(target_path):
            await self.workspace.upload(source_path, target_path, cell=True)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        def warn(error: Error) -> None:
            self.logger.warning("not downloaded: %s", error.message)

        with os_errors(source_path):
            await self.workspace.download(source_path, target_path, on_skip=warn, cell=True)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)
