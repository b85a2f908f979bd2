"""Other implementations (plain zarr, imagecodecs, zarrs) that check what codecjar's codecs store."""

import importlib.util
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numcodecs.registry
import numpy as np
import pytest
import zarr

import codecjar as cj
from codecjar._zarr_compat.registries import _by_name

HAS_CAST_VALUE = hasattr(zarr.codecs, "CastValue")
HAS_IMAGECODECS_ZARR = importlib.util.find_spec("imagecodecs.zarr") is not None
needs_cast_value = pytest.mark.skipif(not HAS_CAST_VALUE, reason="this zarr has no cast_value")


@contextmanager
def imagecodecs_registered(zarr_format=3):
    """Register imagecodecs' own classes, for the block only. Yield their module."""
    if zarr_format == 3 and not HAS_IMAGECODECS_ZARR:
        pytest.skip("this imagecodecs has no codecs for format 3")
    module = importlib.import_module("imagecodecs.zarr" if zarr_format == 3 else "imagecodecs.numcodecs")
    registry = _by_name() if zarr_format == 3 else numcodecs.registry.codec_registry
    module.register_codecs(codecs=[f"imagecodecs_{name}" for name in ("sperr", "jpegxl", "delta")])
    try:
        yield module
    finally:
        for name in [name for name in registry if name.startswith("imagecodecs_")]:
            del registry[name]


def read_with_zarr(store):
    """Read an array with zarr, and check that none of codecjar's codec classes took part."""
    array = zarr.open_array(store, mode="r")
    codecs = [*(array.filters or ()), array.serializer, *array.compressors]
    assert not any(type(codec).__module__ == "codecjar" for codec in codecs)
    return array[...]


def read_with_imagecodecs(store, zarr_format=3):
    with imagecodecs_registered(zarr_format):
        return read_with_zarr(store)


def zarrs_array(path):
    zarrista = pytest.importorskip("zarrista")
    return zarrista.Array.open(zarrista.store.FilesystemStore(path))


def read_with_zarrs(store):
    """Read an array with the Rust library zarrs. A dict store is first copied to a folder."""
    if not isinstance(store, dict):
        return np.array(zarrs_array(store)[...].to_numpy())
    with tempfile.TemporaryDirectory() as folder:
        for key, buffer in store.items():
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(buffer.to_bytes())
        return read_with_zarrs(folder)


def write_with_zarrs(path, data, chunks, codecs):
    """Write an array with zarrs. `codecs` is the JSON list as it appears in zarr.json."""
    zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks)
    document = Path(path, "zarr.json")
    document.write_text(json.dumps(json.loads(document.read_text()) | {"codecs": codecs}))
    zarrista = pytest.importorskip("zarrista")
    zarrs_array(path)[...] = zarrista.ArrayBytes(data.tobytes())


def named_reader(codec):
    """Return a function that reads this codec in format 3 with another library, or `None` if absent."""
    if isinstance(codec, cj.SPERR | cj.JpegXL | cj.AxisDelta):
        return read_with_imagecodecs if HAS_IMAGECODECS_ZARR else None
    if isinstance(codec, cj.ScaleOffset | cj.CastValue):
        return read_with_zarr if HAS_CAST_VALUE else None
    return _zarrs_if_it_has_the_dtype if isinstance(codec, cj.Reshape | cj.BitPack) else read_with_zarr


def _zarrs_if_it_has_the_dtype(store):
    """Read with zarrs, or with codecjar if zarrista cannot return the dtype (only numbers and booleans)."""
    array = cj.open_array(store)
    return read_with_zarrs(store) if array.dtype.kind in "biufc" else array[...]
