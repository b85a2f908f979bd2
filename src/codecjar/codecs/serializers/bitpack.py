"""`BitPack`: stores only some bits of each value, as the zarr extension `packbits` specifies.

The bits of consecutive values are stored end to end, least significant bit first. A *component* is a real
value, or one half of a complex value. In this module, `stored_bits` is the number of bits that are stored
for each component, and `width` is the number that it has in memory.
"""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from codecjar._types import JSONObject
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE
from codecjar.core.traits import ZARRS
from codecjar.core.value_checks import raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike


class BitPack(ArrayBytesCodec, codec_name="bitpack", stored_as="packbits", readers=ZARRS):
    """Stores only a range of each value's bits, such as the 12 bits that a camera writes into uint16.

    It is lossless: a value that needs any other bit raises. For signed integers, `last_bit` is the sign. A
    complex number counts as two floats, and a boolean takes one bit.

    It is stored as the format 3 extension `packbits`, which zarrs reads. numcodecs' filter of that name is a
    different codec, `PackBits`.

    Attributes:
        padding_encoding: Where to store the number of padding bits that fill the last byte: `"none"`,
            `"first_byte"` or `"last_byte"`.
        first_bit: The lowest bit to store. By default it is 0.
        last_bit: The highest bit to store. By default it is the highest bit of the dtype.

    Raises:
        ConfigError: The dtype is not supported or lacks these bits, the fill value needs other bits, or zarrs
            would misread the array.
        DataLossError: On writing, a value needs bits outside the range.
        CorruptDataError: On reading, a chunk has the wrong length or the wrong padding byte.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> len(cj.Pipeline([cj.BitPack(last_bit=11)]).encode(np.arange(100, dtype="uint16")))
        150
    """

    padding_encoding: Literal["none", "first_byte", "last_byte"] = "none"
    first_bit: int | None = None
    last_bit: int | None = None

    def __post_init__(self) -> None:
        params.check_choice(self, "padding_encoding", ("none", "first_byte", "last_byte"))
        params.check_integer(self, "first_bit", 0, 63, optional=True)
        params.check_integer(self, "last_bit", self.first_bit or 0, 63, optional=True)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        # The specification's schema uses different names from its text, so accept both.
        params.translate_stored(
            config, "padding_encoding", {"start_byte": "first_byte", "end_byte": "last_byte"}
        )
        for alias, name in ("start_bit", "first_bit"), ("end_bit", "last_bit"):
            if alias in config:
                config[name] = config.pop(alias)
        if config.get("padding_encoding", "none") is None:
            del config["padding_encoding"]

    def stored_config(self, zarr_format: int) -> JSONObject:
        return {name: value for name, value in super().stored_config(3).items() if value is not None}

    def _bit_range(self, dtype: np.dtype) -> tuple[int, int, int]:
        """Return the lowest stored bit, the number of stored bits, and the width of a component in bits."""
        width = 1 if dtype.kind == "b" else 8 * _component_dtype(dtype).itemsize
        first = self.first_bit or 0
        last = width - 1 if self.last_bit is None else self.last_bit
        if not first <= last < width:
            message = f"BitPack has bits 0 to {width - 1} of {dtype} to choose from, not {max(first, last)}"
            raise ConfigError(message, codec=self._display_name)
        return first, last - first + 1, width

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "biufc" or spec.dtype.char in "gG":  # "gG": the long doubles
            message = f"BitPack needs booleans or numbers, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        self._bit_range(spec.dtype)

    def check_fill_value(self, spec: ArraySpec) -> None:
        if (
            spec.fill_value is not None
            and self._lost_mask(np.full(1, spec.fill_value, spec.dtype)) is not None
        ):
            raise ConfigError(
                f"BitPack cannot store the fill value {spec.fill_value!s} in "
                f"{self._describe_range(spec.dtype)}: widen that range",
                codec=self._display_name,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if spec.dtype.kind not in "biufc":
            return
        first, stored_bits, width = self._bit_range(spec.dtype)
        if _is_byte_copy(stored_bits, width) and self.padding_encoding != "none":
            message = (
                f"zarrs expects no padding byte when BitPack keeps all of {spec.dtype}: "
                "leave out padding_encoding"
            )
            raise ConfigError(message, codec=self._display_name)
        # zarrs restores negative values correctly only if the stored sign bit lies in the highest byte.
        if spec.dtype.kind == "i" and first + stored_bits <= width - 8:
            raise ConfigError(
                f"zarrs would misread negative {spec.dtype} in {self._describe_range(spec.dtype)}: "
                "give the array a narrower or an unsigned dtype",
                codec=self._display_name,
            )

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return spec.nbytes + 1

    def _describe_range(self, dtype: np.dtype) -> str:
        first, stored_bits, _ = self._bit_range(dtype)
        return f"bits {first} to {first + stored_bits - 1}"

    def _lost_mask(self, data: Array) -> Array | None:
        """Return a flat mask of the values that need bits outside the range, or `None` if no value does."""
        first, stored_bits, width = self._bit_range(data.dtype)
        if stored_bits == width or not data.size:
            return None
        bits = _as_unsigned(data)
        bits_above = (1 << width) - (1 << (first + stored_bits))
        bits_below = (1 << first) - 1
        unused = bits.dtype.type(bits_above | bits_below)
        if data.dtype.kind == "i":
            # Adding half the range makes every value that fits non-negative, so its upper bits become zero.
            bits = bits + bits.dtype.type(1 << (first + stored_bits - 1))
        if not np.bitwise_or.reduce(bits) & unused:
            return None
        lost: Array = (bits & unused).reshape(data.size, -1).any(axis=1)
        return lost

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        first, stored_bits, width = self._bit_range(data.dtype)
        if (lost := self._lost_mask(data)) is not None:
            raise_data_loss(self, data, lost, f"in {self._describe_range(data.dtype)}: widen that range")
        bits = _as_unsigned(data)
        if stored_bits < width and (first or data.dtype.kind == "i"):
            bits = (bits >> first) & ((1 << stored_bits) - 1)
        packed = _pack(bits, stored_bits).data
        if self.padding_encoding == "none":
            return bytes(packed)
        padding = bytes([_count_padding_bits(bits.size * stored_bits)])
        return b"".join((padding, packed) if self.padding_encoding == "first_byte" else (packed, padding))

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        first, stored_bits, width = self._bit_range(spec.dtype)
        component = _component_dtype(spec.dtype)
        component_count = spec.nbytes // component.itemsize
        packed = np.frombuffer(data, BYTE)
        total_bits = component_count * stored_bits
        packed_bytes = (total_bits + 7) // 8
        # zarrs leaves the padding byte out if all bits are kept.
        is_padding_omitted = len(data) == packed_bytes and _is_byte_copy(stored_bits, width)
        if self.padding_encoding != "none" and not is_padding_omitted:
            at_start = self.padding_encoding == "first_byte"
            if len(data) == 0 or packed[0 if at_start else -1] != _count_padding_bits(total_bits):
                raise ValueError("its padding byte is wrong")
            packed = packed[1:] if at_start else packed[:-1]
        if len(packed) != packed_bytes:
            raise ValueError(f"it holds {len(packed)} bytes instead of {packed_bytes}")
        bits = _unpack(packed, stored_bits, component_count, component)
        if spec.dtype.kind == "i" and stored_bits < width:
            # Move the sign to the top bit, so that the arithmetic shift back extends it.
            bits <<= width - stored_bits
            signed = bits.view(f"<i{component.itemsize}")
            signed >>= width - stored_bits - first
        elif first:
            bits <<= first
        return bits.view(spec.dtype.newbyteorder("<")).reshape(spec.shape)


def _is_byte_copy(stored_bits: int, width: int) -> bool:
    """Return whether packing leaves the bytes as they are. It never does for booleans, whose width is 1."""
    return stored_bits == width and width > 1


def _count_padding_bits(total_bits: int) -> int:
    """Return the number of bits that are needed to fill the last byte."""
    return -total_bits % 8


def _component_dtype(dtype: np.dtype) -> np.dtype:
    """Return the little-endian unsigned dtype that is as wide as one component of `dtype`."""
    return np.dtype(f"<u{dtype.itemsize // (2 if dtype.kind == 'c' else 1)}")


def _as_unsigned(data: Array) -> Array:
    """Return the bits of each component, as a flat array of unsigned integers."""
    return (
        np.ascontiguousarray(data, data.dtype.newbyteorder("<"))
        .reshape(-1)
        .view(_component_dtype(data.dtype))
    )


def _overlaps(stored_bits: int) -> Iterator[tuple[int, int, int]]:
    """Describe how one group of values maps onto bytes.

    A group is the fewest values of `stored_bits` bits that fill a whole number of bytes.

    Yields:
        For each value and byte that share bits: the value's index in the group, the byte's index in the
        group, and the bit of the value at which the byte begins. That is negative if the byte begins before
        the value.
    """
    for value_index in range(8 // math.gcd(stored_bits, 8)):
        start_bit = value_index * stored_bits
        for byte_index in range(start_bit // 8, (start_bit + stored_bits + 7) // 8):
            yield value_index, byte_index, 8 * byte_index - start_bit


def _pack(bits: Array, stored_bits: int) -> Array:
    """Return the low `stored_bits` bits of each value, packed into bytes. All higher bits must be zero."""
    if stored_bits == 1:
        return np.packbits(bits, bitorder="little")
    if stored_bits == 8 * bits.itemsize:
        return bits.view(BYTE)
    group_size = 8 // math.gcd(stored_bits, 8)
    padded = np.pad(bits, (0, -bits.size % group_size)) if bits.size % group_size else bits
    values = padded.reshape(-1, group_size)
    packed = np.zeros((len(values), group_size * stored_bits // 8), BYTE)
    for value_index, byte_index, shift in _overlaps(stored_bits):
        column = values[:, value_index]
        packed[:, byte_index] |= (column >> shift if shift >= 0 else column << -shift).astype(BYTE)
    return packed.reshape(-1)[: (bits.size * stored_bits + 7) // 8]


def _unpack(packed: Array, stored_bits: int, size: int, dtype: np.dtype) -> Array:
    """Undo `_pack`, and return a new array of `size` values of the unsigned `dtype`."""
    if stored_bits == 1:
        return np.unpackbits(packed, count=size, bitorder="little").astype(dtype, copy=False)
    if stored_bits == 8 * dtype.itemsize:
        return packed.view(dtype).copy()
    group_size = 8 // math.gcd(stored_bits, 8)
    group_bytes = group_size * stored_bits // 8
    if packed.size % group_bytes:
        packed = np.pad(packed, (0, -packed.size % group_bytes))
    rows = packed.reshape(-1, group_bytes)
    values = np.zeros((len(rows), group_size), dtype)
    for value_index, byte_index, shift in _overlaps(stored_bits):
        column = rows[:, byte_index].astype(dtype)
        values[:, value_index] |= column << shift if shift >= 0 else column >> -shift
    values &= (1 << stored_bits) - 1
    return values.reshape(-1)[:size]
