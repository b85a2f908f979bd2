"""Libraries that load on first use, so that `import codecjar` is cheap and cannot fail."""

import importlib
from functools import cache
from typing import Any

from codecjar.errors import MissingDependencyError

_EXTRAS = {
    "pcodec": "pcodec",
    "zfpy": "zfp",
    "click": "cli",
    "tifffile": "tiff",
    "h5py": "hdf5",
    "hdf5plugin": "hdf5",
}


@cache
def library(name: str) -> Any:
    """Import a module, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        target = f'"codecjar[{_EXTRAS[package]}]"' if package in _EXTRAS else package
        raise MissingDependencyError(f"this needs the {package} library: pip install {target}") from error
