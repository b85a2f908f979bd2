"""`Adler32`: zlib's quicker and weaker checksum."""

from codecjar._libraries import import_library
from codecjar.codecs.checksums._checksum import PositionedChecksum
from codecjar.codecs.compressors._deflate import DEFLATE_LIBRARY
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import BytesLike


class Adler32(
    PositionedChecksum,
    codec_name="adler32",
    stored_as="numcodecs.adler32",
    format_2_id="adler32",
    readers=ZARR_PYTHON,
    needs=DEFLATE_LIBRARY,
):
    """Adler-32, which is weaker than a CRC on short chunks. Stored as `numcodecs.adler32`.

    Attributes:
        location: `"start"` (the default) or `"end"`.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(DEFLATE_LIBRARY).adler32(data))
