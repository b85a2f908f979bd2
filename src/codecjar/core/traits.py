"""`Traits`, the facts that a codec declares about itself, and two values that codecjar gives to a codec.

`Validation` records that a codec needs no more checks, and `Goal` tells a codec what `suggest` wants.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from codecjar._libraries import import_library
from codecjar.spec import Array, ArraySpec, to_little_endian

# The values of `Traits.readers` that the built-in codecs use.
ANY_ZARR = "any zarr library"
ZARR_PYTHON = "zarr-python"
IMAGECODECS = "zarr-python with imagecodecs"
ZARRS = "zarrs"

IMAGECODECS_LIBRARY = "imagecodecs>=2025.3.30"


@dataclass(frozen=True)
class Traits:
    """The facts that a codec declares about itself.

    A codec gives these as keywords of its class statement, or to `declare` if they depend on its fields.

    Attributes:
        stored_as: The codec's name in format 3. `codec_name` by default.
        also_read_as: Other format 3 names for the same chunk format.
        format_2_id: The codec's id in format 2, if that format can express it.
        readers: Who can read the codec's chunks without codecjar.
        needs: The module that does the work, such as `"pcodec>=1.0.4"`.
        extra: The extra of codecjar that installs that module.
        encoding_only: The settings that decoding ignores. If the stored value of such a setting is invalid,
            the default is used. A setting that the codec has no field for is dropped.
        hdf5_argument: The argument of h5py's `create_dataset` that selects the codec, if HDF5 has it.
        finds_damage: Decoding detects any change to the stored bytes.
        needs_checksum: Damaged bytes can crash the decoder, so a new array must have a checksum after it.
        is_slow: The codec runs at tens of megabytes a second, so it is left out where speed is preferred.
        overhead: How many bytes a bytes codec adds, if that is fixed. For a serializer, 0 means that it
            writes the plain bytes of the elements.
        output: The kind of numbers that a filter produces.
            `"values"`: the same numbers, perhaps rounded, converted or moved.
            `"codes"`: one number that stands for each value, such as a scaled integer.
            `"entangled"`: numbers in which an error would grow without bound on decoding, such as running
            differences.
        elementwise: The filter treats each element separately, and leaves it in its position.
        passes_fill: The filter's specification says that the codecs after it get the encoded fill value.
        refuses_some_codes: The filter's decoder raises for some numbers that its encoder never produces.
        input_dtype: The dtype that a filter takes, according to its stored configuration.
        decodes_as_is: Decoding changes nothing (for a filter), or only trims the input (for a bytes codec).
        zarrs_own_class: How zarr's class for the same stored name differs from this filter.
            `"gives_integer_bits"`: zarr's class passes floats on as integers with the same bits.
            `"reads_memory_order"`: it decodes in memory order, so no transpose may follow.
            `"checks_array_dtype"`: it also checks the dtype that the array has before all filters.
    """

    stored_as: str | None = None
    also_read_as: tuple[str, ...] = ()
    format_2_id: str | None = None
    readers: str = "whoever imports its class"
    needs: str | None = None
    extra: str | None = None
    encoding_only: tuple[str, ...] = ()
    hdf5_argument: Literal["shuffle", "compression", "fletcher32"] | None = None
    finds_damage: bool = False
    needs_checksum: bool = False
    is_slow: bool = False
    overhead: int | None = None
    output: Literal["values", "codes", "entangled"] | None = None
    elementwise: bool = False
    passes_fill: bool = False
    refuses_some_codes: bool = False
    input_dtype: np.dtype | None = None
    decodes_as_is: bool = False
    zarrs_own_class: Literal["gives_integer_bits", "reads_memory_order", "checks_array_dtype"] | None = None

    def import_library(self) -> Any:
        """Import and return the module that the codec needs, if any, or raise `MissingDependencyError`."""
        return None if self.needs is None else import_library(self.needs, self.extra)


@dataclass(frozen=True)
class Validation:
    """A codec's record that its array already exists, or has passed codecjar's validation.

    zarr calls the same methods of a codec whether it creates an array or opens one. With this record, those
    methods skip the checks that are meant for new arrays.

    Attributes:
        array: The array that the record applies to. In an array with another dtype, fill value or number of
            dimensions, the codec is validated afresh. `None` applies to every array, for cases where the
            codec could not recognise its array from what zarr passes it.
    """

    array: ArraySpec | None = None

    def covers(self, array: ArraySpec) -> bool:
        """Say whether the record applies to this array."""
        return self.array is None or _without_lengths(self.array) == _without_lengths(array)


def _without_lengths(array: ArraySpec) -> ArraySpec:
    """Zero the shape, since zarr passes a codec the array's shape in some calls and a chunk's in others."""
    return ArraySpec((0,) * len(array.shape), to_little_endian(array.dtype), array.fill_value)


@dataclass(frozen=True)
class Goal:
    """Describes the data and the error bound for which `suggest` asks a codec to `propose` configurations.

    Attributes:
        spec: The input that the codec would get. For a bytes codec that follows another bytes codec, its
            dtype is one byte wide.
        before: The codecs that come before the proposed codec.
        has_lossy_before: True if any codec in `before` is lossy.
        max_error: The largest absolute error that the codec may make. 0 if it must be exact.
        low: The least finite value of the whole array, not counting missing values. It is known only if
            `max_error` is not 0.
        high: The greatest such value.
        sentinels: The finite values that must come back exactly, because they stand for missing data.
        infinities: The infinities that the array holds: positive, negative, both or neither.
        has_gaps: True if the array holds NaN, an infinity or a missing value.
        borders_missing: True if an error within the bound could turn a valid value into a missing value.
        distinct_values: Every value of the whole array, once for each bit pattern and in this machine's byte
            order. It is known only if `max_error` is 0 and the array holds floats that seem to have been
            unpacked from integers of up to 16 bits. Otherwise it is `None`.

    Examples:
        >>> import codecjar as cj
        >>> goal = cj.Goal(cj.ArraySpec(1000, "float32"), max_error=0.01, low=-40, high=25)
        >>> goal.largest
        40
    """

    __module__ = "codecjar"

    spec: ArraySpec
    before: tuple[Any, ...] = ()
    has_lossy_before: bool = False
    max_error: float = 0
    low: float = 0
    high: float = 0
    sentinels: tuple[Any, ...] = ()
    infinities: tuple[float, ...] = ()
    has_gaps: bool = False
    borders_missing: bool = False
    distinct_values: Array | None = field(default=None, compare=False, repr=False)

    @property
    def marks(self) -> tuple[np.number, ...]:
        """The name that `sentinels` had in codecjar 0.2.0."""
        return self.sentinels

    @property
    def has_mark_in_range(self) -> bool:
        """The name that `has_sentinel_in_range` had in codecjar 0.2.0."""
        return self.has_sentinel_in_range

    @property
    def largest(self) -> float:
        """The greatest absolute value between `low` and `high`."""
        return max(-self.low, self.high)

    @property
    def has_sentinel_in_range(self) -> bool:
        """Whether an error within the bound could turn a value into one of the `sentinels`."""
        return any(
            self.low - self.max_error <= float(sentinel) <= self.high + self.max_error
            for sentinel in self.sentinels
        )
