"""`Reshape`: another shape for a chunk, by zarr's extension `reshape`."""

import math
from collections.abc import Sequence
from typing import Any

from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.core.traits import ZARRS
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class Reshape(ArrayArrayCodec, codec_name="reshape", readers=ZARRS, output="values"):
    """Gives the next codec each chunk in another shape, in the same C order. Exact. Stored as `reshape`.

    Attributes:
        shape: For each new axis, its length; or the old axes that it joins, such as `[0, 1]`; or, once, -1
            for what remains.
    """

    shape: Sequence[int | Sequence[int]]

    def __post_init__(self) -> None:
        given: Any = self.shape
        entries = (given,) if type(given) is int else given
        if not isinstance(entries, tuple) or not all(map(_is_entry, entries)) or entries.count(-1) > 1:
            params.raise_invalid(
                self, "shape", "a list of positive lengths, lists of axes, and at most one -1"
            )
        params.set_fields(self, shape=entries)
        axes = self._joined_axes()
        if axes != sorted(set(axes)):
            params.raise_invalid(
                self, "shape", "such that the axes that it names rise, as it cannot transpose"
            )

    def _joined_axes(self) -> list[int]:
        return [axis for entry in self.shape if not isinstance(entry, int) for axis in entry]

    def _lengths(self, old: tuple[int, ...]) -> tuple[int, ...]:
        """Return the new shape. If the old one doesn't suit, at least the number of dimensions is right."""
        lengths = [
            entry if isinstance(entry, int) else math.prod(old[axis] for axis in entry if axis < len(old))
            for entry in self.shape
        ]
        rest = -(-math.prod(old) // max(-math.prod(lengths), 1))
        return tuple(rest if length == -1 else length for length in lengths)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        new = self._lengths(shape)
        suits = math.prod(new) == math.prod(shape) and all(axis < len(shape) for axis in self._joined_axes())
        for at, entry in enumerate(self.shape):
            if suits and not isinstance(entry, int) and entry:
                before, after = math.prod(shape[: entry[0]]), math.prod(shape[entry[-1] + 1 :])
                suits = (math.prod(new[:at]), math.prod(new[at + 1 :])) == (before, after)
        if not suits:
            raise ConfigError(
                f"Reshape cannot give a chunk of shape {shape} the shape {params.thaw(self.shape)}: "
                "change either, or name axes and use -1 so that it suits any chunk",
                codec=self._display_name,
            )

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(self._lengths(spec.shape), spec.dtype, spec.fill_value)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        self.check_shape(data.shape)
        return data.reshape(self._lengths(data.shape))

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data.reshape(spec.shape)


def _is_entry(entry: Any) -> bool:
    if isinstance(entry, tuple):
        return all(type(axis) is int and axis >= 0 for axis in entry)
    return type(entry) is int and (entry > 0 or entry == -1)
