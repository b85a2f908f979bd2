"""`PackBits`: stores eight booleans in a byte."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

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
    """Stores booleans as one bit each. Exact. Stored as `numcodecs.packbits`."""

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.spec.dtype.kind == "b":
            yield cls()

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind != "b":
            message = f"PackBits needs a bool array, not {spec.dtype}: leave it out, or store booleans"
            raise ConfigError(message, codec=self._display_name)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if zarr_format == 3:  # stock zarr opens no other array, whatever the filters before this one
            self.check_spec(spec)

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        self.check_spec(ArraySpec((), dtype.to_native_dtype()))

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(1 + -(-spec.size // 8), BYTE)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return np.frombuffer(b"".join((b"%c" % (-data.size % 8), np.packbits(data).data)), BYTE)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        if data[0] != -spec.size % 8:
            raise ValueError(f"it holds {8 * (data.size - 1) - int(data[0])} bits where {spec.size} belong")
        return np.unpackbits(data[1:], count=spec.size).view(bool).reshape(spec.shape)
