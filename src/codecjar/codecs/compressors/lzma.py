"""`LZMA`: the compressor of xz."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from codecjar._libraries import import_library
from codecjar.codecs.compressors._streams import decode_streams
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

_XZ, _ALONE, _RAW = 1, 2, 3
_EXTREME = 1 << 31
_PRESETS = (None, *range(10), *range(_EXTREME, _EXTREME + 10))
_DICTIONARY_SIZES = [1 << bits for bits in (18, 20, 21, 22, 22, 23, 23, 24, 25, 26)]
"""By LZMA's preset."""


class LZMA(
    BytesBytesCodec,
    codec_name="lzma",
    stored_as="numcodecs.lzma",
    format_2_id="lzma",
    is_slow=True,
    readers=ZARR_PYTHON,
    needs="lzma",
    encoding_only=("check", "preset", "delta"),  # GDAL stores `delta`, which the stream records too
):
    """LZMA, with the options of Python's `lzma` module. Stored as `numcodecs.lzma`.

    Attributes:
        format: `lzma.FORMAT_XZ` (1), `lzma.FORMAT_ALONE` (2) or `lzma.FORMAT_RAW` (3).
        check: The checksum, such as `lzma.CHECK_CRC32`. -1 means CRC-64 for XZ; the others have none.
        preset: From 0 to 9, perhaps with `lzma.PRESET_EXTREME`. Not together with `filters`.
        filters: A chain of filter dicts. In zarr they need `FORMAT_RAW`, which in turn needs them.
    """

    format: int = _XZ
    check: int = -1
    preset: int | None = None
    filters: Sequence[Mapping[str, int]] | None = None

    def __post_init__(self) -> None:
        params.check_choice(self, "format", (_XZ, _ALONE, _RAW))
        params.check_choice(self, "check", (-1, 0, 1, 4, 10) if self.format == _XZ else (-1, 0))
        if self.preset not in _PRESETS:
            params.raise_invalid(self, "preset", "from 0 to 9, perhaps with lzma.PRESET_EXTREME, or None")
        params.check_choice(self, "preset", _PRESETS)
        if self.filters is not None or self.format == _RAW:
            try:
                import_library("lzma").LZMACompressor(**self.stored_config(3))
            except (TypeError, ValueError, OverflowError, import_library("lzma").LZMAError) as error:
                raise ConfigError(f"{self!r} is not usable: {error}", codec=self._display_name) from error
        self.declare(finds_damage=self.format == _XZ and self.check != 0)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "format", "check", "preset")
        if config.get("format") == 0:  # FORMAT_AUTO can only read, and reads XZ or ALONE as we do
            config["format"] = _XZ
        if config.get("filters") is not None:
            config["preset"] = None

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if len(goal.before) == 1 and isinstance(goal.before[0], BytesBytesCodec):  # too slow to try more
            yield cls(preset=2)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self.filters is not None and self.format != _RAW:
            message = "LZMA: stock zarr reads filters only in the raw format. Pass format=lzma.FORMAT_RAW"
            raise ConfigError(message, codec=self._display_name)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        sizes = [each["dict_size"] for each in self.filters or () if "dict_size" in each]
        dictionary = max(sizes, default=_DICTIONARY_SIZES[(6 if self.preset is None else self.preset) & 0xF])
        used = min(dictionary, spec.nbytes)
        return 2 * dictionary + 11 * used if encoding else used + spec.nbytes

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        result: BytesLike = import_library("lzma").compress(
            data, self.format, self.check, self.preset, self.filters
        )
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        decoder = import_library("lzma").LZMADecompressor
        if self.format == _RAW:
            starts = (b"\x01", *(bytes([byte]) for byte in range(0xE0, 0x100)))  # LZMA2's first control byte
            return decode_streams(data, lambda: decoder(_RAW, filters=self.filters), starts, limit)
        magic = b"\xfd7zXZ\0"
        if data[:6] == magic:
            return decode_streams(data, lambda: decoder(_XZ), magic, limit)
        # Nothing protects this header's dictionary size, and no dictionary need outgrow the output.
        dictionary = min(int.from_bytes(data[1:5], "little"), limit)
        patched = b"".join((data[:1], dictionary.to_bytes(4, "little"), data[5:]))
        return decode_streams(patched, lambda: decoder(_ALONE), bytes(data[:5]), limit)
