"""`open_tiff`: a TIFF file as a picklable zarr array.

tifffile provides a zarr store for a file. `_CheckedTiffStore` wraps that store to detect a file that is
damaged or has changed, and a `ReopenStore` around both makes the result picklable.
"""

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
from zarr.abc.store import ByteRequest, Store
from zarr.storage import WrapperStore

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.core.missing_values import GDAL_NODATA, parse_gdal_nodata
from codecjar.errors import CodecError, ConfigError, CorruptDataError, MissingDependencyError
from codecjar.handles.group import wrap_nodes_as_handles
from codecjar.interop.reopen_store import ReopenStore

TIFFFILE_REQUIREMENT = "tifffile>=2025.5.21"
_ARRAY_METADATA_KEY = re.compile(r"(zarr\.json|\.zarray)$")
_METADATA_KEY = re.compile(r"(zarr\.json|\.z(array|attrs|group|metadata))$")


def open_tiff(path: str | os.PathLike[str], **options: object) -> compat.ZarrArray | zarr.Group:
    """Open a TIFF file as a read-only zarr array or group. This needs the extra `tiff`.

    The result can be pickled, and a worker opens the file only once, however many tasks it gets.

    Args:
        path: The file.
        **options: The keywords of `tifffile.imread`, such as `series`, `level` or `key`.

    Returns:
        An array or, if the image is a pyramid, a group with the arrays `"0"`, `"1"`, and so on.

    Raises:
        FileNotFoundError: The file is missing, now or when it is read.
        ConfigError: `options` ask for anything but a whole, read-only array. Or, when the file is read, its
            size or modification time has changed.
        CorruptDataError: When the file is read, a tile or a strip is damaged, or the file is truncated.
        MissingDependencyError: tifffile is not installed, or cannot decode the file's compression.

    Examples:
        >>> import numpy as np
        >>> import tifffile
        >>> import codecjar as cj
        >>> _ = tifffile.imwrite("image.tif", np.arange(30, dtype="uint16").reshape(5, 6))
        >>> cj.open_tiff("image.tif")[1, :3].tolist()
        [6, 7, 8]
    """
    import_library(TIFFFILE_REQUIREMENT, "tiff")
    if options.pop("mode", "r") != "r" or not options.pop("aszarr", True) or "selection" in options:
        raise ConfigError("open_tiff gives a whole, read-only array: leave out mode, aszarr and selection")
    path = os.path.abspath(path)
    store = ReopenStore(_open_tiff_store, (path, _file_version(path)), options, read_only=True)
    node: compat.ZarrArray | zarr.Group = wrap_nodes_as_handles(zarr.open(store, mode="r"))
    return node


def is_tiff_store(store: object) -> bool:
    """Return whether `open_tiff` made this store."""
    return isinstance(store, ReopenStore) and store._recipe.opener is _open_tiff_store


def get_tiff_arguments(store: ReopenStore) -> tuple[str, dict[str, Any]]:
    """Return the path and the options with which `open_tiff` made a store."""
    path, _ = store._recipe.args
    return str(path), store._recipe.kwargs


def _file_version(path: str) -> tuple[int, int]:
    """Return a file's size and modification time, which reveal that it has been rewritten."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _check_unchanged(path: str, version: tuple[int, int]) -> None:
    if _file_version(path) != version:
        raise ConfigError(f"{path} has changed since it was opened: call open_tiff again")


class _CheckedTiffStore(WrapperStore[Store]):
    """Wraps tifffile's store, and raises where that store would return wrong pixels.

    tifffile reads the offsets of the tiles only once, so in a rewritten file they would point at other data.

    Attributes:
        path: The file.
        version: The file's size and modification time when it was first opened.
        is_truncated: The file ends before its data does.
        nodata: GDAL's missing value, if the file has one. It becomes the fill value of the arrays.
    """

    path: str
    version: tuple[int, int]
    is_truncated: bool
    nodata: float | None

    async def get(
        self, key: str, prototype: compat.BufferPrototype, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None:
        _check_unchanged(self.path, self.version)
        if self.is_truncated and not _METADATA_KEY.search(key):  # tifffile would give zeros, or fewer pages
            raise CorruptDataError(f"{self.path} is cut short", key=key)
        with translate_errors(self.path, key):
            data = await compat.wrapped_store(self).get(key, prototype)
        if data is not None and self.nodata is not None and _ARRAY_METADATA_KEY.search(key):
            document = json.loads(data.to_bytes())
            if "fill_value" in document:  # a group's `zarr.json` has none
                # zarr stores NaN and the infinities as strings, which are the same as Python's JSON for them.
                fill_value = self.nodata if math.isfinite(self.nodata) else json.dumps(self.nodata)
                data = compat.to_buffer(json.dumps(document | {"fill_value": fill_value}).encode())
        return compat.slice_byte_range(data, byte_range)


@contextmanager
def translate_errors(path: str, key: str | None = None) -> Iterator[None]:
    """Turn the errors of tifffile and its decoders into `CorruptDataError` or `MissingDependencyError`.

    Args:
        path: The file, for the message.
        key: The key that is being read. Without a key the file is being opened, and an error may come from
            the user's options. Then only errors about the file's structure count as damage.
    """
    try:
        yield
    except CodecError:
        raise
    except (RuntimeError, ValueError, struct.error, zlib.error, lzma.LZMAError) as error:
        # tifffile has no exception type for a missing decoder, so only the text tells.
        message = str(error)
        if isinstance(error, NotImplementedError) or "requires the" in message or "not supported" in message:
            raise MissingDependencyError(f"tifffile cannot decode {path}: {error}") from error
        if key is None:
            tifffile = import_library(TIFFFILE_REQUIREMENT)
            if not isinstance(error, tifffile.TiffFileError | struct.error):
                raise
        raise CorruptDataError(f"{path} is damaged: {error}", key=key) from error


def _is_truncated(path: str, file_size: int) -> bool:
    """Return whether a further page, or the pixels of the first or last page, lie past the file's end."""
    with import_library(TIFFFILE_REQUIREMENT).TiffFile(path) as file:
        if len(file.pages) == 0:
            raise CorruptDataError(f"{path} is cut short: it has no page")
        first, last = file.pages.first, file.pages[-1]

        # The last page's pointer to the next page is zero in a complete file. If the pointer itself is cut
        # off, the padding makes it huge.
        file.filehandle.seek(file.pages.next_page_offset)
        pointer = file.filehandle.read(file.tiff.offsetsize).ljust(file.tiff.offsetsize, b"\xff")
        (next_page,) = struct.unpack(file.tiff.offsetformat, pointer)
        if next_page >= file_size or any(offset >= file_size for offset in first.subifds or ()):
            return True

        # The `pages` of a page are its sub-images (SubIFDs), such as the levels of a pyramid.
        pages = [first, last, *(getattr(last, "pages", None) or ())]
        ends = [max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) for page in pages]
        # A long stack may have only one page, with the pixels of all its images stored one after another.
        if len(file.pages) == 1 and first.is_final:
            image_count = (file.imagej_metadata or {}).get("images", 1)
            for description in file.shaped_metadata or ():
                if description.get("truncated"):  # tifffile's word for this layout
                    image_count = math.prod(description["shape"]) // first.size
            ends.append(first.dataoffsets[0] + image_count * first.nbytes)
        return bool(max(ends) > file_size)


def _read_nodata(path: str, series: int) -> float | None:
    """Read the tag `GDAL_NODATA`. tifffile rejects the usual value for float32, and would use zero."""
    with import_library(TIFFFILE_REQUIREMENT).TiffFile(path) as file:
        if GDAL_NODATA not in file.pages.first.tags:
            return None
        page = file.series[series].keyframe
        if page.dtype is None:
            return None
        values = parse_gdal_nodata(page.tags.valueof(GDAL_NODATA), page.dtype)
    return values[0].item() if values and page.dtype.kind != "c" else None


def _open_tiff_store(path: str, version: tuple[int, int], /, **options: Any) -> _CheckedTiffStore:
    """Open the file in this process. This is the opener of the `ReopenStore`."""
    _check_unchanged(path, version)
    file_size, _ = version
    with translate_errors(path):
        is_truncated = _is_truncated(path, file_size)
        nodata = None if "fillvalue" in options else _read_nodata(path, options.get("series") or 0)
        tifffile = import_library(TIFFFILE_REQUIREMENT, "tiff")
        store = _CheckedTiffStore(tifffile.imread(path, aszarr=True, **options))
    store.path = path
    store.version = version
    store.is_truncated = is_truncated
    store.nodata = nodata
    return store


_open_tiff_store.__module__ = "codecjar"  # Pickles refer to it by this module, so that this file can move.
