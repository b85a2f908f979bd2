"""The facts that a codec declares about itself, and what it is told when it is asked for more."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from codecjar._libraries import import_library
from codecjar.spec import ArraySpec, to_little_endian

ANY_ZARR = "any zarr library"
ZARR_PYTHON = "zarr-python"
IMAGECODECS = "zarr-python with imagecodecs"
ZARRS = "zarrs"

IMAGECODECS_LIBRARY = "imagecodecs>=2025.3.30"


@dataclass(frozen=True)
class Traits:
    """A codec gives these as keywords of its class statement, or to `declare` if they depend on its fields.

    Attributes:
        stored_as: Its name in format 3. `codec_name` by default.
        also_read_as: Other names of format 3 that mean the same chunks.
        format_2_id: Its id in format 2, if that format can hold it.
        readers: Who can read its chunks without codecjar.
        needs: The module that does the work, such as `"pcodec>=1.0.4"`.
        extra: The extra of codecjar that installs that module.
        encoding_only: The settings that decoding ignores. An unusable stored value gives way to the default,
            and a setting that only another writer has is dropped.
        hdf5_argument: The argument of h5py's that selects it, if HDF5 has it.
        finds_damage: Decoding reveals any change to the stored bytes.
        needs_checksum: Damaged bytes can crash its decoder, so a new array must have a checksum after it.
        is_slow: It codes at tens of megabytes a second, so it is left out where speed is preferred.
        overhead: How many bytes a bytes codec adds, if that is fixed.
        output: What a filter gives. `"values"`: the same numbers, perhaps rounded, converted or moved.
            `"codes"`: one number for each, which stands for it. `"entangled"`: numbers in which an error
            would grow without bound on decoding, as in running differences.
        elementwise: A filter treats each cell alone, and leaves it in its place.
        passes_fill: Its specification gives the codecs after it the encoded fill value.
        refuses_some_codes: Decoding a filter raises for some numbers that it never produces itself.
        input_dtype: The dtype that a filter's stored configuration says it takes.
        decodes_as_is: Decoding a filter changes nothing, or decoding a bytes codec only trims its input.
        zarrs_own_class: How zarr's class for the same stored name differs from this filter.
            `"gives_integer_bits"`: it passes floats on as integers with the same bits.
            `"reads_memory_order"`: it decodes by memory order, so no transpose may follow.
            `"checks_array_dtype"`: it must also suit the dtype from before all filters.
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
        """Return the module that the codec needs, or raise `MissingDependencyError`."""
        return None if self.needs is None else import_library(self.needs, self.extra)


@dataclass(frozen=True)
class Validation:
    """What a codec carries once its array exists, or has passed our checks. zarr's calls then refuse nothing.

    Attributes:
        array: That array, or `None` if the codec could not recognise it from what zarr shows. In an array
            with another dtype, fill value or number of dimensions, the codec is validated afresh.
    """

    array: ArraySpec | None = None

    def covers(self, array: ArraySpec) -> bool:
        return self.array is None or _without_lengths(self.array) == _without_lengths(array)


def _without_lengths(array: ArraySpec) -> ArraySpec:
    """zarr shows a codec the array's shape at one time, and a chunk's at another."""
    return ArraySpec((0,) * len(array.shape), to_little_endian(array.dtype), array.fill_value)


@dataclass(frozen=True)
class Goal:
    """What `suggest` wants from a codec's `propose`.

    Attributes:
        spec: What would reach the codec. For a bytes codec after another, its dtype is one byte wide.
        before: The codecs that come before it.
        has_lossy_before: One of those is lossy.
        max_error: The error that it may make. 0 if it must be exact.
        low: The least finite value of the whole array, marks aside. Known only with `max_error`.
        high: Likewise the greatest.
        sentinels: The finite values that must come back exactly, as they stand for missing data.
        infinities: Those that the array holds.
        has_gaps: It holds NaN, an infinity or a missing value.
        borders_missing: An error within the bound could carry a value into those that are missing.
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

    @property
    def marks(self) -> tuple[Any, ...]:
        """The name that `sentinels` had in codecjar 0.2.0."""
        return self.sentinels

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_sentinel_in_range(self) -> bool:
        """Whether an error within the bound could turn a value into a mark."""
        return any(
            self.low - self.max_error <= float(sentinel) <= self.high + self.max_error
            for sentinel in self.sentinels
        )
