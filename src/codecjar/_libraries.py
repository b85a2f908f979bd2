"""Libraries that load on first use, so that `import codecjar` is cheap and cannot fail."""

import importlib
import re
from functools import cache
from typing import Any

from codecjar.errors import MissingDependencyError


@cache
def import_library(requirement: str, extra: str | None = None) -> Any:
    """Import the module that a requirement such as `"deflate>=0.8"` names, or say how to install it."""
    name, _, lowest = requirement.partition(">=")
    package = name.partition(".")[0]
    target = f"codecjar[{extra}]" if extra else package + (lowest and f">={lowest}")
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise MissingDependencyError(f'this needs the {package} library: pip install "{target}"') from error
    if lowest and (found := _version_of(package)) and _release(found) < _release(lowest):
        raise MissingDependencyError(
            f'this needs {package} {lowest} or later, and {found} is installed: pip install -U "{target}"'
        )
    return module


def _version_of(package: str) -> str | None:
    module = importlib.import_module(package)
    for name in "__version__", "version":
        if isinstance(version := vars(module).get(name), str):
            return version
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]


def import_hdf5plugin(filter_name: str) -> Any:
    """Return the module, once h5py would use its filter of this name."""
    plugin = import_library("hdf5plugin>=5", "hdf5")
    # After `import netCDF4`, h5py finds that library's plugins first, and cannot use them all.
    if plugin.get_config().registered_filters.get(filter_name) == "unknown":
        plugin.register(filter_name, force=True)
    return plugin
