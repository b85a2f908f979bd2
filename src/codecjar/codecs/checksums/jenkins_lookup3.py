"""`JenkinsLookup3`: the checksum of HDF5's metadata."""

from typing import Any

from numcodecs.jenkins import jenkins_lookup3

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
    """The hash of HDF5's metadata, at the end. Stored as `numcodecs.jenkins_lookup3`.

    Attributes:
        initval: The seed.
        prefix: Bytes that are hashed before the data but not stored. zarr's metadata cannot hold them.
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
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "initval")

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        prefix = self.prefix if zarr_format == 2 else self.prefix and list(self.prefix)
        return {"initval": self.initval, "prefix": prefix}

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self.prefix:
            message = "JenkinsLookup3: stock zarr cannot read a prefix back from metadata. Leave it out"
            raise ConfigError(message, codec=self._display_name)

    def _checksum(self, data: BytesLike) -> int:
        return int(jenkins_lookup3(self.prefix + data if self.prefix else data, self.initval))
