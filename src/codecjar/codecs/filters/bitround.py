"""`BitRound`: rounds floats to fewer significant bits, so that they compress better.

Two stored codecs do this. `numcodecs.bitround` takes only floats. The zarr extension `bitround` also takes
integers and complex numbers, and is represented by the private subclass `_ExtensionBitRound`.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from codecjar._types import Element, JSONObject
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params, registry
from codecjar.core.traits import ZARR_PYTHON, ZARRS, Goal
from codecjar.core.value_checks import finite_nonzero_fill, integer_range
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

_EXTENSION_NAME = "bitround"
_MANTISSA_BITS = {2: 10, 4: 23, 8: 52}  # by the item size of the float


class BitRound(
    ArrayArrayCodec,
    codec_name="bitround",
    stored_as="numcodecs.bitround",
    also_read_as=("bitround",),
    format_2_id="bitround",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
    decodes_as_is=True,
    zarrs_own_class="gives_integer_bits",
):
    """Rounds floats to `keepbits` bits of mantissa, which leaves trailing zeros that compress well.

    Use it before a compressor when you can accept a relative error. For an absolute error, use `Quantize`.
    The error is at most `abs(x) / 2 ** (keepbits + 1)`. NaN, infinities, the fill value, subnormal numbers,
    and numbers that would round to infinity are all kept exactly.

    It is stored as `numcodecs.bitround`, which zarr-python reads without codecjar.

    If you build it from the metadata of the zarr extension `bitround`, it also takes complex numbers and
    integers. Such an array is stored under that name, which zarrs reads. An integer keeps its `keepbits`
    highest significant bits, so its error is at most `abs(x) / 2 ** keepbits`.

    Attributes:
        keepbits: From 0 to the length of the mantissa: 10 for float16, 23 for float32 or 52 for float64.

    Raises:
        ConfigError: The data is not float, or `keepbits` is out of range for its dtype.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.array([3.14159, 1000.1]), filters=[cj.BitRound(keepbits=6)])
        >>> array[:].tolist()
        [3.15625, 1000.0]
    """

    keepbits: int

    def __post_init__(self) -> None:
        params.check_integer(self, "keepbits", 0, 52)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "keepbits", 0, 52)
        if not isinstance(config.get("keepbits", 0), int):  # decoding ignores it, so any value will do
            config["keepbits"] = 52

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Any:
        """Build the codec from stored metadata. The name `bitround` gives the extension's variant."""
        codec = super().from_dict(data)
        if data.get("name") != _EXTENSION_NAME or "id" in data or not registry.is_built_in(cls):
            return codec
        keepbits = data["configuration"]["keepbits"]
        is_for_integers = type(keepbits) is int and keepbits > 52
        return _ExtensionBitRound(min(keepbits, 64) if is_for_integers else codec.keepbits)

    def __setstate__(self, state: dict[str, object]) -> None:
        if state.get("name") == _EXTENSION_NAME:  # as codecjar 0.2.0 pickled the extension
            object.__setattr__(self, "__class__", _ExtensionBitRound)
        super().__setstate__({key: value for key, value in state.items() if key != "name"})

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        return self if spec.dtype.kind == "f" else None

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and goal.spec.dtype.kind == "f":
            # The values are below `2 ** exponent`, so no error exceeds `2 ** (exponent - keepbits - 2)`.
            exponent = math.frexp(goal.largest)[1]
            keepbits = max(0, exponent - 1 - math.frexp(goal.max_error)[1])
            if keepbits < 52:
                if 2.0 ** (exponent - keepbits - 2) > goal.max_error:
                    keepbits += 1
                yield cls(keepbits)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.type not in (np.float16, np.float32, np.float64):
            message = f"BitRound needs float16, float32 or float64, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        if self.keepbits > (bits := _MANTISSA_BITS[spec.dtype.itemsize]):
            message = f"BitRound keepbits must be from 0 to {bits} for {spec.dtype}, not {self.keepbits}"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        kind = data.dtype.kind
        if self.keepbits >= _significant_bits(data.dtype):
            return 0
        magnitude = np.abs(data.astype(np.complex128 if kind == "c" else np.float64))
        # A float also has an implicit leading bit, which `keepbits` does not count.
        precision = self.keepbits + 1 if kind in "fc" else self.keepbits
        bound: Array = magnitude / 2**precision
        return bound

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        if self.keepbits >= _significant_bits(data.dtype):
            return data.copy()
        values = np.ascontiguousarray(data, data.dtype if data.dtype.isnative else data.dtype.char)
        if values.dtype.kind == "f":
            return self._round_floats(values, finite_nonzero_fill(spec)).reshape(data.shape)
        if values.dtype.kind == "c":
            result = self._round_floats(values.view(values.real.dtype), None).view(values.dtype)
        else:
            result = _round_integers(values, self.keepbits)
        if (fill := finite_nonzero_fill(spec)) is not None:
            np.copyto(result, values, where=values == fill)
        return result.reshape(data.shape)

    def _round_floats(self, values: Array, fill: Element | None) -> Array:
        """Round half to even with integer arithmetic on the bits, and then restore the special values."""
        one, dropped, below_half, mask, twice_min_normal, safe_span = _bit_constants(
            values.itemsize, self.keepbits
        )
        bits = values.view(one.dtype)
        # Find the special values with one comparison. Doubling drops the sign bit. The subtraction makes
        # zeros and subnormal numbers wrap around, so that they lie above `safe_span` as the largest values
        # and NaN do.
        result: Array = bits + bits
        result -= twice_min_normal
        is_special = result > safe_span
        # Adding the lowest kept bit to just under a half makes ties go to even.
        np.right_shift(bits, dropped, out=result)
        result &= one
        result += below_half
        result += bits
        result &= mask
        if fill is not None:
            is_special |= values == fill
        if np.count_nonzero(is_special):
            is_special &= result != bits  # zeros and the usual NaN round to themselves, and need no copy
            if np.count_nonzero(is_special):
                np.copyto(result, bits, where=is_special)
        return result.view(values.dtype)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data


class _ExtensionBitRound(BitRound, stored_as=_EXTENSION_NAME, readers=ZARRS):
    """The zarr extension `bitround`. It has other metadata and dtypes, so it never equals a `BitRound`."""

    def __post_init__(self) -> None:
        params.check_integer(self, "keepbits", 0, 64)

    def resolve(self, spec: ArraySpec) -> Any:
        # A new array of floats gets the plain BitRound, because more libraries read its stored name.
        if spec.dtype.char in "efd" and self._validation is None:
            return BitRound(min(self.keepbits, _MANTISSA_BITS[spec.dtype.itemsize]))
        return self

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iufcmM" or spec.dtype.char in "gG":
            super().check_spec(spec)  # raises

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if zarr_format == 2 and spec.dtype.kind != "f":
            raise ConfigError(
                f"format 2 has no BitRound of {spec.dtype}: use format 3", codec=self._display_name
            )

    @property
    def _display_name(self) -> str:
        return "BitRound"

    def __repr__(self) -> str:
        return f"BitRound.from_dict({self.to_dict()!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return BitRound.from_dict, (dict(self.to_dict()),)


def _significant_bits(dtype: np.dtype) -> int:
    """Return how many bits there are to round. Dates and durations stay as they are."""
    if dtype.kind in "fc":
        return _MANTISSA_BITS[dtype.itemsize // (2 if dtype.kind == "c" else 1)]
    return 8 * dtype.itemsize if dtype.kind in "iu" else 0


def _round_integers(values: Array, keepbits: int) -> Array:
    """Round each magnitude to its `keepbits` highest significant bits, half to even.

    A value that would overflow its dtype is kept as it is.
    """
    magnitudes = np.abs(values).view(np.dtype(f"u{values.itemsize}"))
    # Set every bit below the highest set bit, by shifts of 1, 2, 4 and so on up to half the dtype's width.
    significant_mask = magnitudes.copy()
    for doubling in range(values.itemsize.bit_length() + 2):
        significant_mask |= significant_mask >> (1 << doubling)
    dropped_mask = significant_mask >> keepbits
    is_odd = (magnitudes & (dropped_mask + 1)) != 0
    # Add just under a half, and one more if the lowest kept bit is odd, so that ties go to even.
    rounded = (magnitudes + (dropped_mask >> 1) + (is_odd & (dropped_mask != 0))) & ~dropped_mask
    wraps_around = magnitudes + (dropped_mask >> 1) + 1 < magnitudes
    overflows = wraps_around | (rounded > integer_range(values.dtype)[1])
    result = rounded.view(values.dtype)
    return np.where(overflows, values, np.where(values < 0, -result, result))


@cache
def _bit_constants(itemsize: int, keepbits: int) -> tuple[Array, ...]:
    """Return the operands of `BitRound._round_floats`, as 0-d unsigned arrays of the float's width."""
    width = 8 * itemsize
    mantissa_bits = _MANTISSA_BITS[itemsize]
    dropped = mantissa_bits - keepbits
    below_half = (1 << (dropped - 1)) - 1
    mask = (1 << width) - (1 << dropped)
    # The bit patterns of three positive floats. The third is the largest that cannot round to infinity.
    min_normal = 1 << mantissa_bits
    infinity = (1 << (width - 1)) - min_normal
    max_safe = infinity - below_half - 2
    constants = 1, dropped, below_half, mask, 2 * min_normal, 2 * (max_safe - min_normal)
    return tuple(np.array(constant, f"u{itemsize}") for constant in constants)
