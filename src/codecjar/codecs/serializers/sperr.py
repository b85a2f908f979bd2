"""`SPERR`: wavelets with a bound on every value, with every chunk checked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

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
_MODES = {1: "bpp", 2: "psnr", 3: "pwe"}
_OVERREAD = 64
"""The library reads a little past the end of a slice's stream."""

_LONGEST_CUT = streams.MAX_PART_LENGTH * 2 // 3
"""The last part along an axis also takes a remainder of up to half a part."""

_INSTEAD = (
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
    """SPERR, usually the smallest choice for smooth floats without gaps. Stored as `imagecodecs_sperr`.

    Each chunk is decoded again to make sure of the bound. NaN, infinities and a fill value other than zero
    raise. It works on two or three dimensions: axes of length 1 don't count, and leading ones beyond those
    are joined. An array needs a checksum after it. Needs the extra `imagecodecs`.

    Attributes:
        max_error: The most that any value changes.
        settings: What else another writer gave imagecodecs' own codec. With another `mode` there is no bound,
            and `max_error` is `None`.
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
        mode, level = _MODES.get(mode, str(mode).lower()), settings.get("level", 0)
        if settings.get("header", True):
            for name in "header", "shape", "dtype":
                settings.pop(name, None)
        is_bounded = mode == "pwe" and isinstance(level, int | float) and 0 < level < math.inf
        config["max_error"] = settings.pop("level") if is_bounded else None
        settings.update({} if is_bounded else {"mode": mode})

    @classmethod
    def load_libraries(cls) -> None:
        hasattr(cls._traits.import_library(), "sperr_decode")  # it imports each coder on first use

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        config = {"level": float(self.max_error or 0), "mode": "pwe", "header": True, **self._settings}
        unwanted = ("shape", "dtype") if zarr_format == 3 else ()
        return {name: params.thaw(value) for name, value in config.items() if name not in unwanted}

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[list[Codec]]:
        dtype = goal.spec.dtype
        if not goal.max_error or goal.before or goal.has_gaps or goal.borders_missing:
            return
        if dtype.char in "fd":
            yield [cls(goal.max_error)]
        elif dtype.kind in "iu" and goal.max_error >= 1 and dtype.itemsize <= 4:
            # Decoding rounds to whole numbers, which takes back what is less than a half.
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
        """SPERR has no exact mode, but a fine enough bound often gives the same floats."""
        return type(self)(_EXACT, settings=None if self._settings.get("header", True) else {"header": False})

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return 64 * spec.size + (1 << 16)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (72 if encoding else 52) * spec.size

    # Encoding

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if data.size == 0:  # SPERR has no header for that
            return b""
        values = _native(data).reshape(_stream_shape(data.shape))
        if (fill := finite_nonzero_fill(spec)) is not None and (cells := values == fill).any():
            raise_data_loss(
                self, values, cells, f"(the fill value) exactly: write whole chunks, or {_INSTEAD}"
            )
        stream = self._encode(values, _part_shape(values.shape, self._settings.get("chunks")))
        is_bare = values.ndim == 2 and not self._settings.get("header", True)
        return stream[streams.SLICE_HEADER_BYTES :] if is_bare else stream

    def encode_with_padding(self, data: Array, spec: ArraySpec) -> BytesLike | None:
        """Cut the chunk into parts so that the padding has its own, which store their one value exactly."""
        values, fill = _native(data), data.flat[-1]
        is_fill = equals_sentinel(values, fill)
        extents = [
            int((~is_fill).any(axis=tuple(np.delete(range(data.ndim), at))).sum()) for at in range(data.ndim)
        ]
        if is_fill[tuple(map(slice, extents))].any() or self.settings:
            return None
        found: list[bytearray] = []
        for shape in _volume_shapes(is_fill):
            gaps = is_fill.reshape(shape)
            part_shape = tuple(_longest_part(gaps, axis) for axis in range(3))
            usual = values.flat[0] if not is_fill.flat[0] else 0
            stream = bytearray(self._encode(np.where(gaps, usual, values.reshape(shape)), part_shape))
            header = streams.read_header(stream)
            corners = gaps[np.ix_(*map(streams.part_starts, shape, header.part_shape))].ravel().tolist()
            for (start, _, cells), is_gap in zip(streams.parts(stream, header), corners, strict=True):
                if is_gap:
                    streams.set_constant_part(stream, start, cells, float(fill))
            found.append(stream)
        return min(found, key=len, default=None)

    def _encode(self, values: Array, part_shape: Any) -> bytes:
        imagecodecs, low, high = self._traits.import_library(), float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):  # the library would crash
            how = f"(if it is the fill value, write whole chunks): {_INSTEAD}"
            raise_data_loss(self, values, ~np.isfinite(values), how)
        if max(-low, high) > 1e150:  # its sums would be infinite
            raise_data_loss(
                self, values, np.abs(values) > 1e150, "or any value beyond 1e150: use ZFPY or BitRound"
            )

        def compress(level: float, mode: str) -> bytes:
            # The library crashes on an error of 2**63, so it gets such values in larger units.
            unit = 2.0 ** math.frexp(level)[1] if mode == "pwe" and level > 2.0**48 else 1
            scaled = values if unit == 1 else (values / np.float64(unit)).astype(values.dtype)
            stream = imagecodecs.sperr_encode(scaled, level / unit, mode, chunks=part_shape, numthreads=1)
            return bytes(stream if unit == 1 else streams.multiply_stream(stream, unit))

        if self.max_error is None:
            try:
                return compress(self._settings.get("level", 0), self._settings["mode"])
            except (imagecodecs.SperrError, ValueError) as error:
                raise ConfigError(f"{self!r} cannot encode: {error}", codec=self._display_name) from error
        wrong = np.ones(values.shape, bool)
        for tolerance in _tolerances(values, low, high, self.max_error, has_parts=part_shape is not None):
            stream = compress(tolerance, "pwe")
            decoded = self._decode(stream, values.shape, values.dtype)
            if _is_within(values, decoded, self.max_error):
                return stream
            wrong = ~(absolute_difference(values, decoded) <= self.max_error)
        if self.max_error == _EXACT:
            how = f"exactly, as a mark or a chunk's old value must be: write whole chunks, or {_INSTEAD}"
        else:
            how = f"within {self.max_error} beside this chunk's other values: raise max_error, or use PCodec"
        raise_data_loss(self, values, wrong, how)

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
                f"it holds {header.dtype} of shape {header.shape} where {spec.dtype} of {spec.shape} belongs"
            )
        streams.check_parts(data, header, may_be_cut=self._settings.get("mode") == "bpp")
        return self._decode(data, header.shape, header.dtype).reshape(spec.shape)

    def decode_unaided(self, data: Any) -> Any:
        if "shape" in self._settings:
            return self._decode_with_spec(data, ArraySpec(self._settings["shape"], self._settings["dtype"]))
        return self._decode_with_spec(data, ArraySpec(*streams.read_header(data)[:2]))

    def _decode(self, data: BytesLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        padded = np.zeros(len(data) + _OVERREAD, BYTE)
        padded.data[: len(data)] = data
        # Without a header the library takes the length as it is. With one, it would count that twice.
        stream = padded[streams.SLICE_HEADER_BYTES * (len(shape) == 2) : len(data)]
        options = {"shape": shape, "dtype": dtype, "header": len(shape) == 3, "numthreads": 1}
        result: Array = self._traits.import_library().sperr_decode(stream, **options)
        return result


def _native(data: Array) -> Array:
    return np.require(data, data.dtype.newbyteorder("="), ["C", "A"])


def _stream_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return two or three dimensions. Readers reshape what they decode."""
    lengths = tuple(length for length in shape if length != 1)
    if len(lengths) == 1 and len(shape) > 1 and shape[-1] == 1:
        return (*lengths, 1)
    if len(lengths) > 3:
        return (math.prod(lengths[:-2]), *lengths[-2:])
    return (1,) * (2 - len(lengths)) + lengths


def _part_shape(shape: tuple[int, ...], given: Any) -> tuple[int, ...] | None:
    """Return the parts to cut a volume into, if any. The library keeps positions within one in 16 bits."""
    if len(shape) == 2 or (given is None and max(shape) <= streams.MAX_PART_LENGTH):
        return None
    edges = np.broadcast_to(shape if given is None else given, 3).tolist()
    return tuple(
        edge if n <= streams.MAX_PART_LENGTH else min(edge, _LONGEST_CUT)
        for edge, n in zip(edges, shape, strict=True)
    )


def _tolerances(values: Array, low: float, high: float, bound: float, *, has_parts: bool) -> Iterator[float]:
    """Yield what to ask of the library. It keeps that in float64, and its result is then rounded."""
    rounding = float(np.spacing(values.dtype.type(min(max(-low, high) + bound, 1e38)))) / 2
    rounding = max(rounding, float(np.finfo(values.dtype).eps) * max(-low, high) / 4)
    # Rounding never more than doubles an error, since the value itself is there to round to.
    first = max(bound - rounding * (1.001 if values.itemsize == 4 else 8), bound / 2)
    if bound < rounding:  # less than half the finest step among the values would gain nothing
        first = max(first, float(np.spacing(np.abs(values).min())) / 4)
    # With a finer step its coefficients might not fit 64 bits, and it would crash.
    spread = high - low + max(-low, high) * 2.0**-36
    # It also crashes on a part of two values, if the step is near the last bits of their difference.
    least_share = 2.0**-48 if values.size == 2 or has_parts else 2.0**-52
    finest = max(spread * max(least_share, math.sqrt(values.size) * 2.0**-59), 1e-290)
    yield from dict.fromkeys(max(min(first, 1e150) * share, finest) for share in (1, 0.9, 0.4))


def _is_within(values: Array, decoded: Array, bound: float) -> bool:
    with np.errstate(all="ignore"):
        gaps = values - decoded
    # The difference is rounded, which matters only at the very limit.
    largest = max(-float(gaps.min()), float(gaps.max()))
    return largest * (1 + 2.0**-22) <= bound or bool((absolute_difference(values, decoded) <= bound).all())


def _volume_shapes(gaps: Array) -> list[tuple[int, ...]]:
    """Return the ways to see a chunk as a volume. A thin part is transformed along the first axis only."""
    shape = _stream_shape(gaps.shape)
    if len(shape) == 3:
        return [shape]
    flat = gaps.reshape(-1)
    if not (flat[:-1] > flat[1:]).any():  # all the padding comes last
        return [(gaps.size, 1, 1)] * (gaps.size > 1)
    return [(shape[0], 1, shape[1])]


def _longest_part(gaps: Array, axis: int) -> int:
    """Return the greatest length of parts along an axis that puts a border wherever `gaps` changes."""
    slices = np.moveaxis(gaps, axis, 0).reshape(gaps.shape[axis], -1)
    borders = (np.flatnonzero((slices[1:] != slices[:-1]).any(axis=1)) + 1).tolist()
    if not borders:
        return len(slices) if len(slices) <= streams.MAX_PART_LENGTH else _LONGEST_CUT
    common = math.gcd(*borders)
    edges = (edge for edge in range(min(common, _LONGEST_CUT), 0, -1) if common % edge == 0)
    return next(edge for edge in edges if borders[-1] in streams.part_starts(len(slices), edge))
