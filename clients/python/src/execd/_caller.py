"""What a child would inherit from this process: some variables, the umask, the priority and the limits."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from fnmatch import fnmatchcase

from . import v1

# These tables are the `execd-proto` crate's. tests/clients/python.rs compares them.
FOR_WORKSPACE = "*HOME *PATH *ROOT *_DIR *_PREFIX *_INSTALL *ENV_VERSION *TOOLCHAIN"
FOR_WORKSPACE += " VIRTUAL_ENV GIT_CONFIG_GLOBAL"
FOR_COMMAND = "PATH TERM COLORTERM EMAIL LANG LANGUAGE LC_* TZ GIT_AUTHOR_* GIT_COMMITTER_*"
_MAKE_FILES = {"write", "patch", "edit", "mkdir", "remove", "rename", "exec", "git", "run_held", "rewind"}
_RLIMITS = "as core cpu data fsize memlock msgqueue nice nofile nproc rtprio rttime sigpending stack"


def variables(patterns: str) -> dict[str, str]:
    names = [name for name in os.environ if any(fnmatchcase(name, it) for it in patterns.split())]
    # Protobuf takes only valid text.
    return {name: os.environ[name] for name in names if (name + os.environ[name]).isprintable()}


def complete(request: v1.Request, is_local: bool) -> None:
    """Adds them to a request that names none. Another machine's `execctl stdio` adds its own limits."""
    action = request.WhichOneof("action")
    if action in _MAKE_FILES and not request.HasField("umask"):
        # os.umask reads the mask only by setting it, which other threads would see.
        with contextlib.suppress(OSError), open("/proc/self/status", "rb", buffering=0) as status:
            if found := re.search(rb"^Umask:\t(\d+)", status.read(256), re.MULTILINE):
                request.umask = int(found[1], 8)
    if action in ("exec", "git", "run_held") and is_local:
        caller = (request.run_held.exec if action == "run_held" else getattr(request, action)).caller
        if not caller.HasField("process_limits"):
            caller.process_limits.CopyFrom(process_limits())


def process_limits() -> v1.ProcessLimits:
    cpus = sum(1 << cpu for cpu in os.sched_getaffinity(0))
    own = v1.ProcessLimits(
        nice=os.getpriority(os.PRIO_PROCESS, 0),
        scheduler=os.sched_getscheduler(0),
        cpus=cpus.to_bytes((cpus.bit_length() + 7) // 8, "little"),
    )
    for name in _RLIMITS.split():
        both = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        soft, hard = (None if it == resource.RLIM_INFINITY else it % 2**64 for it in both)
        own.rlimits[name].CopyFrom(v1.ResourceLimit(soft=soft, hard=hard))
    return own


def has_more_than(host: v1.ProcessLimits) -> bool:
    """Whether a host is stricter than this process in any way. Any process can raise a soft limit."""

    def hard(limit: v1.ResourceLimit) -> int:
        return limit.hard if limit.HasField("hard") else 2**64

    own = process_limits()
    cpus = int.from_bytes(own.cpus, "little") & ~int.from_bytes(host.cpus, "little")
    yields = host.scheduler in (os.SCHED_BATCH, os.SCHED_IDLE) and host.scheduler > own.scheduler
    lower = any(
        hard(it) < hard(own.rlimits[name]) for name, it in host.rlimits.items() if name in own.rlimits
    )
    return host.nice > own.nice or yields or bool(host.cpus and cpus) or lower
