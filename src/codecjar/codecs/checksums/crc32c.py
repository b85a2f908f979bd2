"""`CRC32C`: the checksum that every zarr library reads."""

from functools import lru_cache

import numpy as np

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.codecs.checksums._checksum import PositionedChecksum
from codecjar.core.buffers import BYTE, EncodedChunks, as_chunk_list
from codecjar.core.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.spec import BytesLike

CRC32C_LIBRARY = "crc32c>=2.7"
_CRC32C_RESIDUE = 0x48674BC7
"""The CRC-32C of any data that is followed by its own little-endian CRC-32C."""


class CRC32C(
    PositionedChecksum, codec_name="crc32c", format_2_id="crc32c", readers=ANY_ZARR, needs=CRC32C_LIBRARY
):
    """Adds a CRC-32C (Castagnoli) checksum to each chunk. The data is unchanged.

    This is the usual checksum for zarr. Put it last, so that damage is detected before a chunk is
    decompressed.

    With the default location it is stored as `crc32c`, which every zarr library reads. At the start it is
    stored as `numcodecs.crc32c`, which zarr-python reads without codecjar.

    Attributes:
        location: Where the four bytes go: `"end"` (the default) or `"start"`.

    Raises:
        ConfigError: `location` is invalid.
        CorruptDataError: On reading, the checksum does not match.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.arange(4, dtype="uint8")
        >>> pipeline = cj.Pipeline([cj.CRC32C()])
        >>> encoded = bytearray(pipeline.encode(values))
        >>> encoded[0] ^= 1
        >>> try:
        ...     pipeline.decode(encoded, cj.ArraySpec.of(values))
        ... except cj.CorruptDataError as error:
        ...     print(error.codec, "detected the damage")
        CRC32C detected the damage
    """

    _default_location = "end"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._is_at_start:
            self.declare(stored_as="numcodecs.crc32c", readers=ZARR_PYTHON)

    def to_dict(self) -> JSONObject:
        # The `crc32c` codec of the format 3 specification has no configuration.
        return super().to_dict() if self._is_at_start else {"name": self._traits.stored_as}

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(CRC32C_LIBRARY).crc32c(data))

    def _encode_many(self, chunks: EncodedChunks) -> EncodedChunks | None:
        if self._is_at_start or not isinstance(chunks, np.ndarray):
            return None
        checksums = np.fromiter(
            map(import_library(CRC32C_LIBRARY).crc32c, as_chunk_list(chunks)), "<u4", len(chunks)
        )
        return np.concatenate([chunks, checksums.view(BYTE).reshape(-1, 4)], axis=1)

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        crc32c = import_library(CRC32C_LIBRARY).crc32c
        if self._is_at_start:
            return None
        if isinstance(chunks, np.ndarray) and chunks.flags.c_contiguous and chunks.shape[1] >= 4:
            # One CRC of the whole array checks all the chunks.
            return chunks[:, :-4] if crc32c(chunks) == _crc32c_of_valid_chunks(*chunks.shape) else None
        chunk_list = as_chunk_list(chunks)
        if set(map(crc32c, chunk_list)) != {_CRC32C_RESIDUE}:
            return None
        return [memoryview(chunk)[:-4] for chunk in chunk_list]


@lru_cache(64)
def _crc32c_of_valid_chunks(count: int, size: int) -> int:
    """Return the CRC of `count` undamaged chunks in a row, each of `size` bytes including its checksum.

    After data and its own checksum, the state of the CRC does not depend on the data. So the result is the
    same for any content, and chunks of zeros serve to compute it.
    """
    crc32c, zeros = import_library(CRC32C_LIBRARY).crc32c, bytes(size - 4)
    return int(crc32c((zeros + crc32c(zeros).to_bytes(4, "little")) * count))
