"""What BZ2 and LZMA share: decoding with the standard library's streaming decoders."""

from collections.abc import Callable
from typing import Protocol

from codecjar.core.buffers import TooLarge
from codecjar.spec import BytesLike


class _Decompressor(Protocol):
    """The interface that `bz2.BZ2Decompressor` and `lzma.LZMADecompressor` share."""

    eof: bool
    unused_data: bytes

    def decompress(self, data: BytesLike, max_length: int, /) -> bytes: ...


def decode_streams(
    data: BytesLike, new_decoder: Callable[[], _Decompressor], magic: bytes | tuple[bytes, ...], limit: int
) -> BytesLike:
    """Decompress one or more concatenated streams, which may have zero bytes between them.

    Args:
        data: The streams. Trailing bytes that don't begin with `magic` are ignored.
        new_decoder: Creates a decompressor. Each stream needs a new one.
        magic: The bytes that a stream begins with, or several alternatives.
        limit: The maximum total size of the result. Exceeding it raises `TooLarge`.
    """
    parts = []
    while True:
        decoder = new_decoder()
        parts.append(decoder.decompress(data, limit + 1))
        limit -= len(parts[-1])
        if limit < 0:
            raise TooLarge
        if not decoder.eof:
            raise ValueError("the stream is cut short")
        data = decoder.unused_data.lstrip(b"\0")
        if not data.startswith(magic):
            return b"".join(parts)
