"""What `Blosc` and `LZ4` share.

Both store the decompressed size as 32 bits in a header. That limits the size of a chunk. Their native code
trusts the header, so each codec checks it before decompressing.
"""

from typing import ClassVar

import numpy as np

from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core.buffers import BYTE
from codecjar.errors import ConfigError
from codecjar.spec import Array, BytesLike


class SizedBlockCodec(BytesBytesCodec):
    """The base of the compressors whose format limits a chunk to `_max_input_bytes`."""

    _max_input_bytes: ClassVar[int]

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._max_input_bytes:
            raise ConfigError(
                f"{self._display_name} cannot take a chunk of {nbytes} bytes, as its limit is "
                f"{self._max_input_bytes} (about 2 GiB): use smaller chunks, or Zstd",
                codec=self._display_name,
            )


def output_buffer(size: int, out: BytesLike | None) -> Array:
    """Return an array of `size` bytes to decompress into: a view of `out` if that has this size."""
    return np.frombuffer(out, BYTE) if out is not None and len(out) == size else np.empty(size, BYTE)
