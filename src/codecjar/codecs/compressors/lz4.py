"""`LZ4`: a very fast compressor."""

from collections.abc import Mapping
from typing import Self

from numcodecs import lz4

from codecjar._libraries import import_hdf5plugin
from codecjar._types import JSONObject
from codecjar.codecs.compressors._sized_block import SizedBlockCodec, output_buffer
from codecjar.core import params
from codecjar.core.buffers import TooLarge
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike


class LZ4(
    SizedBlockCodec,
    codec_name="lz4",
    stored_as="numcodecs.lz4",
    format_2_id="lz4",
    readers=ZARR_PYTHON,
    encoding_only=("acceleration",),
    hdf5_argument="compression",
):
    """Lossless LZ4 compression, which is very fast but compresses less than `Zstd`.

    A chunk is its decompressed size followed by one LZ4 block. The format has no checksum, so add `CRC32C` to
    detect all damage.

    It is stored as `numcodecs.lz4`, which zarr-python reads without codecjar. For LZ4 that every zarr library
    reads, use `Blosc(cname="lz4")`.

    Attributes:
        acceleration: 1 or more. A higher value is faster and compresses less.

    Raises:
        ConfigError: `acceleration` is out of range, or a chunk is larger than about 2 GiB.
        CorruptDataError: On reading, a chunk cannot be decompressed.
    """

    acceleration: int = 1

    _max_input_bytes = 0x7E000000  # LZ4_MAX_INPUT_SIZE

    def __post_init__(self) -> None:
        params.check_integer(self, "acceleration", 1, 2**31 - 1)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "acceleration", 1, 2**31 - 1)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        return dict(import_hdf5plugin("lz4").LZ4())

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, object]) -> Self | None:
        return cls() if name == "lzf" else None  # h5py's fast compressor, which zarr lacks

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        self.check_size(len(data))
        result: BytesLike = lz4.compress(data, self.acceleration)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        size = int.from_bytes(data[:4], "little")
        if size == 0 and data == bytes(5):  # a size of zero, and an empty block
            return b""
        if not 0 < size <= 255 * (len(data) - 4):  # LZ4 cannot compress by a factor of more than 255
            raise ValueError(f"{len(data)} bytes cannot hold the {size} that its header claims")
        if size > limit:
            raise TooLarge
        target = output_buffer(size, out)
        lz4.decompress(data, target)
        return out if out is not None and len(out) == size else target.data
