"""Imports other libraries on first use, so that `import codecjar` is fast and works without them."""

import importlib
import re
from functools import cache
from types import ModuleType
from typing import Any

from codecjar.errors import MissingDependencyError


@cache
def import_library(requirement: str, extra: str | None = None) -> Any:
    """Import and return the module that a requirement names.

    Args:
        requirement: A module's name, optionally with a minimum version, such as `"deflate>=0.8"`.
        extra: The extra of codecjar that installs the library, for the error message.

    Raises:
        MissingDependencyError: The library is not installed or is too old. The message says how to get it.
    """
    name, _, min_version = requirement.partition(">=")
    package = name.partition(".")[0]
    if extra:
        target = f"codecjar[{extra}]"
    elif min_version:
        target = f"{package}>={min_version}"
    else:
        target = package
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise MissingDependencyError(f'this needs the {package} library: pip install "{target}"') from error
    version = _installed_version(package) if min_version else None
    if version and _parse_version(version) < _parse_version(min_version):
        raise MissingDependencyError(
            f"this needs {package} {min_version} or later, and {version} is installed: "
            f'pip install -U "{target}"'
        )
    return module


def _installed_version(package: str) -> str | None:
    """Return a package's version, or `None` if neither the module nor its distribution states a version."""
    module = importlib.import_module(package)
    for name in "__version__", "version":
        if isinstance(version := vars(module).get(name), str):
            return version
    from importlib import metadata  # This import is slow, and rarely needed.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _parse_version(version: str) -> list[int]:
    """Return the first three numbers of a version, padded with zeros: `"1.2"` gives `[1, 2, 0]`."""
    return [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]


def import_hdf5plugin(filter_name: str) -> ModuleType:
    """Import and return `hdf5plugin`, and make sure that h5py uses its implementation of a filter."""
    plugin: ModuleType = import_library("hdf5plugin>=5", "hdf5")
    # After `import netCDF4`, h5py finds netCDF4's filter plugins first, and some of those fail in h5py.
    if plugin.get_config().registered_filters.get(filter_name) == "unknown":
        plugin.register(filter_name, force=True)
    return plugin
