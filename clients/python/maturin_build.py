"""The build backend of the repository's root: the Python package, with execctl in it.

maturin has no hook for generated files. So it is given a scratch copy of this folder, in which they have just
been made.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin
from hatch_build import HERE, generate

ROOT = HERE.parent.parent
SETTINGS = f"""
[tool.maturin]
manifest-path = {json.dumps(str(ROOT / "Cargo.toml"), ensure_ascii=False)}
locked = true
bindings = "bin"
targets = [{{ name = "execctl" }}]
python-source = "src"
module-name = "execd"
"""

Settings = dict[str, Any] | None
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    return _in_copy(maturin.prepare_metadata_for_build_wheel, metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    # With no value, maturin gives the tag of the oldest glibc that the program runs on. Its default is none.
    flags = maturin.get_maturin_pep517_args(config_settings)
    flags += [] if "--compatibility" in flags else ["--compatibility"]
    return _in_copy(maturin.build_wheel, wheel_directory, {"maturin.build-args": flags})


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    raise SystemExit("only a wheel is built here: pass --wheel, or make an sdist of clients/python")


def _in_copy(hook: Callable[[str, Settings], str], out: str, settings: Settings) -> str:
    out = os.path.abspath(out)
    # In the checkout, since cargo runs there and reads the settings of every directory above.
    with tempfile.TemporaryDirectory(prefix="wheel-", dir=ROOT) as scratch:
        copy = Path(scratch)
        shutil.copytree(HERE / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*_pb2.pyi"))
        generate(copy / "src")
        for name in ("README.md", "LICENSE"):
            shutil.copy(HERE / name, copy)
        (copy / "pyproject.toml").write_bytes((HERE / "pyproject.toml").read_bytes() + SETTINGS.encode())
        os.chdir(copy)
        try:
            return hook(out, settings)
        finally:
            os.chdir(ROOT)
