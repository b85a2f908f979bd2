"""`CRC32`: the checksum of gzip and PNG."""

from codecjar._libraries import import_library
from codecjar.codecs.checksums._checksum import PositionedChecksum
from codecjar.codecs.compressors._deflate import DEFLATE_LIBRARY
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import BytesLike


class CRC32(
    PositionedChecksum,
    codec_name="crc32",
    stored_as="numcodecs.crc32",
    format_2_id="crc32",
    readers=ZARR_PYTHON,
    needs=DEFLATE_LIBRARY,
):
    """Adds the CRC-32 checksum of gzip and PNG to each chunk. The data is unchanged.

    It is stored as `numcodecs.crc32`, which zarr-python reads without codecjar. For a new array, prefer
    `CRC32C`, which every zarr library reads.

    Attributes:
        location: Where the four bytes go: `"start"` (the default) or `"end"`.

    Raises:
        ConfigError: `location` is invalid.
        CorruptDataError: On reading, the checksum does not match.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(DEFLATE_LIBRARY).crc32(data))
