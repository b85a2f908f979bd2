"""`JpegXL`: lossless JPEG XL, for images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from codecjar._types import JSONObject
from codecjar.codecs.filters.fixed_scale_offset import FixedScaleOffset
from codecjar.codecs.filters.scale_offset import pack_into_unsigned
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, conform_to_spec
from codecjar.core.codec import Codec
from codecjar.core.traits import IMAGECODECS, IMAGECODECS_LIBRARY, Goal
from codecjar.core.value_checks import difference_mask, has_same_bits, integer_range, raise_data_loss
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike

_DECODING_SETTINGS = "index", "keeporientation"
_IMAGECODECS_DEFAULT_EFFORT = 5
_MAX_CHANNELS = 4
_EFFORT_FOR_SIGNED = 5
_EFFORT_FOR_FLOATS = 6


class JpegXL(
    ArrayBytesCodec,
    codec_name="jpegxl",
    stored_as="imagecodecs_jpegxl",
    format_2_id="imagecodecs_jpegxl",
    readers=IMAGECODECS,
    needs=IMAGECODECS_LIBRARY,
    extra="imagecodecs",
    is_slow=True,
):
    """Lossless JPEG XL compression, which is usually the smallest choice for images.

    It takes uint8 and uint16. It also takes float16 and float32, as long as the library keeps every bit. Axes
    of length 1 are ignored. A last axis of up to four elements is taken as the colour channels, the two axes
    before that as the image, and any others as a stack of images.

    It is stored as `imagecodecs_jpegxl`, which zarr-python reads with imagecodecs. codecjar needs that
    library too: install `codecjar[imagecodecs]`.

    Attributes:
        effort: From 1 to 10. Above 3, encoding is far slower, and decoding is several times slower.
        settings: Further options of imagecodecs' own codec, as found in an array from another writer. If
            these select lossy compression, there is no error bound.

    Raises:
        ConfigError: `effort` is out of range, or the dtype or the `settings` are not supported.
        DataLossError: On writing, the library would not keep a value exactly.
        MissingDependencyError: imagecodecs is not installed.
        CorruptDataError: On reading, a chunk cannot be decoded.
    """

    effort: int = 3
    _: KW_ONLY
    settings: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        params.check_integer(self, "effort", 1, 10)
        params.check_settings(self)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.gather_settings(config, own=("effort",), dropped=("numthreads", "squeeze"))
        config.setdefault("effort", _IMAGECODECS_DEFAULT_EFFORT)
        params.clamp_stored(config, "effort", 1, 10)
        settings = config["settings"]
        if not _is_lossy(settings):
            for name in "lossless", "level", "distance":
                settings.pop(name, None)

    @classmethod
    def load_libraries(cls) -> None:
        # imagecodecs imports each of its codecs on the first lookup, which `hasattr` triggers.
        hasattr(cls._traits.import_library(), "jpegxl_decode")

    def stored_config(self, zarr_format: int) -> JSONObject:
        lossless = {} if _is_lossy(self.settings) else {"lossless": True}
        return {"effort": self.effort, **params.thaw(self.settings or {}), **lossless}

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Sequence[Codec]]:
        dtype = goal.spec.dtype
        if goal.before or sum(length > 1 for length in goal.spec.shape) < 2:
            return
        if dtype.kind == "u":
            yield [cls()]
        elif dtype.kind == "i" and dtype.itemsize <= 2:
            # Shifting the dtype's whole range is exact for any value, and costs the image codec nothing.
            shift = FixedScaleOffset(integer_range(dtype)[0], 1, astype=f"u{dtype.itemsize}")
            yield [shift, cls(_EFFORT_FOR_SIGNED)]
        elif dtype.kind == "f" and goal.max_error and (filters := pack_into_unsigned(goal)):
            yield [*filters, cls(_EFFORT_FOR_FLOATS)]

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.char not in "BHef":
            message = f"JpegXL needs uint8, uint16, float16 or float32, not {spec.dtype}: use PCodec or Zstd"
            raise ConfigError(message, codec=self._display_name)
        if "index" in (self.settings or {}):
            message = "JpegXL with an index reads one image of several, so it cannot write: convert the array"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        return math.inf if _is_lossy(self.settings) else 0

    def lossless_twin(self) -> Self:
        return type(self)(self.effort)

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return 4 * spec.nbytes + 16 * spec.size + (1 << 20)  # every image of a stack has its own tables

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (42 if encoding else 10) * spec.size

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if data.size == 0:  # JPEG XL has no empty image
            return b""
        imagecodecs = self._traits.import_library()
        options = self.stored_config(3)
        options.pop("keeporientation", None)
        values = np.require(data, data.dtype.newbyteorder("="), ["C", "A"])
        image = values.reshape(_image_shape(data.shape, planar=bool(options.get("planar"))))
        try:
            stream: BytesLike = imagecodecs.jpegxl_encode(image, **options, numthreads=1)
        except (TypeError, NotImplementedError, ValueError) as error:
            raise ConfigError(
                f"{self!r} cannot take a chunk of {spec}: {error}", codec=self._display_name
            ) from error
        except imagecodecs.JpegxlError as error:
            message = f"JpegXL cannot store these {data.dtype} ({error}): use PCodec or Zstd"
            raise DataLossError(message, codec=self._display_name) from error
        if self.settings or data.dtype.kind == "f":
            return self._verify(stream, values, spec)
        return stream

    def _verify(self, stream: BytesLike, values: Array, spec: ArraySpec) -> BytesLike:
        """Decode `stream` to check it, and return the stream to store.

        A lossless stream must give every bit back, or this raises. A lossy stream is replaced by a lossless
        one if it would change NaN, an infinity or the fill value.
        """
        decoded = self.decode_chunk(stream, spec, limit=spec.nbytes)
        if _is_lossy(self.settings):
            is_special = ~np.isfinite(values) | ~np.isfinite(decoded)
            if spec.fill_value:
                is_special |= values == spec.fill_value
            changes_special_value = (is_special & difference_mask(values, decoded)).any()
            return self.lossless_twin().encode_chunk(values, spec) if changes_special_value else stream
        if not has_same_bits(values, decoded):
            bits = f"u{values.itemsize}"
            raise_data_loss(
                self, values, values.view(bits) != decoded.view(bits), "exactly: use PCodec or Zstd"
            )
        return stream

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        if spec.size == 0 and len(data) == 0:
            return np.empty(spec.shape, spec.dtype)
        if len(data) == 0:
            raise ValueError("it is empty")
        # Given a flat buffer, imagecodecs takes the shape from the stream, and refuses an image that does not
        # fit. So a damaged header cannot make it allocate a huge output.
        can_use_out = out is not None and out.flags.c_contiguous and out.dtype.isnative
        memory = np.ndarray(spec.nbytes, BYTE, out) if can_use_out else np.empty(spec.nbytes, BYTE)
        result = conform_to_spec(
            self._decode(data, memory.data), ArraySpec(spec.shape, spec.dtype.newbyteorder("="))
        )
        return out if out is not None and can_use_out and np.may_share_memory(out, result) else result

    def decode_unaided(self, data: BytesLike) -> Array:
        return self._decode(data, None)

    def _decode(self, data: BytesLike, out: memoryview | None) -> Array:
        options = {name: value for name, value in (self.settings or {}).items() if name in _DECODING_SETTINGS}
        image: Array = self._traits.import_library().jpegxl_decode(data, **options, numthreads=1, out=out)
        return image


def _is_lossy(settings: Mapping[str, Any] | None) -> bool:
    """Return whether imagecodecs compresses lossily with these settings.

    Three settings can decide that. `lossless` overrides `level`, which in turn overrides `distance`.
    """
    if not settings:
        return False
    if "lossless" in settings:
        return not settings["lossless"]
    if "level" in settings:
        return bool(settings["level"] <= 100)
    return "distance" in settings


def _image_shape(shape: tuple[int, ...], *, planar: bool) -> tuple[int, ...]:
    """Return the shape of an image, or of a stack of images, that has the chunk's elements.

    `planar` says that the channels come before the rows. Readers reshape what they decode.
    """
    lengths = tuple(length for length in shape if length != 1)
    min_ndim = 3 if planar else 2
    lengths = (1,) * (min_ndim - len(lengths)) + lengths
    image_ndim = 3 if planar or lengths[-1] <= _MAX_CHANNELS else 2
    if len(lengths) <= image_ndim:
        return lengths
    return (math.prod(lengths[:-image_ndim]), *lengths[-image_ndim:])
