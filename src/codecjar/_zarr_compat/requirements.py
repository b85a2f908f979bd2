"""The private attributes of zarr's that we use or override, and the error for a zarr that lacks something.

They are checked once, up front. Otherwise a renamed one would fail in the middle of a write or, if we
override it, would silently never be called.
"""

import importlib
import sys

import zarr
from zarr.codecs import BloscCodec
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.storage import MemoryStore, WrapperStore, ZipStore

from codecjar.errors import MissingDependencyError

ZARR_REPAIRS_METADATA = "zarr.core.metadata.repair" in sys.modules
"""This zarr reads some faulty metadata, and marks what it has corrected."""


def unsupported_zarr_error(problem: object) -> MissingDependencyError:
    ours = importlib.import_module("codecjar").__version__
    return MissingDependencyError(
        f"codecjar {ours} cannot work with zarr {zarr.__version__}: {problem}. Upgrade "
        "codecjar, or install a zarr that it is tested with: pip install 'zarr>=3.1.6,<3.6'"
    )


def check_private_attributes() -> None:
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
