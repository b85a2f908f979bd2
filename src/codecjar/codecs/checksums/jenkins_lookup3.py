"""`JenkinsLookup3`: the checksum of HDF5's metadata."""

from numcodecs.jenkins import jenkins_lookup3

from codecjar._types import JSONObject
from codecjar.codecs.checksums._checksum import Checksum
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike


class JenkinsLookup3(
    Checksum,
    codec_name="jenkins_lookup3",
    stored_as="numcodecs.jenkins_lookup3",
    format_2_id="jenkins_lookup3",
    readers=ZARR_PYTHON,
):
    """Appends Bob Jenkins' lookup3 hash to each chunk, as HDF5 does for its metadata. The data is unchanged.

    It is stored as `numcodecs.jenkins_lookup3`, which zarr-python reads without codecjar. For a new array,
    prefer `CRC32C`, which every zarr library reads.

    Attributes:
        initval: The seed of the hash, from 0 to `2**32 - 1`.
        prefix: Bytes that are hashed before the data, but are not stored in the chunk. A prefix works in a
            `Pipeline`, but not in a new zarr array, because zarr cannot read it back from the metadata.

    Raises:
        ConfigError: An argument is invalid, or a new array is given a `prefix`.
        CorruptDataError: On reading, the hash does not match.
    """

    initval: int = 0
    prefix: bytes | None = None

    def __post_init__(self) -> None:
        params.check_integer(self, "initval", 0, 2**32 - 1)
        if self.prefix is not None:
            if not isinstance(self.prefix, bytes | bytearray | memoryview | tuple):
                params.raise_invalid(self, "prefix", "bytes or None")
            params.set_fields(self, prefix=bytes(self.prefix) or None)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.parse_numbers(config, "initval")

    def stored_config(self, zarr_format: int) -> JSONObject:
        if zarr_format != 2 and self.prefix:  # JSON has no bytes
            return {"initval": self.initval, "prefix": list(self.prefix)}
        return {"initval": self.initval, "prefix": self.prefix}

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self.prefix:
            message = (
                "JenkinsLookup3 has a prefix, which zarr without codecjar cannot read back from the "
                "metadata: leave out prefix"
            )
            raise ConfigError(message, codec=self._display_name)

    def _checksum(self, data: BytesLike) -> int:
        return int(jenkins_lookup3(self.prefix + data if self.prefix else data, self.initval))
