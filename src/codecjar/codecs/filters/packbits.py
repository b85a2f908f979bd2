"""`PackBits`: stores eight booleans in a byte."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from codecjar._backports import ceil_div
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core.buffers import BYTE
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class PackBits(
    ArrayArrayCodec,
    codec_name="packbits",
    stored_as="numcodecs.packbits",
    format_2_id="packbits",
    readers=ZARR_PYTHON,
    output="entangled",
):
    """Stores each boolean as one bit, which makes the data eight times smaller. It is lossless.

    It is stored as `numcodecs.packbits`, which zarr-python reads without codecjar. The format 3 codec that is
    named just `packbits` is a different one, `BitPack`.

    Raises:
        ConfigError: The array's dtype is not `bool`.
        CorruptDataError: On reading, a chunk holds the wrong number of bits.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> len(cj.Pipeline([cj.PackBits()]).encode(np.ones(800, bool)))
        101
    """

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.spec.dtype.kind == "b":
            yield cls()

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind != "b":
            message = f"PackBits needs a bool array, not {spec.dtype}: leave it out, or store booleans"
            raise ConfigError(message, codec=self._display_name)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        # zarr's own PackBits refuses an array that isn't boolean, whatever filters come before it.
        if zarr_format == 3:
            self.check_spec(spec)

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        self.check_spec(ArraySpec((), dtype.to_native_dtype()))

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        # The first byte says how many bits of the last byte are padding.
        return ArraySpec(1 + ceil_div(spec.size, 8), BYTE)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        padding_bits = -data.size % 8
        return np.frombuffer(b"".join((b"%c" % padding_bits, np.packbits(data).data)), BYTE)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        if data[0] != -spec.size % 8:
            raise ValueError(f"it holds {8 * (data.size - 1) - int(data[0])} bits instead of {spec.size}")
        return np.unpackbits(data[1:], count=spec.size).view(bool).reshape(spec.shape)
