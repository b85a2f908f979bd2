"""`BZ2` and `LZMA`, on the standard library's streaming decoders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from codecjar._libraries import library
from codecjar.codecs import params
from codecjar.codecs.chunks import TooLarge
from codecjar.codecs.hdf5_plugins import hdf5plugin_with
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.codecs.traits import ZARR_PYTHON, Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

_XZ, _ALONE, _RAW = 1, 2, 3
_EXTREME = 1 << 31
_PRESETS = (None, *range(10), *range(_EXTREME, _EXTREME + 10))
_DICTIONARY_SIZES = [1 << bits for bits in (18, 20, 21, 22, 22, 23, 23, 24, 25, 26)]
"""By LZMA's preset."""


class BZ2(
    BytesBytesCodec,
    codec_name="bz2",
    stored_as="numcodecs.bz2",
    format_2_id="bz2",
    is_slow=True,
    readers=ZARR_PYTHON,
    needs="bz2",
    encoding_only=("level",),
    finds_damage=True,
    hdf5_argument="compression",
):
    """bzip2, which carries a CRC-32. Stored as `numcodecs.bz2`.

    Attributes:
        level: From 1 to 9.
    """

    level: int = 1

    def __post_init__(self) -> None:
        params.integer(self, "level", 1, 9)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp(config, "level", 1, 9)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before:
            yield cls(9)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (self.level << 20) + spec.nbytes

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        return dict(hdf5plugin_with("bzip2").BZip2(blocksize=self.level))

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        return cls(level) if name == "bzip2" else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        result: BytesLike = library("bz2").compress(data, self.level)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        return _decode_streams(data, library("bz2").BZ2Decompressor, b"BZh", limit)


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
        params.choice(self, "format", (_XZ, _ALONE, _RAW))
        params.choice(self, "check", (-1, 0, 1, 4, 10) if self.format == _XZ else (-1, 0))
        if self.preset not in _PRESETS:
            params.refuse(self, "preset", "from 0 to 9, perhaps with lzma.PRESET_EXTREME, or None")
        params.choice(self, "preset", _PRESETS)
        if self.filters is not None or self.format == _RAW:
            try:
                library("lzma").LZMACompressor(**self.stored_config(3))
            except (TypeError, ValueError, OverflowError, library("lzma").LZMAError) as error:
                raise ConfigError(f"{self!r} is not usable: {error}", codec=self._title) from error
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
            raise ConfigError(message, codec=self._title)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        sizes = [each["dict_size"] for each in self.filters or () if "dict_size" in each]
        dictionary = max(sizes, default=_DICTIONARY_SIZES[(6 if self.preset is None else self.preset) & 0xF])
        used = min(dictionary, spec.nbytes)
        return 2 * dictionary + 11 * used if encoding else used + spec.nbytes

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        result: BytesLike = library("lzma").compress(data, self.format, self.check, self.preset, self.filters)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        decoder = library("lzma").LZMADecompressor
        if self.format == _RAW:
            starts = (b"\x01", *(bytes([byte]) for byte in range(0xE0, 0x100)))  # LZMA2's first control byte
            return _decode_streams(data, lambda: decoder(_RAW, filters=self.filters), starts, limit)
        magic = b"\xfd7zXZ\0"
        if data[:6] == magic:
            return _decode_streams(data, lambda: decoder(_XZ), magic, limit)
        # Nothing protects this header's dictionary size, and no dictionary need outgrow the output.
        dictionary = min(int.from_bytes(data[1:5], "little"), limit)
        patched = b"".join((data[:1], dictionary.to_bytes(4, "little"), data[5:]))
        return _decode_streams(patched, lambda: decoder(_ALONE), bytes(data[:5]), limit)


def _decode_streams(
    data: BytesLike, new_decoder: Callable[[], Any], magic: bytes | tuple[bytes, ...], limit: int
) -> BytesLike:
    """Decode streams that follow one another, perhaps with zeros between. Ignore what trails them."""
    pieces = []
    while True:
        decoder = new_decoder()
        pieces.append(decoder.decompress(data, limit + 1))
        limit -= len(pieces[-1])
        if limit < 0:
            raise TooLarge
        if not decoder.eof:
            raise ValueError("the stream is cut short")
        data = rest = decoder.unused_data.lstrip(b"\0")
        if not rest.startswith(magic):
            return b"".join(pieces)
