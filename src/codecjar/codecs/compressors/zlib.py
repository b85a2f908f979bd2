"""`Zlib`: deflate compression in the zlib format."""

import zlib
from collections.abc import Mapping
from typing import Self

from codecjar.codecs.compressors._deflate import DeflateCodec, inflate, inflate_at_once
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike


class Zlib(
    DeflateCodec,
    codec_name="zlib",
    stored_as="numcodecs.zlib",
    format_2_id="zlib",
    readers=ZARR_PYTHON,
    hdf5_argument="compression",
):
    """Lossless deflate compression in the zlib format, which includes an Adler-32 checksum of the data.

    This is the compression that HDF5 and NetCDF-4 files usually have. It is stored as `numcodecs.zlib`, which
    zarr-python reads without codecjar. `GZip` compresses in the same way, and every zarr library reads that.

    Attributes:
        level: From 0 (no compression) to 9 (smallest and slowest).

    Raises:
        ConfigError: `level` is out of range.
        CorruptDataError: On reading, a chunk is damaged.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.arange(1000)
        >>> pipeline = cj.Pipeline([cj.Shuffle(), cj.Zlib(level=4)])
        >>> len(pipeline.encode(values)) < values.nbytes / 10
        True
    """

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, object]) -> Self | None:
        return cls(level) if name in ("zlib", "gzip") else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        return self._compress("zlib_compress", zlib.MAX_WBITS, data)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        result = inflate_at_once("zlib_decompress", data, spec, limit)
        if result is None:
            result = bytearray()
            inflate(memoryview(data), zlib.MAX_WBITS, result, limit)
        return result
