"""`BitPack`: a range of each value's bits, end to end, by zarr's extension `packbits`."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE
from codecjar.core.traits import ZARRS
from codecjar.core.value_checks import raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike


class BitPack(ArrayBytesCodec, codec_name="bitpack", stored_as="packbits", readers=ZARRS):
    """Stores only some bits of each value, such as a camera's 12. Stored as `packbits`.

    Exact: a value that needs other bits raises. For signed integers the last bit is the sign. Complex numbers
    count as two floats.

    Attributes:
        padding_encoding: Where to store how many bits fill up the last byte: `"none"`, `"first_byte"` or
            `"last_byte"`.
        first_bit: The lowest bit to store. 0 by default.
        last_bit: The highest. The dtype's own by default.
    """

    padding_encoding: Literal["none", "first_byte", "last_byte"] = "none"
    first_bit: int | None = None
    last_bit: int | None = None

    def __post_init__(self) -> None:
        params.check_choice(self, "padding_encoding", ("none", "first_byte", "last_byte"))
        params.check_integer(self, "first_bit", 0, 63, optional=True)
        params.check_integer(self, "last_bit", self.first_bit or 0, 63, optional=True)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        # The specification's schema has other words than its text.
        params.translate_stored(
            config, "padding_encoding", {"start_byte": "first_byte", "end_byte": "last_byte"}
        )
        for theirs, ours in ("start_bit", "first_bit"), ("end_bit", "last_bit"):
            if theirs in config:
                config[ours] = config.pop(theirs)
        if config.get("padding_encoding", "none") is None:
            del config["padding_encoding"]

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        return {name: value for name, value in super().stored_config(3).items() if value is not None}

    def _bits(self, dtype: np.dtype) -> tuple[int, int, int]:
        """Return the first bit, how many are stored, and how many a component has."""
        width = 1 if dtype.kind == "b" else 8 * _component(dtype).itemsize
        first, last = self.first_bit or 0, width - 1 if self.last_bit is None else self.last_bit
        if not first <= last < width:
            message = f"BitPack has bits 0 to {width - 1} of {dtype} to choose from, not {max(first, last)}"
            raise ConfigError(message, codec=self._display_name)
        return first, last - first + 1, width

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "biufc" or spec.dtype.char in "gG":
            message = f"BitPack needs booleans or numbers, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        self._bits(spec.dtype)

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self._lost(np.full(1, spec.fill_value, spec.dtype)) is not None:
            raise ConfigError(
                f"BitPack cannot store the fill value {spec.fill_value!s} in {self._range(spec.dtype)}: "
                "widen that range",
                codec=self._display_name,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if spec.dtype.kind not in "biufc":
            return
        first, count, width = self._bits(spec.dtype)
        if count == width > 1 and self.padding_encoding != "none":
            message = f"zarrs expects no padding byte when BitPack keeps all of {spec.dtype}: leave that out"
            raise ConfigError(message, codec=self._display_name)
        if spec.dtype.kind == "i" and first + count <= width - 8:
            raise ConfigError(
                f"zarrs would misread negative {spec.dtype} in {self._range(spec.dtype)}: give the array a "
                "narrower or an unsigned dtype",
                codec=self._display_name,
            )

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return spec.nbytes + 1

    def _range(self, dtype: np.dtype) -> str:
        first, count, _ = self._bits(dtype)
        return f"bits {first} to {first + count - 1}"

    def _lost(self, data: Array) -> Array | None:
        """Mark the values that need other bits, if any does."""
        first, count, width = self._bits(data.dtype)
        if count == width or not data.size:
            return None
        bits = _unsigned(data)
        unused = bits.dtype.type((1 << width) - (1 << first + count) + (1 << first) - 1)
        if data.dtype.kind == "i":  # this moves the signed range onto the unsigned one
            bits = bits + bits.dtype.type(1 << first + count - 1)
        if not np.bitwise_or.reduce(bits) & unused:
            return None
        lost: Array = (bits & unused).reshape(data.size, -1).any(axis=1)
        return lost

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        first, count, width = self._bits(data.dtype)
        if (lost := self._lost(data)) is not None:
            raise_data_loss(self, data, lost, f"in {self._range(data.dtype)}: widen that range")
        bits = _unsigned(data)
        if count < width and (first or data.dtype.kind == "i"):
            bits = (bits >> first) & ((1 << count) - 1)
        packed, padding = _packed(bits, count).data, bytes([-bits.size * count % 8])
        where = self.padding_encoding
        return b"".join((padding * (where == "first_byte"), packed, padding * (where == "last_byte")))

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        (first, count, width), component = self._bits(spec.dtype), _component(spec.dtype)
        size, packed = spec.nbytes // component.itemsize, np.frombuffer(data, BYTE)
        length = -(-size * count // 8)
        # zarrs leaves the padding byte out if all bits are kept.
        if self.padding_encoding != "none" and not (count == width > 1 and len(data) == length):
            at_start = self.padding_encoding == "first_byte"
            if len(data) == 0 or packed[0 if at_start else -1] != -size * count % 8:
                raise ValueError("its padding byte is wrong")
            packed = packed[1:] if at_start else packed[:-1]
        if len(packed) != length:
            raise ValueError(f"it holds {len(packed)} bytes where {length} belong")
        bits = _unpacked(packed, count, size, component)
        if spec.dtype.kind == "i" and count < width:
            bits <<= width - count
            signed = bits.view(f"<i{component.itemsize}")
            signed >>= width - count - first
        elif first:
            bits <<= first
        return bits.view(spec.dtype.newbyteorder("<")).reshape(spec.shape)


def _component(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"<u{dtype.itemsize // (2 if dtype.kind == 'c' else 1)}")


def _unsigned(data: Array) -> Array:
    return np.ascontiguousarray(data, data.dtype.newbyteorder("<")).reshape(-1).view(_component(data.dtype))


def _overlaps(count: int) -> Iterator[tuple[int, int, int]]:
    """For the shortest run of values that fills whole bytes, yield each value and byte that share bits.

    The third number says how far into the value that byte begins. It is negative if it begins before it.
    """
    for value in range(8 // math.gcd(count, 8)):
        for byte in range(value * count // 8, ((value + 1) * count + 7) // 8):
            yield value, byte, 8 * byte - value * count


def _packed(bits: Array, count: int) -> Array:
    if count == 1:
        return np.packbits(bits, bitorder="little")
    if count == 8 * bits.itemsize:
        return bits.view(BYTE)
    run = 8 // math.gcd(count, 8)
    values = (np.pad(bits, (0, -bits.size % run)) if bits.size % run else bits).reshape(-1, run)
    packed = np.zeros((len(values), run * count // 8), BYTE)
    for value, byte, shift in _overlaps(count):
        column = values[:, value]
        packed[:, byte] |= (column >> shift if shift >= 0 else column << -shift).astype(BYTE)
    return packed.reshape(-1)[: -(-bits.size * count // 8)]


def _unpacked(packed: Array, count: int, size: int, dtype: np.dtype) -> Array:
    if count == 1:
        return np.unpackbits(packed, count=size, bitorder="little").astype(dtype, copy=False)
    if count == 8 * dtype.itemsize:
        return packed.view(dtype).copy()
    run = 8 // math.gcd(count, 8)
    width = run * count // 8
    rows = (np.pad(packed, (0, -packed.size % width)) if packed.size % width else packed).reshape(-1, width)
    values = np.zeros((len(rows), run), dtype)
    for value, byte, shift in _overlaps(count):
        column = rows[:, byte].astype(dtype)
        values[:, value] |= column << shift if shift >= 0 else column >> -shift
    values &= (1 << count) - 1
    return values.reshape(-1)[:size]
