"""`Adler32`: the checksum of the zlib format."""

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
    """Adds an Adler-32 checksum to each chunk. The data is unchanged.

    Adler-32 is weaker than a CRC on short chunks, so prefer `CRC32C` for a new array.

    It is stored as `numcodecs.adler32`, which zarr-python reads without codecjar.

    Attributes:
        location: Where the four bytes go: `"start"` (the default) or `"end"`.

    Raises:
        ConfigError: `location` is invalid.
        CorruptDataError: On reading, the checksum does not match.
    """

    def _checksum(self, data: BytesLike) -> int:
        return int(import_library(DEFLATE_LIBRARY).adler32(data))
