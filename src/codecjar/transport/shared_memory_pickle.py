"""Pickling that puts a large value into a segment of shared memory, so that little goes through the pipe.

A value is pickled with protocol 5, which can keep large buffers *out of band*, outside the pickle stream.
The *parts* of a pickled value are those buffers in their order, and then the stream. The parts are written
to one segment (see `segments`), and the *message* that goes through the pipe says only where they are.
"""

import copyreg
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Literal, TypeAlias

import numpy as np

from codecjar.errors import ConfigError
from codecjar.spec import Array
from codecjar.transport import memory_mapping
from codecjar.transport.segments import SegmentAddress, open_segment

_MIN_OUT_OF_BAND_BYTES = 1 << 16
"""A smaller buffer stays in the pickle stream."""
_MIN_SEGMENT_BYTES = 384 << 10
"""A smaller value is quicker through the pipe."""
_PART_ALIGNMENT = 64
"""Each part starts at a multiple of this many bytes, so that mapped arrays are aligned for any dtype."""

# The types whose size `is_small_message` can estimate.
_ARRAY_TYPES = {np.ndarray, np.ma.MaskedArray}
_CONTAINER_TYPES = {tuple, list, dict}
_SMALL_TYPES = {
    type(None),
    bool,
    int,
    float,
    complex,
    slice,
    range,
    type,
    FunctionType,
    np.ufunc,
    type(np.sum),  # Most of NumPy's functions are instances of a class of its own.
}
_MAX_INSPECTED_VALUES = 64
"""`is_small_message` gives up when the containers hold more than about this many values."""

_Reduced: TypeAlias = str | tuple[Any, ...]
"""The result of `__reduce__`."""

SharedMemoryPickle: TypeAlias = bytes | tuple[SegmentAddress, list[int]] | list[bytes]
"""A message, in one of three forms:

- `bytes`: a small, ordinary pickle.
- A tuple: the address of the segment that holds the parts, and the size of each part in bytes.
- A list: the parts themselves, if they are too small to be worth a segment, or no segment had room.
"""


def is_small_message(values: list[Any]) -> bool:
    """Return whether a quick inspection shows that these values can go through the pipe as they are.

    That spares a small call from being pickled twice. Values of unknown types give `False`. The list is
    extended with the contents of the containers in it, so that the loop visits those too.
    """
    nbytes = 0
    for value in values:
        kind = type(value)
        # The pipe's pickling would change an array's byte order to the native one. From Python 3.14 it uses
        # protocol 5, under which a read-only array would arrive read-only.
        if (
            kind in _ARRAY_TYPES
            and not value.dtype.hasobject
            and value.dtype.isnative
            and value.flags.writeable
        ):
            nbytes += value.nbytes
        elif kind is str or kind is bytes:
            nbytes += len(value)
        elif kind in _CONTAINER_TYPES and len(values) + len(value) <= _MAX_INSPECTED_VALUES:
            values += value
            if kind is dict:
                values += value.values()
        elif kind is partial and len(values) < _MAX_INSPECTED_VALUES:  # `Executor.map` submits a partial.
            values += value.func, value.args, value.keywords
        elif kind not in _SMALL_TYPES and not isinstance(value, np.number):
            return False
    return nbytes < _MIN_SEGMENT_BYTES


class SharedMemoryPickler:
    """Pickles one value as multiprocessing would, but without copying its large buffers.

    The constructor pickles the value, and `to_message` then copies the parts to where they are to go.

    Args:
        value: The value to pickle.
        reducers: Functions to use in place of `__reduce__` for objects of exactly these types.
    """

    __slots__ = "_arrays_by_placeholder", "_out_of_band", "_stream", "write"

    def __init__(self, value: object, reducers: Mapping[type, Callable[..., _Reduced]] | None = None) -> None:
        self._stream: list[bytes] = []
        self._out_of_band: list[Array] = []
        # The key is the placeholder's `id`. The value holds the placeholder too, so that the id stays unique.
        self._arrays_by_placeholder: dict[int, tuple[pickle.PickleBuffer, Array]] = {}
        # This object is the pickler's file. Large bytes objects are passed to `write` without being copied.
        self.write = self._stream.append
        pickler = pickle.Pickler(self, protocol=5, buffer_callback=self._stays_in_band)
        pickler.dispatch_table = {
            np.ndarray: self._reduce_array,
            np.ma.MaskedArray: _reduce_masked_array,
            **copyreg.dispatch_table,
            **ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
            **(reducers or {}),
        }
        pickler.dump(value)

    def _reduce_array(self, array: Array) -> _Reduced:
        """Reduce an array so that it arrives writable, and so that a large one is always out of band.

        NumPy's own method would copy strided arrays and dates into the stream, and keep arrays read-only.
        """
        if array.dtype.hasobject or not array.itemsize:
            return array.__reduce__()
        order: Literal["C", "F"] = "F" if array.flags.fnc else "C"  # `fnc` is Fortran order but not C order.
        data: bytearray | pickle.PickleBuffer
        if array.nbytes < _MIN_OUT_OF_BAND_BYTES:
            data = bytearray(array.tobytes(order))
        else:
            # Pickle accepts only contiguous buffers, and marks read-only ones as such. So it gets a writable
            # placeholder, for which `_stays_in_band` substitutes the array.
            data = pickle.PickleBuffer(bytearray(1))
            self._arrays_by_placeholder[id(data)] = data, (array.T if order == "F" else array)
        # A dtype is slow to pickle, so a built-in one is sent as its character code.
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        # These are the arguments of `ndarray`: shape, dtype, buffer, offset, strides and order.
        return np.ndarray, (array.shape, dtype, data, 0, None, order)

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Tell pickle whether to copy a buffer into the stream. If not, record it as the next part."""
        if id(buffer) in self._arrays_by_placeholder:
            _, array = self._arrays_by_placeholder[id(buffer)]
            self._out_of_band.append(array)
            return False
        raw = buffer.raw()
        # Out of band, `bytes` and `bytearray` objects would arrive as another type.
        if raw.nbytes < _MIN_OUT_OF_BAND_BYTES or type(raw.obj) in (bytes, bytearray):
            return True
        self._out_of_band.append(np.frombuffer(raw, np.uint8))
        return False

    def to_message(self, get_segment: Callable[[], SegmentAddress | None]) -> SharedMemoryPickle:
        """Return the message to send through the pipe, from which `load_message` rebuilds the value.

        Args:
            get_segment: Called only if the value is large. It returns the address of an empty segment. If it
                returns `None` or raises `OSError`, the message holds the parts themselves.
        """
        if not self._out_of_band and len(self._stream) == 1 and len(self._stream[0]) < _MIN_SEGMENT_BYTES:
            return self._stream[0]
        # Each part is a list of arrays whose bytes are to be joined. Only the stream can have several.
        parts = [[array] for array in self._out_of_band]
        parts.append([np.frombuffer(pickle.PickleBuffer(data).raw(), np.uint8) for data in self._stream])
        sizes = [sum(array.nbytes for array in part) for part in parts]
        with suppress(OSError, ConfigError):
            if sum(sizes) >= _MIN_SEGMENT_BYTES and (address := get_segment()) is not None:
                _write_parts(address, parts, _part_offsets(sizes))
                return address, sizes
        return [
            b"".join(slab.data for array in part for slab in memory_mapping.iter_byte_slabs(array))
            for part in parts
        ]


def _reduce_masked_array(array: np.ma.MaskedArray) -> _Reduced:
    """Reduce a large masked array to two plain arrays. Its own method would copy both into the stream."""
    if array.nbytes < _MIN_OUT_OF_BAND_BYTES or type(array.data) is not np.ndarray:
        return array.__reduce__()
    # Reading the public `fill_value` of an array that has none would set it.
    fill_value = array._fill_value  # type: ignore[attr-defined]
    return _rebuild_masked_array, (array.data, np.ma.getmaskarray(array), fill_value)


def _rebuild_masked_array(data: Array, mask: Array, fill_value: Any) -> Array:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def _write_parts(address: SegmentAddress, parts: list[list[Array]], offsets: dict[int, int]) -> None:
    """Write the parts into an empty segment. If there is no room, leave the segment empty and raise."""
    with open_segment(address, writable=True) as file:
        try:
            for number, offset in offsets.items():
                file.seek(offset)
                for array in parts[number]:
                    memory_mapping.write(file, array)
        except OSError:
            file.truncate(0)
            raise


def _part_offsets(sizes: list[int]) -> dict[int, int]:
    """Map the number of each part to its offset in the segment, in order of offset.

    Larger parts come first, so that the receiver can map the start of the segment and cut off the rest.
    """
    largest_first = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    padded_sizes = (sizes[number] + -sizes[number] % _PART_ALIGNMENT for number in largest_first)
    return dict(zip(largest_first, itertools.accumulate(padded_sizes, initial=0), strict=False))


def load_message(message: SharedMemoryPickle, *, max_mapped_parts: int = 1) -> Any:
    """Rebuild the value from a message. This can be done only once, as it truncates the segment.

    Args:
        message: The result of `SharedMemoryPickler.to_message`.
        max_mapped_parts: The largest part is mapped into memory, and so is every other part that makes up at
            least `1 / max_mapped_parts` of the total. They share one mapping, so keeping any of them keeps
            the memory of all. The remaining parts are copied.
    """
    if isinstance(message, bytes):
        return pickle.loads(message)
    parts: Sequence[Any]
    if isinstance(message, list):
        parts = [bytearray(part) for part in message]  # The copies make the arrays writable.
    else:
        address, sizes = message
        parts = _read_parts(address, sizes, max_mapped_parts)
    *buffers, stream = parts
    return pickle.loads(stream, buffers=buffers)


def _read_parts(address: SegmentAddress, sizes: list[int], max_mapped_parts: int) -> list[Array]:
    """Return the parts in a segment as arrays of uint8, and free the memory of those that were copied."""
    offsets = _part_offsets(sizes)
    total_size = sum(sizes)
    mapped_numbers = [
        number
        for number, offset in offsets.items()
        if offset == 0 or sizes[number] * max_mapped_parts >= total_size
    ]
    mapped_size = offsets[mapped_numbers[-1]] + sizes[mapped_numbers[-1]]
    parts: dict[int, Array] = {}
    with open_segment(address, writable=True) as file:
        with suppress(OSError):  # The system limits the number of mappings. Without one, copy every part.
            memory = memory_mapping.map_file(file, mapped_size, writable=True)
            parts = {
                number: memory[offsets[number] : offsets[number] + sizes[number]] for number in mapped_numbers
            }
        for number in offsets.keys() - parts.keys():
            file.seek(offsets[number])
            parts[number] = memory_mapping.read(file, sizes[number])
        with suppress(OSError):  # Windows cannot truncate a file that is mapped.
            file.truncate(mapped_size)
    return [parts[number] for number in range(len(sizes))]
