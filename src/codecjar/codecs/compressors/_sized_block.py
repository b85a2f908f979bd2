"""What Blosc and LZ4 share: a 32-bit size in the header, which their native code trusts."""

from typing import Any, ClassVar

import numpy as np

from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core.buffers import BYTE
from codecjar.errors import ConfigError
from codecjar.spec import BytesLike


class SizedBlockCodec(BytesBytesCodec):
    _max_input_bytes: ClassVar[int]

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._max_input_bytes:
            raise ConfigError(
                f"{self._display_name} cannot take a chunk of {nbytes} bytes, as its limit is {self._max_input_bytes} "
                "(about 2 GiB): use smaller chunks, or Zstd",
                codec=self._display_name,
            )


def output_buffer(size: int, out: BytesLike | None) -> Any:
    return np.frombuffer(out, BYTE) if out is not None and len(out) == size else np.empty(size, BYTE)
