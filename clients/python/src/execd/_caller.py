"""What a child would inherit from this process: some variables, the umask, the priority and the limits."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Container
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from . import v1

# These tables are the `execd-proto` crate's. tests/clients/python.rs compares them.
FOR_WORKSPACE = "*HOME *PATH *ROOT *_DIR *_PREFIX *_INSTALL *ENV_VERSION *TOOLCHAIN"
FOR_WORKSPACE += " VIRTUAL_ENV GIT_CONFIG_GLOBAL GOMODCACHE GOENV CONDARC *_CONFIG_FILE"
FOR_WORKSPACE += " NPM_CONFIG_USERCONFIG npm_config_userconfig"
FOR_COMMAND = "PATH TERM COLORTERM EMAIL LANG LANGUAGE LC_* TZ GIT_AUTHOR_* GIT_COMMITTER_*"
CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR NIX_SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
    GIT_SSL_CAINFO GIT_SSL_CAPATH CARGO_HTTP_CAINFO PIP_CERT NPM_CONFIG_CAFILE npm_config_cafile
    YARN_HTTPS_CA_FILE_PATH DENO_CERT CONDA_SSL_VERIFY BUNDLE_SSL_CA_CERT AWS_CA_BUNDLE
"""
REGISTRIES = """
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_FIND_LINKS PIP_NO_INDEX PIPENV_PYPI_MIRROR
    UV_INDEX UV_INDEX_URL UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_INDEX_STRATEGY UV_FIND_LINKS
    UV_INSECURE_HOST UV_NATIVE_TLS UV_PYTHON_INSTALL_MIRROR POETRY_REPOSITORIES_*_URL PDM_PYPI_URL
    CONDA_CHANNELS CONDA_CHANNEL_ALIAS NPM_CONFIG_*REGISTRY npm_config_*registry pnpm_config_registry
    YARN_REGISTRY YARN_NPM_REGISTRY_SERVER YARN_UNSAFE_HTTP_WHITELIST BUN_CONFIG_REGISTRY
    COREPACK_NPM_REGISTRY NVM_NODEJS_ORG_MIRROR FNM_NODE_DIST_MIRROR PLAYWRIGHT_DOWNLOAD_HOST GOPROXY
    GONOPROXY GOPRIVATE GOSUMDB GONOSUMDB GOINSECURE GOFLAGS CARGO_REGISTRIES_*_INDEX
    CARGO_REGISTRIES_*_PROTOCOL CARGO_REGISTRY_DEFAULT CARGO_NET_GIT_FETCH_WITH_CLI RUSTUP_DIST_SERVER
    RUSTUP_UPDATE_ROOT MVNW_REPOURL BUNDLE_MIRROR__*
"""
JAVA_OPTIONS = "JAVA_TOOL_OPTIONS JDK_JAVA_OPTIONS JAVA_OPTS MAVEN_OPTS GRADLE_OPTS"
_PLAIN_JAVA_OPTIONS = """
    -X* --add-opens=* --add-exports=* -Dfile.encoding=* -Djava.awt.headless=* -Djava.net.prefer*
    -Djavax.net.ssl.trustStore=* -Djavax.net.ssl.trustStoreType=* -Djavax.net.ssl.trustStorePassword=changeit
"""
WITHHELD_BYTES = 4 << 10
_MAKE_FILES = {"write", "patch", "edit", "mkdir", "remove", "rename", "copy"}
_MAKE_FILES |= {"exec", "git", "run_held", "rewind"}
# Which field of an action has the policy whose secrets it brings the values of.
_SECRETS_IN = {"open": "policy", "create": "policy", "rebuild": "policy", "lease": "more", "allow_grant": ""}
_RLIMITS = "as core cpu data fsize memlock msgqueue nice nofile nproc rtprio rttime sigpending stack"


def variables(patterns: str) -> dict[str, str]:
    names = [name for name in os.environ if any(fnmatchcase(name, it) for it in patterns.split())]
    # Protobuf takes only valid text.
    return {name: os.environ[name] for name in names if (name + os.environ[name]).isprintable()}


def registries() -> dict[str, str]:
    return {name: without_logins(name, value) for name, value in variables(REGISTRIES + JAVA_OPTIONS).items()}


def without_logins(name: str, value: str) -> str:
    """As `execd_proto::env::without_logins`."""
    if name == "GOFLAGS":
        return " ".join(it for it in value.split() if it[0] == "-" and not re.search("-X|[\"']", it))
    if name in JAVA_OPTIONS.split():
        options = [it for it in value.split() if not re.search("[\"']", it)]
        plain_ones = _PLAIN_JAVA_OPTIONS.split()
        return " ".join(it for it in options if any(fnmatchcase(it, plain) for plain in plain_ones))

    def is_token(run: str) -> bool:
        return bool(re.search(r"\d", run)) and len(run) >= (24 if run in (run.lower(), run.upper()) else 16)

    plain, *parts = value.split("://")
    for part in parts:
        login = re.match(r"\S*(?<!/)@", part)
        start = login.end() if login and (":" in login[0] or not plain.endswith("ssh")) else 0
        url, *after = re.split("([\\s,|\"'])", part[start:], maxsplit=1)
        host, *names = re.sub("/t/[^/]*", "/t/TOKEN", url.partition("?")[0]).split("/")
        names = ["TOKEN" if any(map(is_token, re.split("[-_.]", it))) else it for it in names]
        plain += "://" + "/".join([host, *names]) + "".join(after)
    return plain


def withheld(passed: Container[str]) -> list[str]:
    """The upper-case names of the other variables, so that a failure can be traced to one."""
    names = [it for it, value in os.environ.items() if value and re.fullmatch("[A-Z0-9_]+", it)]
    names = [it for it in names if it not in passed]
    ends = accumulate(len(it) + 2 for it in names)
    return [name for name, end in zip(names, ends, strict=True) if end <= WITHHELD_BYTES]


def complete(request: v1.Request, is_local: bool) -> None:
    """Adds them to a request that names none. Another machine's `execctl stdio` adds its own limits."""
    action = request.WhichOneof("action")
    if action in _SECRETS_IN:
        _add_secrets(getattr(request, action), _SECRETS_IN[action])
    if action in _MAKE_FILES and not request.HasField("umask"):
        # os.umask reads the mask only by setting it, which other threads would see.
        with contextlib.suppress(OSError), open("/proc/self/status", "rb", buffering=0) as status:
            if found := re.search(rb"^Umask:\t(\d+)", status.read(256), re.MULTILINE):
                request.umask = int(found[1], 8)
    if action in ("exec", "git", "run_held") and is_local:
        caller = (request.run_held.exec if action == "run_held" else getattr(request, action)).caller
        if not caller.HasField("process_limits"):
            caller.process_limits.CopyFrom(process_limits())
        if not caller.HasField("upstream"):
            caller.upstream.CopyFrom(upstream())


def _add_secrets(action: Any, field: str) -> None:
    """Gives each secret that has no value that of the variable of its name."""
    for rule in (getattr(action, field) if field else action).secrets:
        name = re.split("[:@]", rule)[0]
        if name not in action.caller.secrets and (value := os.environ.get(name)):
            action.caller.secrets[name] = value.encode(errors="replace").decode()


def upstream() -> v1.Upstream:
    """The proxy settings, by which the host reaches allowed servers. No command sees them."""
    own = variables("*_proxy *_PROXY")
    named = variables(CERTIFICATES)
    # It may be `true` or `false`.
    named.pop("CONDA_SSL_VERIFY", None)
    files = [*named.pop("SSL_CERT_DIR", "").split(":"), *named.values()]
    found = v1.Upstream(ca_files=[os.path.abspath(it) for it in files if it])
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        setattr(found, name, own.get(name) or own.get(name.upper(), ""))
    return found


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
