"""`EncodedChunk`: the stored bytes of one chunk, for a codec that reads only the parts that it needs."""

from collections.abc import Sequence
from typing import TypeAlias

from codecjar.spec import BytesLike

ByteRanges: TypeAlias = Sequence[tuple[int, int]]
"""The start and the stop of each of some ranges of bytes."""


class EncodedChunk:
    """The stored bytes of one chunk, as `BytesBytesCodec.decode_ranges` gets them. Any thread may read them.

    In a remote store, a method may interrupt the codec with an exception while the bytes are fetched. The
    codec is then called again from the start. So it should `prefetch` before it does any real work.

    Args:
        data: The bytes, for a chunk that is in memory.

    Examples:
        >>> import codecjar as cj
        >>> bytes(cj.EncodedChunk(b"header and data").read(0, 6))
        b'header'
    """

    __module__ = "codecjar"

    def __init__(self, data: BytesLike) -> None:
        self._data = memoryview(data)

    def read(self, start: int, stop: int) -> BytesLike:
        """Return the bytes from `start` to `stop`. Raise `ValueError` if the chunk ends before that."""
        self.check_length(stop)
        return self._data[start:stop]

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` with the bytes from `start` on. That may save a copy, compared with `read`."""
        out[:] = self.read(start, start + len(out))

    def _read_joined(self, ranges: ByteRanges) -> BytesLike:
        """Return the bytes of many short ranges, one after another."""
        return b"".join([self.read(start, stop) for start, stop in ranges])

    def read_all(self) -> BytesLike:
        """Return all the bytes."""
        return self._data

    def prefetch(self, ranges: ByteRanges) -> None:
        """Announce the ranges that will be read, so that a remote store can get them in one request."""

    def check_length(self, length: int, *, exact: bool = False) -> None:
        """Make the read fail if the chunk is shorter than `length` bytes, or with `exact`, longer.

        In a remote store, the check may take place only after the codec has returned.
        """
        require_length(len(self._data), length, exact=exact)


def require_length(actual: int, expected: int, *, exact: bool) -> None:
    """Raise `ValueError` if `actual` bytes are fewer than `expected`, or with `exact`, more."""
    if actual < expected or (exact and actual != expected):
        raise ValueError(f"it holds {actual} bytes, but {expected} were expected")
