"""`BZ2`: the compressor of bzip2."""

from collections.abc import Iterator, Mapping
from typing import Self

from codecjar._libraries import import_hdf5plugin, import_library
from codecjar._types import JSONObject
from codecjar.codecs.compressors._streams import decode_streams
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.spec import ArraySpec, BytesLike


class BZ2(
    BytesBytesCodec,
    codec_name="bz2",
    stored_as="numcodecs.bz2",
    format_2_id="bz2",
    is_slow=True,
    readers=ZARR_PYTHON,
    needs="bz2",
    encoding_only=("level",),
    finds_damage=True,
    hdf5_argument="compression",
):
    """Lossless bzip2 compression, which includes a CRC-32 of the data.

    It is slow both to write and to read, so use it only where it proves smaller than `Zstd`.

    It is stored as `numcodecs.bz2`, which zarr-python reads without codecjar.

    Attributes:
        level: The block size in units of 100 kB, from 1 to 9. Larger blocks usually compress better.

    Raises:
        ConfigError: `level` is out of range.
        CorruptDataError: On reading, a chunk is damaged.
    """

    level: int = 1

    def __post_init__(self) -> None:
        params.check_integer(self, "level", 1, 9)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "level", 1, 9)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before:
            yield cls(9)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (self.level << 20) + spec.nbytes

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        return dict(import_hdf5plugin("bzip2").BZip2(blocksize=self.level))

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, object]) -> Self | None:
        return cls(level) if name == "bzip2" else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        result: BytesLike = import_library("bz2").compress(data, self.level)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        return decode_streams(data, import_library("bz2").BZ2Decompressor, b"BZh", limit)
