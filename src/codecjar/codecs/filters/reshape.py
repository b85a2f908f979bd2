"""`Reshape`: changes the shape of a chunk, as the zarr extension `reshape` specifies."""

import math
from collections.abc import Sequence

from codecjar._backports import ceil_div
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.core.traits import ZARRS
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class Reshape(ArrayArrayCodec, codec_name="reshape", readers=ZARRS, output="values"):
    """Passes each chunk to the next codec in another shape, with the elements in the same C order.

    Use it before a codec that needs a certain number of dimensions. It is lossless.

    It is stored as the format 3 extension `reshape`, which zarrs reads.

    Attributes:
        shape: An entry for each new axis. An entry is either a length, or a list of the input axes to merge,
            such as `[0, 1]`. One entry may be -1, which stands for the length that remains.

    Raises:
        ConfigError: `shape` is malformed, would reorder the axes, or does not fit the shape of a chunk.
    """

    shape: Sequence[int | Sequence[int]]

    def __post_init__(self) -> None:
        shape: object = self.shape
        entries = (shape,) if type(shape) is int else shape
        if not isinstance(entries, tuple) or not all(map(_is_entry, entries)) or entries.count(-1) > 1:
            params.raise_invalid(
                self, "shape", "a list of positive lengths, lists of axes, and at most one -1"
            )
        params.set_fields(self, shape=entries)
        axes = self._joined_axes()
        if axes != sorted(set(axes)):
            params.raise_invalid(
                self, "shape", "a list that names axes in increasing order, as it cannot transpose"
            )

    def _joined_axes(self) -> list[int]:
        return [axis for entry in self.shape if not isinstance(entry, int) for axis in entry]

    def _output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the new shape. For an incompatible input, only the number of dimensions is meaningful."""
        lengths = [
            entry
            if isinstance(entry, int)
            else math.prod(input_shape[axis] for axis in entry if axis < len(input_shape))
            for entry in self.shape
        ]
        # If one length is -1, the product of all the lengths is minus the product of the others.
        remaining = ceil_div(math.prod(input_shape), max(-math.prod(lengths), 1))
        return tuple(remaining if length == -1 else length for length in lengths)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        new_shape = self._output_shape(shape)
        is_compatible = math.prod(new_shape) == math.prod(shape) and all(
            axis < len(shape) for axis in self._joined_axes()
        )
        # A merged axis must have as many elements before it and after it as its input axes had.
        for new_axis, entry in enumerate(self.shape):
            if is_compatible and not isinstance(entry, int) and entry:
                before, after = math.prod(shape[: entry[0]]), math.prod(shape[entry[-1] + 1 :])
                is_compatible = (math.prod(new_shape[:new_axis]), math.prod(new_shape[new_axis + 1 :])) == (
                    before,
                    after,
                )
        if not is_compatible:
            raise ConfigError(
                f"Reshape cannot give a chunk of shape {shape} the shape {params.thaw(self.shape)}: "
                "change either, or name axes and use -1 so that it suits any chunk",
                codec=self._display_name,
            )

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(self._output_shape(spec.shape), spec.dtype, spec.fill_value)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        self.check_shape(data.shape)
        return data.reshape(self._output_shape(data.shape))

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data.reshape(spec.shape)


def _is_entry(entry: object) -> bool:
    """Return whether `entry` is valid in `Reshape.shape`: a positive length, -1, or a tuple of axes."""
    if isinstance(entry, tuple):
        return all(type(axis) is int and axis >= 0 for axis in entry)
    return type(entry) is int and (entry > 0 or entry == -1)
