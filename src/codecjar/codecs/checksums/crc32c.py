"""`CRC32C`: the checksum that every zarr library reads."""

from functools import lru_cache
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar.codecs.checksums._checksum import PositionedChecksum
from codecjar.core.buffers import BYTE, EncodedChunks, as_chunk_list
from codecjar.core.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.spec import BytesLike

CRC32C_LIBRARY = "crc32c>=2.7"
_CRC32C_RESIDUE = 0x48674BC7
"""The CRC-32C of any data that is followed by its own."""


class CRC32C(
    PositionedChecksum, codec_name="crc32c", format_2_id="crc32c", readers=ANY_ZARR, needs=CRC32C_LIBRARY
):
    """The Castagnoli CRC. Stored as `crc32c`, which every zarr library reads, if it is at the end.

    Attributes:
        location: `"end"` (the default), or `"start"`, which is stored as `numcodecs.crc32c`.
    """

    _default_location = "end"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._is_at_start:
            self.declare(stored_as="numcodecs.crc32c", readers=ZARR_PYTHON)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() if self._is_at_start else {"name": self._traits.stored_as}

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(CRC32C_LIBRARY).crc32c(data))

    def _encode_many(self, pieces: EncodedChunks) -> EncodedChunks | None:
        if self._is_at_start or not isinstance(pieces, np.ndarray):
            return None
        sums = np.fromiter(
            map(import_library(CRC32C_LIBRARY).crc32c, as_chunk_list(pieces)), "<u4", len(pieces)
        )
        return np.concatenate([pieces, sums.view(BYTE).reshape(-1, 4)], axis=1)

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        crc32c = import_library(CRC32C_LIBRARY).crc32c
        if self._is_at_start:
            return None
        if isinstance(pieces, np.ndarray) and pieces.flags.c_contiguous and pieces.shape[1] >= 4:
            return pieces[:, :-4] if crc32c(pieces) == _crc32c_of_sound_chunks(*pieces.shape) else None
        listed = as_chunk_list(pieces)
        return [memoryview(p)[:-4] for p in listed] if set(map(crc32c, listed)) == {_CRC32C_RESIDUE} else None


@lru_cache(64)
def _crc32c_of_sound_chunks(count: int, size: int) -> int:
    """Each sound chunk leaves the same residue, so a row of them has one CRC whatever they hold."""
    crc32c, zeros = import_library(CRC32C_LIBRARY).crc32c, bytes(size - 4)
    return int(crc32c((zeros + crc32c(zeros).to_bytes(4, "little")) * count))
