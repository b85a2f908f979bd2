"""`LZMA`: the compressor of xz."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.codecs.compressors._streams import decode_streams
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

# These repeat constants of the `lzma` module, which is imported only on use because a Python build may lack
# it.
_FORMAT_AUTO, _FORMAT_XZ, _FORMAT_ALONE, _FORMAT_RAW = 0, 1, 2, 3
_CHECK_DEFAULT, _CHECK_NONE, _CHECK_CRC32, _CHECK_CRC64, _CHECK_SHA256 = -1, 0, 1, 4, 10
_PRESET_DEFAULT = 6
_PRESET_EXTREME = 1 << 31

_XZ_MAGIC = b"\xfd7zXZ\0"
_RAW_FIRST_BYTES = (b"\x01", *(bytes([byte]) for byte in range(0xE0, 0x100)))
"""A raw stream has no magic number, but LZMA2 always begins with one of these control bytes."""
_PRESETS = (None, *range(10), *range(_PRESET_EXTREME, _PRESET_EXTREME + 10))
_DICTIONARY_SIZES = [1 << bits for bits in (18, 20, 21, 22, 22, 23, 23, 24, 25, 26)]
"""The size of LZMA's dictionary in bytes, for each preset from 0 to 9."""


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
    """Lossless LZMA compression, as in xz, with the options of Python's `lzma` module.

    It is slow, especially to write, so use it only where it proves smaller than `Zstd`.

    It is stored as `numcodecs.lzma`, which zarr-python reads without codecjar.

    Attributes:
        format: `lzma.FORMAT_XZ` (1), `lzma.FORMAT_ALONE` (2) or `lzma.FORMAT_RAW` (3).
        check: The checksum, such as `lzma.CHECK_CRC32`. Only the XZ format has a checksum, and there the
            default of -1 means CRC-64.
        preset: From 0 to 9, optionally combined with `lzma.PRESET_EXTREME`. `None` means 6. It cannot be
            given together with `filters`.
        filters: A filter chain, as a list of dicts. `FORMAT_RAW` requires it. In a zarr array, it is allowed
            only with `FORMAT_RAW`.

    Raises:
        ConfigError: An argument is invalid, or the arguments conflict.
        CorruptDataError: On reading, a chunk cannot be decompressed.
    """

    format: int = _FORMAT_XZ
    check: int = -1
    preset: int | None = None
    filters: Sequence[Mapping[str, int]] | None = None

    def __post_init__(self) -> None:
        params.check_choice(self, "format", (_FORMAT_XZ, _FORMAT_ALONE, _FORMAT_RAW))
        checks = [_CHECK_DEFAULT, _CHECK_NONE]
        if self.format == _FORMAT_XZ:
            checks += [_CHECK_CRC32, _CHECK_CRC64, _CHECK_SHA256]
        params.check_choice(self, "check", checks)
        if self.preset not in _PRESETS:
            params.raise_invalid(self, "preset", "from 0 to 9, perhaps with lzma.PRESET_EXTREME, or None")
        params.check_choice(self, "preset", _PRESETS)
        if self.filters is not None or self.format == _FORMAT_RAW:
            try:  # let `lzma` validate the filter chain
                import_library("lzma").LZMACompressor(**self.stored_config(3))
            except (TypeError, ValueError, OverflowError, import_library("lzma").LZMAError) as error:
                raise ConfigError(f"{self!r} is not usable: {error}", codec=self._display_name) from error
        self.declare(finds_damage=self.format == _FORMAT_XZ and self.check != _CHECK_NONE)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.parse_numbers(config, "format", "check", "preset")
        if config.get("format") == _FORMAT_AUTO:
            # `FORMAT_AUTO` cannot write. It reads both XZ and ALONE, as `decode_chunk` does anyway.
            config["format"] = _FORMAT_XZ
        if config.get("filters") is not None:
            config["preset"] = None

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        # LZMA is too slow to try in every position, so it is tried only after a lone bytes codec (Shuffle).
        if len(goal.before) == 1 and isinstance(goal.before[0], BytesBytesCodec):
            yield cls(preset=2)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self.filters is not None and self.format != _FORMAT_RAW:
            message = (
                "LZMA has filters, which zarr without codecjar reads only in the raw format: "
                "pass format=lzma.FORMAT_RAW"
            )
            raise ConfigError(message, codec=self._display_name)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        custom_sizes = [options["dict_size"] for options in self.filters or () if "dict_size" in options]
        level = _PRESET_DEFAULT if self.preset is None else self.preset & ~_PRESET_EXTREME
        dictionary_bytes = max(custom_sizes, default=_DICTIONARY_SIZES[level])
        used_bytes = min(dictionary_bytes, spec.nbytes)
        return 2 * dictionary_bytes + 11 * used_bytes if encoding else used_bytes + spec.nbytes

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        result: BytesLike = import_library("lzma").compress(
            data, self.format, self.check, self.preset, self.filters
        )
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        decoder = import_library("lzma").LZMADecompressor
        if self.format == _FORMAT_RAW:
            return decode_streams(
                data, lambda: decoder(_FORMAT_RAW, filters=self.filters), _RAW_FIRST_BYTES, limit
            )
        if data[:6] == _XZ_MAGIC:
            return decode_streams(data, lambda: decoder(_FORMAT_XZ), _XZ_MAGIC, limit)
        # In the ALONE format, bytes 1 to 4 give the dictionary's size, and no checksum protects them. Cap the
        # size so that damage cannot cause a huge allocation: a dictionary need not be larger than the output.
        dictionary_bytes = min(int.from_bytes(data[1:5], "little"), limit)
        patched = b"".join((data[:1], dictionary_bytes.to_bytes(4, "little"), data[5:]))
        return decode_streams(patched, lambda: decoder(_FORMAT_ALONE), bytes(data[:5]), limit)
