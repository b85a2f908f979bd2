"""What BZ2 and LZMA share: decoding with the standard library's streaming decoders."""

from collections.abc import Callable
from typing import Any

from codecjar.core.buffers import TooLarge
from codecjar.spec import BytesLike


def decode_streams(
    data: BytesLike, new_decoder: Callable[[], Any], magic: bytes | tuple[bytes, ...], limit: int
) -> BytesLike:
    """Decode streams that follow one another, perhaps with zeros between. Ignore what trails them."""
    pieces = []
    while True:
        decoder = new_decoder()
        pieces.append(decoder.decompress(data, limit + 1))
        limit -= len(pieces[-1])
        if limit < 0:
            raise TooLarge
        if not decoder.eof:
            raise ValueError("the stream is cut short")
        data = rest = decoder.unused_data.lstrip(b"\0")
        if not rest.startswith(magic):
            return b"".join(pieces)
