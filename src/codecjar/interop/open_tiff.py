"""`open_tiff`: a TIFF file as a picklable zarr array."""

import json
import lzma
import math
import operator
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import zarr
from zarr.storage import WrapperStore

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.core.missing_values import GDAL_NODATA, parse_gdal_nodata
from codecjar.errors import CodecError, ConfigError, CorruptDataError, MissingDependencyError
from codecjar.handles.group import wrap_nodes_as_handles
from codecjar.interop.reopen_store import ReopenStore

TIFFFILE_REQUIREMENT = "tifffile>=2025.5.21"
_ARRAY_METADATA = re.compile(r"(zarr\.json|\.zarray)$")
_METADATA = re.compile(r"(zarr\.json|\.z(array|attrs|group|metadata))$")


def open_tiff(path: str | os.PathLike[str], **options: Any) -> zarr.Array[Any] | zarr.Group:
    """Open a TIFF file as a read-only array, or as a group of arrays `"0"`, `"1"`, ... if it is a pyramid.

    The result pickles, and a worker opens the file once however many tasks it gets. Needs the extra `tiff`.

    Args:
        path: The file.
        **options: Those of `tifffile.imread`, such as `series`, `level` or `key`.

    Raises:
        FileNotFoundError: The file is missing, now or when it is read.
        ConfigError: When it is read, the file's size or modification time has changed.
        CorruptDataError: When it is read, a tile or a strip is damaged, or the file is cut short.
    """
    import_library(TIFFFILE_REQUIREMENT, "tiff")
    if options.pop("mode", "r") != "r" or not options.pop("aszarr", True) or "selection" in options:
        raise ConfigError("open_tiff gives a whole, read-only array: leave out mode, aszarr and selection")
    path = os.path.abspath(path)
    store = ReopenStore(_open_tiff_store, (path, _version(path)), options, read_only=True)
    node: zarr.Array[Any] | zarr.Group = wrap_nodes_as_handles(zarr.open(store, mode="r"))
    return node


def is_tiff_store(store: Any) -> bool:
    return isinstance(store, ReopenStore) and store._recipe[0] is _open_tiff_store


def get_tiff_arguments(store: ReopenStore) -> tuple[str, dict[str, Any]]:
    """Return the path and the options with which `open_tiff` made a store."""
    _, (path, _), options = store._recipe
    return path, options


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
    is_cut: bool
    nodata: float | None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        _check_unchanged(self.path, self.version)
        if self.is_cut and not _METADATA.search(key):  # tifffile would give zeros, or fewer pages
            raise CorruptDataError(f"{self.path} is cut short", key=key)
        with translate_errors(self.path, key):
            data = await compat.wrapped_store(self).get(key, prototype)
        if data is not None and self.nodata is not None and _ARRAY_METADATA.search(key):
            document = json.loads(data.to_bytes())
            if "fill_value" in document:  # what absent tiles hold
                fill_value = self.nodata if math.isfinite(self.nodata) else json.dumps(self.nodata)
                data = compat.to_buffer(json.dumps(document | {"fill_value": fill_value}).encode())
        return compat.slice_byte_range(data, byte_range)


@contextmanager
def translate_errors(path: str, key: str | None = None) -> Iterator[None]:
    """Turn what tifffile and its decoders raise for wrong bytes into our error."""
    try:
        yield
    except CodecError:
        raise
    except (RuntimeError, ValueError, struct.error, zlib.error, lzma.LZMAError) as error:
        if (
            isinstance(error, NotImplementedError)
            or "requires the" in str(error)
            or "not supported" in str(error)
        ):
            raise MissingDependencyError(f"tifffile cannot decode {path}: {error}") from error
        if key is None and not isinstance(
            error, import_library(TIFFFILE_REQUIREMENT).TiffFileError | struct.error
        ):
            raise
        raise CorruptDataError(f"{path} is damaged: {error}", key=key) from error


def _is_cut(path: str, size: int) -> bool:
    """Say whether the next page, or the pixels of the last or the first, would lie past the file's end."""
    with import_library(TIFFFILE_REQUIREMENT).TiffFile(path) as file:
        if len(file.pages) == 0:
            raise CorruptDataError(f"{path} is cut short: it has no page")
        first, last = file.pages.first, file.pages[-1]
        file.filehandle.seek(file.pages.next_page_offset)
        pointer = file.filehandle.read(file.tiff.offsetsize).ljust(file.tiff.offsetsize, b"\xff")
        if struct.unpack(file.tiff.offsetformat, pointer)[0] >= size or any(
            at >= size for at in first.subifds or ()
        ):
            return True
        pages = [first, last, *(getattr(last, "pages", None) or ())]
        ends = [max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) for page in pages]
        if len(file.pages) == 1 and first.is_final:  # a long stack may have one page, and all images after it
            images = (file.imagej_metadata or {}).get("images", 1)
            for described in file.shaped_metadata or ():
                images = math.prod(described["shape"]) // first.size if described.get("truncated") else images
            ends.append(first.dataoffsets[0] + images * first.nbytes)
        return bool(max(ends) > size)


def _nodata(path: str, series: int) -> float | None:
    """Read the tag `GDAL_NODATA`. tifffile rejects the usual value for float32, and would give zero."""
    with import_library(TIFFFILE_REQUIREMENT).TiffFile(path) as file:
        if GDAL_NODATA not in file.pages.first.tags or (page := file.series[series].keyframe).dtype is None:
            return None
        values = parse_gdal_nodata(page.tags.valueof(GDAL_NODATA), page.dtype)
    return values[0].item() if values and page.dtype.kind != "c" else None


def _open_tiff_store(path: str, version: tuple[int, int], /, **options: Any) -> _Unchanged:
    _check_unchanged(path, version)
    with translate_errors(path):
        is_cut = _is_cut(path, version[0])
        nodata = None if "fillvalue" in options else _nodata(path, options.get("series") or 0)
        store = _Unchanged(import_library(TIFFFILE_REQUIREMENT, "tiff").imread(path, aszarr=True, **options))
    store.path, store.version, store.is_cut, store.nodata = path, version, is_cut, nodata
    return store


_open_tiff_store.__module__ = "codecjar"  # pickles name it there, so that this module can move
