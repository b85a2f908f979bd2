"""Checksums: four bytes beside the data that reveal damage to it."""

from functools import lru_cache
from typing import Any, ClassVar, Literal

import numcodecs
import numpy as np
from numcodecs.jenkins import jenkins_lookup3

from codecjar._libraries import library
from codecjar.codecs import params
from codecjar.codecs.chunks import BYTE, Pieces, TooLarge, as_list
from codecjar.codecs.compressors.deflate import DEFLATE
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.codecs.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

CRC32C_LIBRARY = "crc32c>=2.7"
_CRC32C_RESIDUE = 0x48674BC7
"""The CRC-32C of any data that is followed by its own."""


class Checksum(BytesBytesCodec, overhead=4, finds_damage=True, decodes_as_is=True):
    """The base of the codecs that store a little-endian 32-bit checksum."""

    _leads = False

    def _checksum(self, data: BytesLike) -> int:
        raise NotImplementedError

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        checksum = self._checksum(data).to_bytes(4, "little")
        return b"".join((checksum, data) if self._leads else (data, checksum))

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        view = _framed(data, limit)
        payload, stored = (view[4:], view[:4]) if self._leads else (view[:-4], view[-4:])
        computed, expected = self._checksum(payload), int.from_bytes(stored, "little")
        if computed != expected:
            raise ValueError(f"the stored checksum {expected:08x} is not the computed one, {computed:08x}")
        return payload


def _framed(data: BytesLike, limit: int) -> memoryview:
    if len(data) < 4:
        raise ValueError(f"{len(data)} bytes cannot hold a checksum")
    if len(data) - 4 > limit:
        raise TooLarge
    return memoryview(data)


class _Placed(Checksum):
    location: Literal["start", "end"] | None = None

    _usual_location: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        if self.location is None:
            params.put(self, location=self._usual_location)
        params.choice(self, "location", ("start", "end"))
        params.put(self, _leads=self.location == "start")


class CRC32(
    _Placed,
    codec_name="crc32",
    stored_as="numcodecs.crc32",
    format_2_id="crc32",
    readers=ZARR_PYTHON,
    needs=DEFLATE,
):
    """The CRC-32 of zlib and PNG. Stored as `numcodecs.crc32`.

    Attributes:
        location: `"start"` (the default) or `"end"`.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(library(DEFLATE).crc32(data))


class Adler32(
    _Placed,
    codec_name="adler32",
    stored_as="numcodecs.adler32",
    format_2_id="adler32",
    readers=ZARR_PYTHON,
    needs=DEFLATE,
):
    """Adler-32, which is weaker than a CRC on short chunks. Stored as `numcodecs.adler32`.

    Attributes:
        location: `"start"` (the default) or `"end"`.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(library(DEFLATE).adler32(data))


class CRC32C(_Placed, codec_name="crc32c", format_2_id="crc32c", readers=ANY_ZARR, needs=CRC32C_LIBRARY):
    """The Castagnoli CRC. Stored as `crc32c`, which every zarr library reads, if it is at the end.

    Attributes:
        location: `"end"` (the default), or `"start"`, which is stored as `numcodecs.crc32c`.
    """

    _usual_location = "end"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._leads:
            self.declare(stored_as="numcodecs.crc32c", readers=ZARR_PYTHON)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() if self._leads else {"name": self._traits.stored_as}

    def _checksum(self, data: BytesLike) -> int:
        return int(library(CRC32C_LIBRARY).crc32c(data))

    def _encode_many(self, pieces: Pieces) -> Pieces | None:
        if self._leads or not isinstance(pieces, np.ndarray):
            return None
        sums = np.fromiter(map(library(CRC32C_LIBRARY).crc32c, as_list(pieces)), "<u4", len(pieces))
        return np.concatenate([pieces, sums.view(BYTE).reshape(-1, 4)], axis=1)

    def _decode_many(self, pieces: Pieces, size: int | None) -> Pieces | None:
        crc32c = library(CRC32C_LIBRARY).crc32c
        if self._leads:
            return None
        if isinstance(pieces, np.ndarray) and pieces.flags.c_contiguous and pieces.shape[1] >= 4:
            return pieces[:, :-4] if crc32c(pieces) == _crc32c_of_sound_chunks(*pieces.shape) else None
        listed = as_list(pieces)
        return [memoryview(p)[:-4] for p in listed] if set(map(crc32c, listed)) == {_CRC32C_RESIDUE} else None


@lru_cache(64)
def _crc32c_of_sound_chunks(count: int, size: int) -> int:
    """Each sound chunk leaves the same residue, so a row of them has one CRC whatever they hold."""
    crc32c, zeros = library(CRC32C_LIBRARY).crc32c, bytes(size - 4)
    return int(crc32c((zeros + crc32c(zeros).to_bytes(4, "little")) * count))


class Fletcher32(
    Checksum,
    codec_name="fletcher32",
    stored_as="numcodecs.fletcher32",
    format_2_id="fletcher32",
    readers=ZARR_PYTHON,
    hdf5_argument="fletcher32",
):
    """HDF5's Fletcher-32, at the end. Stored as `numcodecs.fletcher32`.

    It cannot tell a 16-bit word of zeros from one of ones, and passes a chunk that is all zeros.
    """

    # numcodecs offers this sum only as a codec, which cannot take empty data.

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        return {} if spec.dtype.hasobject else {"fletcher32": True}  # HDF5 refuses it on variable-length data

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        whole = getattr(data, "obj", None)  # usually the array behind the view, which saves making another
        if type(whole) is not np.ndarray or whole.strides != (1,) or len(whole) != len(data):
            whole = np.frombuffer(data, BYTE)
        return _FLETCHER.encode(whole) if len(data) else bytes(4)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        view = _framed(data, limit)
        if len(view) > 4:
            _FLETCHER.decode(np.frombuffer(view, BYTE))
        elif any(view):
            raise ValueError("the checksum of no data must be zero")
        return view[:-4]


_FLETCHER = numcodecs.Fletcher32()


class JenkinsLookup3(
    Checksum,
    codec_name="jenkins_lookup3",
    stored_as="numcodecs.jenkins_lookup3",
    format_2_id="jenkins_lookup3",
    readers=ZARR_PYTHON,
):
    """The hash of HDF5's metadata, at the end. Stored as `numcodecs.jenkins_lookup3`.

    Attributes:
        initval: The seed.
        prefix: BytesLike that are hashed before the data but not stored. zarr's metadata cannot hold them.
    """

    initval: int = 0
    prefix: bytes | None = None

    def __post_init__(self) -> None:
        params.integer(self, "initval", 0, 2**32 - 1)
        if self.prefix is not None:
            if not isinstance(self.prefix, bytes | bytearray | memoryview | tuple):
                params.refuse(self, "prefix", "bytes or None")
            params.put(self, prefix=bytes(self.prefix) or None)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "initval")

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        prefix = self.prefix if zarr_format == 2 else self.prefix and list(self.prefix)
        return {"initval": self.initval, "prefix": prefix}

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self.prefix:
            message = "JenkinsLookup3: stock zarr cannot read a prefix back from metadata. Leave it out"
            raise ConfigError(message, codec=self._title)

    def _checksum(self, data: BytesLike) -> int:
        return int(jenkins_lookup3(self.prefix + data if self.prefix else data, self.initval))
