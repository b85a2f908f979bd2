"""Checks that the installed zarr has the private attributes that codecjar uses or overrides.

The check runs once, on import. Without it, an attribute that zarr has renamed would cause a failure in the
middle of a write, and a method that codecjar overrides would silently never be called.
"""

import importlib
import sys

import zarr
from zarr.codecs import BloscCodec
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.storage import MemoryStore, WrapperStore, ZipStore

from codecjar.errors import MissingDependencyError

ZARR_REPAIRS_METADATA = "zarr.core.metadata.repair" in sys.modules
"""True if the installed zarr corrects some faulty metadata as it reads, and records that it has done so."""


def unsupported_zarr_error(problem: object) -> MissingDependencyError:
    """Return the error for a version of zarr that lacks something. `problem` says what is missing."""
    codecjar_version = importlib.import_module("codecjar").__version__
    return MissingDependencyError(
        f"codecjar {codecjar_version} cannot work with zarr {zarr.__version__}: {problem}. Upgrade "
        "codecjar, or install a zarr that it is tested with: pip install 'zarr>=3.1.6,<3.6'"
    )


def check_private_attributes() -> None:
    """Raise `MissingDependencyError` if zarr lacks a private attribute that codecjar relies on."""
    store = MemoryStore()
    required = [
        (store, ["_store_dict", "_is_open", "_ensure_open", "_check_writable"]),
        (WrapperStore(store), ["_store"]),
        (ZipStore, ["_sync_open", "_zf", "_lock"]),
        (BloscCodec(), ["_tunable_attrs"]),
        (zarr.AsyncArray, ["_get_selection", "_set_selection"]),
        (zarr.Group, ["_async_group"]),
    ]
    if ZARR_REPAIRS_METADATA:
        required += [(cls, ["_stored_document"]) for cls in (ArrayV2Metadata, ArrayV3Metadata)]
    for owner, names in required:
        cls = owner if isinstance(owner, type) else type(owner)
        for name in names:
            # An attribute that instances set for themselves shows on the class only as an annotation.
            if not hasattr(owner, name) and not (owner is cls and name in cls.__annotations__):
                raise unsupported_zarr_error(f"its {cls.__name__} has no {name}")
