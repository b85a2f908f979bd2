"""`SPERR`: lossy wavelet compression with a bound on the error of every value.

The native library can miss its bound, and it crashes on some input. So the encoder decodes each chunk to
check it, and much of this module keeps dangerous values away from the library. `_sperr_stream` defines the
terms *slice*, *volume* and *part*.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from codecjar._types import JSONObject
from codecjar.codecs.filters.cast_value import CastValue
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.codecs.serializers import _sperr_stream as streams
from codecjar.core import params
from codecjar.core.buffers import BYTE
from codecjar.core.codec import Codec
from codecjar.core.traits import IMAGECODECS, IMAGECODECS_LIBRARY, Goal
from codecjar.core.value_checks import (
    absolute_difference,
    equals_sentinel,
    finite_nonzero_fill,
    raise_data_loss,
)
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike

_EXACT = math.ulp(0.0)
"""The smallest positive float, which as a bound asks for the exact values."""
_MODES = {1: "bpp", 2: "psnr", 3: "pwe"}
"""imagecodecs' modes: bits per point, peak signal-to-noise ratio, and pointwise error."""
_OVERREAD_BYTES = 64
"""The library reads a little past the end of a slice's stream."""

_MAX_NOMINAL_PART_LENGTH = streams.MAX_PART_LENGTH * 2 // 3
"""Leaves room for the last part along an axis, which also takes a remainder of up to half a part."""

_ALTERNATIVE_ADVICE = (
    "use ScaleOffset, CastValue with a code for it in scalar_map, AxisDelta and PCodec instead, as "
    "cj.suggest gives for such data"
)


class SPERR(
    ArrayBytesCodec,
    codec_name="sperr",
    stored_as="imagecodecs_sperr",
    format_2_id="imagecodecs_sperr",
    readers=IMAGECODECS,
    needs=IMAGECODECS_LIBRARY,
    extra="imagecodecs",
    is_slow=True,
    needs_checksum=True,
):
    """Lossy wavelet compression, usually the smallest choice for smooth floats with no missing values.

    No value changes by more than `max_error`: each chunk is decoded again to make sure of that.

    SPERR works on two or three dimensions. It ignores axes of length 1, and merges the leading axes if more
    than three remain. Damaged data can crash its decoder, so a new array must have a checksum after it.

    It is stored as `imagecodecs_sperr`, which zarr-python reads with imagecodecs. codecjar needs that library
    too: install `codecjar[imagecodecs]`.

    Attributes:
        max_error: The maximum absolute error, above zero. It is `None` only if `settings` has a `mode`.
        settings: Further options of imagecodecs' own codec, as found in an array from another writer. If
            these select another `mode`, such as a fixed bit rate, there is no error bound.

    Raises:
        ConfigError: `max_error` is invalid, the data is not float32 or float64, or a new array has no
            checksum.
        DataLossError: On writing, a chunk holds NaN, an infinity, a fill value other than zero or a magnitude
            above 1e150, or the bound cannot be met.
        MissingDependencyError: imagecodecs is not installed.
        CorruptDataError: On reading, a chunk's header or framing is wrong.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.sin(np.arange(4096) / 500).reshape(64, 64)
        >>> array = cj.create_array({}, data=values, serializer=cj.SPERR(0.01), compressors=[cj.CRC32C()])
        >>> bool(np.abs(array[:] - values).max() <= 0.01)
        True
    """

    max_error: float | None
    _: KW_ONLY
    settings: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        params.check_settings(self)
        if self.max_error is not None or "mode" not in self._settings:
            params.check_number(self, "max_error")
            if self.max_error is None or self.max_error <= 0:
                params.raise_invalid(self, "max_error", "a number above zero")

    @property
    def _settings(self) -> Mapping[str, Any]:
        return self.settings or {}

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "level")
        params.gather_settings(config, own=(), dropped=("numthreads", "squeeze"))
        settings = config["settings"]
        mode = settings.pop("mode", "bpp")
        mode = _MODES.get(mode, str(mode).lower())
        level = settings.get("level", 0)
        if settings.get("header", True):  # the header records the shape and the dtype
            for name in "header", "shape", "dtype":
                settings.pop(name, None)
        if mode == "pwe" and isinstance(level, int | float) and 0 < level < math.inf:
            config["max_error"] = settings.pop("level")
        else:
            config["max_error"] = None
            settings["mode"] = mode

    @classmethod
    def load_libraries(cls) -> None:
        # imagecodecs imports each of its codecs on the first lookup, which `hasattr` triggers.
        hasattr(cls._traits.import_library(), "sperr_decode")

    def stored_config(self, zarr_format: int) -> JSONObject:
        config = {"level": float(self.max_error or 0), "mode": "pwe", "header": True, **self._settings}
        unwanted = ("shape", "dtype") if zarr_format == 3 else ()
        return {name: params.thaw(value) for name, value in config.items() if name not in unwanted}

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[list[Codec]]:
        dtype = goal.spec.dtype
        # Offer SPERR only as the first codec, and only where it need not keep any missing value intact.
        if not goal.max_error or goal.before or goal.has_gaps or goal.borders_missing:
            return
        if dtype.char in "fd":
            yield [cls(goal.max_error)]
        elif dtype.kind in "iu" and goal.max_error >= 1 and dtype.itemsize <= 4:
            # Decoding rounds back to integers, which removes any further error of less than a half.
            as_floats = CastValue(f"f{max(4, 2 * dtype.itemsize)}", out_of_range="clamp")
            yield [as_floats, cls(math.floor(goal.max_error) + 0.49)]

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.char not in "fd":
            message = f"SPERR needs float32 or float64, not {spec.dtype}: use PCodec or Zstd"
            raise ConfigError(message, codec=self._display_name)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if zarr_format == 2 and not self._settings.get("header", True) and "shape" not in self._settings:
            message = (
                "in format 2, SPERR without a header needs a shape of its own: keep format 3, or give codecs"
            )
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        return math.inf if self.max_error is None else self.max_error

    def lossless_twin(self) -> Self:
        """Return a codec with the finest bound. SPERR has no exact mode, so it may raise `DataLossError`."""
        return type(self)(_EXACT, settings=None if self._settings.get("header", True) else {"header": False})

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return 64 * spec.size + (1 << 16)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (72 if encoding else 52) * spec.size

    # Encoding

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if data.size == 0:  # SPERR's header cannot describe an empty array
            return b""
        values = _as_native(data).reshape(_stream_shape(data.shape))
        fill = finite_nonzero_fill(spec)
        if fill is not None and (is_fill := values == fill).any():
            reason = f"(the fill value) exactly: write whole chunks, or {_ALTERNATIVE_ADVICE}"
            raise_data_loss(self, values, is_fill, reason)
        stream = self._encode(values, _part_shape(values.shape, self._settings.get("chunks")))
        omits_header = values.ndim == 2 and not self._settings.get("header", True)
        return stream[streams.SLICE_HEADER_BYTES :] if omits_header else stream

    def encode_with_padding(self, data: Array, spec: ArraySpec) -> BytesLike | None:
        """Encode an edge chunk that zarr has padded with the fill value, keeping the padding exact.

        SPERR stores a constant part exactly. So the chunk is cut into parts that hold either only data or
        only padding. The padding may be NaN, so it is encoded as a placeholder and then patched in the
        stream.

        Returns:
            The stream, or `None` if the fill value also occurs among the data, or the codec has `settings`.
        """
        values = _as_native(data)
        fill = data.flat[-1]
        is_fill = equals_sentinel(values, fill)
        # The data must fill a box at the chunk's origin.
        data_shape = []
        for axis in range(data.ndim):
            other_axes = tuple(other for other in range(data.ndim) if other != axis)
            data_shape.append(int((~is_fill).any(axis=other_axes).sum()))
        if is_fill[tuple(map(slice, data_shape))].any() or self.settings:
            return None
        shape = _volume_shape(is_fill)
        if shape is None:
            return None

        is_padding = is_fill.reshape(shape)
        part_shape = tuple(_longest_part(is_padding, axis) for axis in range(3))
        placeholder = 0 if is_fill.flat[0] else values.flat[0]
        stream = bytearray(self._encode(np.where(is_padding, placeholder, values.reshape(shape)), part_shape))
        header = streams.read_header(stream)
        part_corners = np.ix_(*map(streams.part_starts, shape, header.part_shape))
        part_is_padding = is_padding[part_corners].ravel().tolist()
        for (start, _, size), needs_patch in zip(
            streams.locate_parts(stream, header), part_is_padding, strict=True
        ):
            if needs_patch:
                streams.set_constant_part(stream, start, size, float(fill))
        return stream

    def _encode(self, values: Array, part_shape: tuple[int, ...] | None) -> bytes:
        """Compress a slice or a volume, trying finer tolerances until the result is within the bound."""
        imagecodecs = self._traits.import_library()
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):  # the library would crash
            reason = f"(if it is the fill value, write whole chunks): {_ALTERNATIVE_ADVICE}"
            raise_data_loss(self, values, ~np.isfinite(values), reason)
        if max(-low, high) > 1e150:  # the library's sums would overflow
            raise_data_loss(
                self, values, np.abs(values) > 1e150, "or any value beyond 1e150: use ZFPY or BitRound"
            )

        def compress(level: float, mode: str) -> bytes:
            # The library crashes if the error of a value reaches 2**63. So for a huge tolerance, divide the
            # values by a power of two, and make the finished stream decode to that many times as much.
            unit = 2.0 ** math.frexp(level)[1] if mode == "pwe" and level > 2.0**48 else 1
            scaled = values if unit == 1 else (values / np.float64(unit)).astype(values.dtype)
            stream = imagecodecs.sperr_encode(scaled, level / unit, mode, chunks=part_shape, numthreads=1)
            return bytes(stream if unit == 1 else streams.multiply_stream(stream, unit))

        if self.max_error is None:
            try:
                return compress(self._settings.get("level", 0), self._settings["mode"])
            except (imagecodecs.SperrError, ValueError) as error:
                raise ConfigError(f"{self!r} cannot encode: {error}", codec=self._display_name) from error
        out_of_tolerance = np.ones(values.shape, bool)
        for tolerance in _tolerances(values, low, high, self.max_error, has_parts=part_shape is not None):
            stream = compress(tolerance, "pwe")
            decoded = self._decode(stream, values.shape, values.dtype)
            if _is_within(values, decoded, self.max_error):
                return stream
            out_of_tolerance = ~(absolute_difference(values, decoded) <= self.max_error)
        if self.max_error == _EXACT:
            reason = (
                "exactly, as a missing value or a chunk's old value must be: write whole chunks, "
                f"or {_ALTERNATIVE_ADVICE}"
            )
        else:
            reason = (
                f"within {self.max_error} beside this chunk's other values: raise max_error, or use PCodec"
            )
        raise_data_loss(self, values, out_of_tolerance, reason)

    # Decoding

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        if spec.size == 0 and len(data) == 0:
            return np.empty(spec.shape, spec.dtype)
        if not self._settings.get("header", True) and len(shape := _stream_shape(spec.shape)) == 2:
            data = streams.build_slice_header(shape, spec.dtype) + data
        header = streams.read_header(data)
        if math.prod(header.shape) != spec.size or header.dtype.itemsize != spec.dtype.itemsize:
            raise ValueError(
                f"it holds {header.dtype} of shape {header.shape} instead of {spec.dtype} of {spec.shape}"
            )
        streams.check_parts(data, header, may_be_truncated=self._settings.get("mode") == "bpp")
        return self._decode(data, header.shape, header.dtype).reshape(spec.shape)

    def decode_unaided(self, data: BytesLike) -> Array:
        if "shape" in self._settings:
            spec = ArraySpec(self._settings["shape"], self._settings["dtype"])
        else:
            header = streams.read_header(data)
            spec = ArraySpec(header.shape, header.dtype)
        decoded: Array = self._decode_with_spec(data, spec)
        return decoded

    def _decode(self, data: BytesLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        padded = np.zeros(len(data) + _OVERREAD_BYTES, BYTE)
        padded.data[: len(data)] = data
        # Pass a slice without its header. Otherwise the library would count the header's length twice.
        start = streams.SLICE_HEADER_BYTES if len(shape) == 2 else 0
        stream = padded[start : len(data)]
        options = {"shape": shape, "dtype": dtype, "header": len(shape) == 3, "numthreads": 1}
        result: Array = self._traits.import_library().sperr_decode(stream, **options)
        return result


def _as_native(data: Array) -> Array:
    return np.require(data, data.dtype.newbyteorder("="), ["C", "A"])


def _stream_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the slice or volume that stores a chunk. Readers reshape what they decode."""
    lengths = tuple(length for length in shape if length != 1)
    if len(lengths) == 1 and len(shape) > 1 and shape[-1] == 1:
        return (*lengths, 1)  # A single column stays a column. Any other single axis becomes a row below.
    if len(lengths) > 3:
        return (math.prod(lengths[:-2]), *lengths[-2:])
    return (1,) * (2 - len(lengths)) + lengths


def _part_shape(shape: tuple[int, ...], requested: ArrayLike | None) -> tuple[int, ...] | None:
    """Return the shape of the parts to cut a volume into, or `None` to leave it whole.

    `requested` is imagecodecs' setting `chunks`. A very long axis is always cut, because the library keeps
    positions within a part in 16 bits.
    """
    if len(shape) == 2 or (requested is None and max(shape) <= streams.MAX_PART_LENGTH):
        return None
    part_lengths = np.broadcast_to(shape if requested is None else requested, 3).tolist()
    return tuple(
        part_length if length <= streams.MAX_PART_LENGTH else min(part_length, _MAX_NOMINAL_PART_LENGTH)
        for part_length, length in zip(part_lengths, shape, strict=True)
    )


def _tolerances(values: Array, low: float, high: float, bound: float, *, has_parts: bool) -> Iterator[float]:
    """Yield up to three tolerances to ask of the library, each finer than the one before.

    The library keeps its tolerance in float64, and the result is then rounded to the data's dtype. So the
    tolerance must be below `bound` by that rounding error. `low` and `high` are the extremes of `values`.
    """
    # Rounding costs half the spacing of floats at the largest decoded value. 1e38 keeps that within float32.
    rounding = float(np.spacing(values.dtype.type(min(max(-low, high) + bound, 1e38)))) / 2
    rounding = max(rounding, float(np.finfo(values.dtype).eps) * max(-low, high) / 4)
    # Half the bound is always enough: the original value is representable, so rounding at most doubles an
    # error.
    first = max(bound - rounding * (1.001 if values.itemsize == 4 else 8), bound / 2)
    if bound < rounding:  # less than half the finest step among the values would gain nothing
        first = max(first, float(np.spacing(np.abs(values).min())) / 4)
    # Below `finest`, the library's coefficients might not fit 64 bits, and it would crash.
    spread = high - low + max(-low, high) * 2.0**-36
    # It also crashes on a part of two values, if the step is near the last bits of their difference.
    min_fraction = 2.0**-48 if values.size == 2 or has_parts else 2.0**-52
    finest = max(spread * max(min_fraction, math.sqrt(values.size) * 2.0**-59), 1e-290)
    tolerances = (max(min(first, 1e150) * fraction, finest) for fraction in (1, 0.9, 0.4))
    yield from dict.fromkeys(tolerances)  # Several may equal `finest`, which is worth only one try.


def _is_within(values: Array, decoded: Array, bound: float) -> bool:
    with np.errstate(all="ignore"):
        errors = values - decoded
    # The fast subtraction above is itself rounded, so a result close to the bound is checked in float64.
    largest = max(-float(errors.min()), float(errors.max()))
    return largest * (1 + 2.0**-22) <= bound or bool((absolute_difference(values, decoded) <= bound).all())


def _volume_shape(is_padding: Array) -> tuple[int, ...] | None:
    """Return a three-dimensional shape for a padded chunk, as only a volume can be cut into parts.

    The library transforms a thin part along its first axis only, so the added axes of length 1 never come
    first. The result is `None` for a single element.
    """
    shape = _stream_shape(is_padding.shape)
    if len(shape) == 3:
        return shape
    flat = is_padding.reshape(-1)
    has_data_after_padding = (flat[:-1] & ~flat[1:]).any()
    if has_data_after_padding:
        return (shape[0], 1, shape[1])
    return (is_padding.size, 1, 1) if is_padding.size > 1 else None


def _longest_part(is_padding: Array, axis: int) -> int:
    """Return the greatest part length along `axis` at which no part mixes data with padding."""
    slices = np.moveaxis(is_padding, axis, 0).reshape(is_padding.shape[axis], -1)
    borders = (np.flatnonzero((slices[1:] != slices[:-1]).any(axis=1)) + 1).tolist()
    if not borders:
        return len(slices) if len(slices) <= streams.MAX_PART_LENGTH else _MAX_NOMINAL_PART_LENGTH
    # A part must start at every border between data and padding, so its length must divide them all.
    common = math.gcd(*borders)
    divisors = (
        part_length
        for part_length in range(min(common, _MAX_NOMINAL_PART_LENGTH), 0, -1)
        if common % part_length == 0
    )
    # A short remainder joins the part before it, which would remove the last border.
    return next(
        part_length
        for part_length in divisors
        if borders[-1] in streams.part_starts(len(slices), part_length)
    )
