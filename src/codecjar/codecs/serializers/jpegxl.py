"""`JpegXL`: lossless JPEG XL, for images."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, conform_to_spec
from codecjar.core.traits import IMAGECODECS, IMAGECODECS_LIBRARY, Goal
from codecjar.core.value_checks import difference_mask, has_same_bits, raise_data_loss
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike

_FOR_DECODING = "index", "keeporientation"
_LIBRARYS_EFFORT = 5
_MOST_CHANNELS = 4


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
    """Lossless JPEG XL, usually the smallest choice for images. Stored as `imagecodecs_jpegxl`.

    Takes uint8 and uint16, and float16 and float32 where the library keeps every bit. A last axis of up to
    four is taken for colours, the two before it for the image, and any others for a stack of images.
    Needs the extra `imagecodecs`.

    Attributes:
        effort: From 1 to 10. Beyond 3, encoding is far slower, and decoding several times.
        settings: What else another writer gave imagecodecs' own codec. If that is lossy, there is no bound.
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
        config.setdefault("effort", _LIBRARYS_EFFORT)
        params.clamp_stored(config, "effort", 1, 10)
        if not _is_lossy(settings := config["settings"]):
            for name in "lossless", "level", "distance":
                settings.pop(name, None)

    @classmethod
    def load_libraries(cls) -> None:
        hasattr(cls._traits.import_library(), "jpegxl_decode")  # it imports each coder on first use

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        lossless = {} if _is_lossy(self.settings) else {"lossless": True}
        return {"effort": self.effort, **params.thaw(self.settings or {}), **lossless}

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        dtype = goal.spec.dtype
        if not goal.before and dtype.kind == "u" and sum(length > 1 for length in goal.spec.shape) > 1:
            yield cls()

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
        if data.size == 0:  # there is no such image
            return b""
        imagecodecs, options = self._traits.import_library(), self.stored_config(3)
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
            return self._checked(stream, values, spec)
        return stream

    def _checked(self, stream: BytesLike, values: Array, spec: ArraySpec) -> BytesLike:
        decoded = self.decode_chunk(stream, spec, limit=spec.nbytes)
        if _is_lossy(self.settings):
            special = ~np.isfinite(values) | ~np.isfinite(decoded)
            if spec.fill_value:
                special |= values == spec.fill_value
            is_spoilt = (special & difference_mask(values, decoded)).any()
            return self.lossless_twin().encode_chunk(values, spec) if is_spoilt else stream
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
        # Given plain memory, the library takes the shape from the stream, and refuses one that is too large.
        is_usable = out is not None and out.flags.c_contiguous and out.dtype.isnative
        memory = np.ndarray(spec.nbytes, BYTE, out) if is_usable else np.empty(spec.nbytes, BYTE)
        result = conform_to_spec(
            self._decode(data, memory.data), ArraySpec(spec.shape, spec.dtype.newbyteorder("="))
        )
        return out if out is not None and is_usable and np.may_share_memory(out, result) else result

    def decode_unaided(self, data: Any) -> Array:
        return self._decode(data, None)

    def _decode(self, data: BytesLike, out: memoryview | None) -> Array:
        options = {name: value for name, value in (self.settings or {}).items() if name in _FOR_DECODING}
        image: Array = self._traits.import_library().jpegxl_decode(data, **options, numthreads=1, out=out)
        return image


def _is_lossy(settings: Mapping[str, Any] | None) -> bool:
    """Say what imagecodecs makes of its three ways to ask for a quality."""
    given = settings or {}
    if "lossless" in given:
        return not given["lossless"]
    return bool(given["level"] <= 100 if "level" in given else "distance" in given)


def _image_shape(shape: tuple[int, ...], *, planar: bool) -> tuple[int, ...]:
    """Return a shape that the library takes. Readers reshape what they decode."""
    lengths = tuple(length for length in shape if length != 1)
    lengths = (1,) * (2 + planar - len(lengths)) + lengths
    kept = 3 if planar or lengths[-1] <= _MOST_CHANNELS else 2
    return lengths if len(lengths) <= kept else (math.prod(lengths[:-kept]), *lengths[-kept:])
