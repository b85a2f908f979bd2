"""`open_tiff`: a TIFF file as a picklable zarr array."""

import os
from typing import Any

import zarr
from zarr.storage import WrapperStore

from codecjar._libraries import library
from codecjar.errors import ConfigError
from codecjar.handles.group import adopt_nodes
from codecjar.interop.reopen import ReopenStore

_TIFFFILE = "tifffile>=2025.5.21"


def open_tiff(path: str | os.PathLike[str], **options: Any) -> zarr.Array[Any] | zarr.Group:
    """Open a TIFF file as a read-only array, or as a group of arrays `"0"`, `"1"`, ... if it is a pyramid.

    The result pickles, and a worker opens the file once however many tasks it gets. Needs the extra `tiff`.

    Args:
        path: The file.
        **options: Those of `tifffile.imread`, such as `series`, `level` or `key`.

    Raises:
        FileNotFoundError: The file is missing, now or when it is read.
        ConfigError: When it is read, the file's size or modification time has changed.
    """
    library(_TIFFFILE, "tiff")
    if options.pop("mode", "r") != "r" or not options.pop("aszarr", True) or "selection" in options:
        raise ConfigError("open_tiff gives a whole, read-only array: leave out mode, aszarr and selection")
    path = os.path.abspath(path)
    store = ReopenStore(_open_tiff_store, (path, _version(path)), options, read_only=True)
    node: zarr.Array[Any] | zarr.Group = adopt_nodes(zarr.open(store, mode="r"))
    return node


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _check_unchanged(path: str, version: tuple[int, int]) -> None:
    if _version(path) != version:
        raise ConfigError(f"{path} has changed since it was opened: call open_tiff again")


class _Unchanged(WrapperStore[Any]):
    """A file's offsets, once read, would give other pixels if it were rewritten."""

    path: str
    version: tuple[int, int]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        _check_unchanged(self.path, self.version)
        return await self._store.get(key, prototype, byte_range)


def _open_tiff_store(path: str, version: tuple[int, int], /, **options: Any) -> _Unchanged:
    _check_unchanged(path, version)
    store = _Unchanged(library(_TIFFFILE, "tiff").imread(path, aszarr=True, **options))
    store.path, store.version = path, version
    return store


_open_tiff_store.__module__ = "codecjar"  # pickles name it there, so that this module can move
