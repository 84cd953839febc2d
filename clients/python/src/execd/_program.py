"""Where execctl is."""

from importlib import metadata
from pathlib import Path


def find_execctl() -> str:
    """The one that was installed with this package, or else the name to look for on the PATH."""
    packages = Path(__file__).parent.parent
    # `pip install --target` puts it here, and records a place that is not its own.
    places = [packages / "bin/execctl"]
    for installed in metadata.distributions(name="execd-client", path=[str(packages)]):
        places += [Path(str(it.locate())) for it in installed.files or () if it.name == "execctl"]
    return next((str(it.resolve()) for it in places if it.is_file()), "execctl")
