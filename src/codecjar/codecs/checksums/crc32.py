"""`CRC32`: the checksum of zlib and gzip."""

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
    """The CRC-32 of zlib and PNG. Stored as `numcodecs.crc32`.

    Attributes:
        location: `"start"` (the default) or `"end"`.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(DEFLATE_LIBRARY).crc32(data))
