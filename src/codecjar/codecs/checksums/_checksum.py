"""The base classes of the checksums, which all store four bytes before or after the data."""

from typing import ClassVar, Literal

from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import TooLarge
from codecjar.spec import ArraySpec, BytesLike


class Checksum(BytesBytesCodec, overhead=4, finds_damage=True, decodes_as_is=True):
    """The base of the codecs that store a little-endian 32-bit checksum."""

    _is_at_start = False

    def _checksum(self, data: BytesLike) -> int:
        """Return the checksum of `data` as an unsigned 32-bit integer."""
        raise NotImplementedError

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        checksum = self._checksum(data).to_bytes(4, "little")
        return b"".join((checksum, data) if self._is_at_start else (data, checksum))

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        view = check_frame_size(data, limit)
        payload, stored = (view[4:], view[:4]) if self._is_at_start else (view[:-4], view[-4:])
        computed, expected = self._checksum(payload), int.from_bytes(stored, "little")
        if computed != expected:
            raise ValueError(f"the stored checksum is {expected:08x}, but the data's is {computed:08x}")
        return payload


def check_frame_size(data: BytesLike, limit: int) -> memoryview:
    """Return a view of a payload with its checksum, after checking that the payload fits in `limit` bytes."""
    if len(data) < 4:
        raise ValueError(f"{len(data)} bytes cannot hold a checksum")
    if len(data) - 4 > limit:
        raise TooLarge
    return memoryview(data)


class PositionedChecksum(Checksum):
    """The base of the checksums whose `location` parameter puts them before or after the data."""

    location: Literal["start", "end"] | None = None

    _default_location: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        if self.location is None:
            params.set_fields(self, location=self._default_location)
        params.check_choice(self, "location", ("start", "end"))
        params.set_fields(self, _is_at_start=self.location == "start")
