"""A pickle whose large parts lie in a segment of shared memory."""

import copyreg
import itertools
import pickle
from collections.abc import Callable, Mapping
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
"""A smaller buffer stays in the pickle."""
_MIN_SEGMENT_BYTES = 3 << 17
"""A smaller message is quicker through the pipe."""

_ALIGNMENT = 64
_MOST_AT_A_GLANCE = 64
_ARRAYS, _CONTAINERS = {np.ndarray, np.ma.MaskedArray}, {tuple, list, dict}
_ATOMS = {type(None), bool, int, float, complex, slice, range, type, FunctionType, np.ufunc, type(np.sum)}

SharedMemoryPickle: TypeAlias = bytes | tuple[SegmentAddress, list[int]] | list[bytes]
"""A small pickle. Or the parts of a large one, the last being the pickle itself: their place and lengths, or
where the pipe is quicker or there was no room, the parts."""


def is_small_message(values: list[Any]) -> bool:
    """Say, at a glance, that the pipe suits these as they are. That spares a quick call a second pickling."""
    nbytes = 0
    for value in values:  # which grows, by what containers hold
        kind = type(value)
        # From Python 3.14 the pipe uses pickle protocol 5, which keeps a read-only array so.
        if kind in _ARRAYS and not value.dtype.hasobject and value.dtype.isnative and value.flags.writeable:
            nbytes += value.nbytes
        elif kind is str or kind is bytes:
            nbytes += len(value)
        elif kind in _CONTAINERS and len(values) + len(value) <= _MOST_AT_A_GLANCE:
            values += (*value, *value.values()) if kind is dict else value
        elif kind is partial and len(values) < _MOST_AT_A_GLANCE:  # as `map` makes
            values += value.func, value.args, value.keywords
        elif kind not in _ATOMS and not isinstance(value, np.number):
            return False
    return nbytes < _MIN_SEGMENT_BYTES


class SharedMemoryPickler:
    """Pickles one value as multiprocessing would, and keeps its large buffers aside."""

    __slots__ = "_arrays", "_buffers", "_stream", "write"

    def __init__(self, value: Any, reducers: Mapping[type, Callable[[Any], Any]] | None = None) -> None:
        self._stream: list[Any] = []
        self._buffers: list[Array] = []
        self._arrays: dict[int, tuple[pickle.PickleBuffer, Array]] = {}
        self.write = self._stream.append  # the pickler hands over large bytes without copying them
        pickler = pickle.Pickler(self, 5, buffer_callback=self._stays_in_band)
        pickler.dispatch_table = {
            np.ndarray: self._reduce_array,
            np.ma.MaskedArray: _reduce_masked,
            **copyreg.dispatch_table,
            **ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
            **(reducers or {}),
        }
        pickler.dump(value)

    def _reduce_array(self, array: Array) -> Any:
        """NumPy would copy strided arrays and dates into the pickle, and keep read-only arrays so."""
        if array.dtype.hasobject or not array.itemsize:
            return array.__reduce__()
        order: Literal["C", "F"] = "F" if array.flags.fnc else "C"
        if array.nbytes < _MIN_OUT_OF_BAND_BYTES:
            data: Any = bytearray(array.tobytes(order))
        else:  # the array itself goes in place of this
            data = pickle.PickleBuffer(bytearray(1))
            self._arrays[id(data)] = data, array.T if order == "F" else array
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # which is slow to pickle
        return np.ndarray, (array.shape, dtype, data, 0, None, order)

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in self._arrays:
            self._buffers.append(self._arrays[id(buffer)][1])
        elif (raw := buffer.raw()).nbytes >= _MIN_OUT_OF_BAND_BYTES and type(raw.obj) not in (
            bytes,
            bytearray,
        ):
            self._buffers.append(np.frombuffer(raw, np.uint8))  # those two keep their type only in band
        else:
            return True
        return False

    def to_message(self, place: Callable[[], SegmentAddress | None]) -> SharedMemoryPickle:
        """Return what to send. `place` is asked for an empty segment if one is needed."""
        if not self._buffers and len(self._stream) == 1 and len(self._stream[0]) < _MIN_SEGMENT_BYTES:
            return self._stream[0]  # type: ignore[no-any-return]
        stream = [np.frombuffer(pickle.PickleBuffer(piece).raw(), np.uint8) for piece in self._stream]
        parts = [*([buffer] for buffer in self._buffers), stream]
        lengths = [sum(piece.nbytes for piece in part) for part in parts]
        with suppress(OSError, ConfigError):
            if sum(lengths) >= _MIN_SEGMENT_BYTES and (address := place()) is not None:
                _fill(address, {start: parts[number] for number, start in _starts(lengths).items()})
                return address, lengths
        return [
            b"".join(slab.data for each in part for slab in memory_mapping.iter_byte_slabs(each))
            for part in parts
        ]


def _reduce_masked(array: np.ma.MaskedArray[Any, Any]) -> Any:
    """Its own way would copy the data and the mask into the pickle."""
    if array.nbytes < _MIN_OUT_OF_BAND_BYTES or type(array.data) is not np.ndarray:
        return array.__reduce__()
    return _masked, (array.data, np.ma.getmaskarray(array), array._fill_value)  # type: ignore[attr-defined]


def _masked(data: Array, mask: Array, fill_value: Any) -> Array:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def _fill(address: SegmentAddress, parts: dict[int, list[Array]]) -> None:
    with open_segment(address, writable=True) as file:
        try:
            for start, pieces in parts.items():
                file.seek(start)
                for piece in pieces:
                    memory_mapping.write(file, piece)
        except OSError:
            file.truncate(0)
            raise


def _starts(lengths: list[int]) -> dict[int, int]:
    """Return where each part lies, by its number. The largest comes first."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    padded = (lengths[number] + -lengths[number] % _ALIGNMENT for number in order)
    return dict(zip(order, itertools.accumulate(padded, initial=0), strict=False))


def load_message(parcel: SharedMemoryPickle, *, max_mapped_parts: int = 1) -> Any:
    """Return the value in a parcel. That can be done once.

    The largest parts are mapped together, so that keeping one keeps them all. The others are copied out.
    """
    if isinstance(parcel, bytes):
        return pickle.loads(parcel)
    parts: list[Any] = (
        [*map(bytearray, parcel)] if isinstance(parcel, list) else _take(*parcel, max_mapped_parts)
    )
    return pickle.loads(parts[-1], buffers=parts[:-1])


def _take(address: SegmentAddress, lengths: list[int], max_mapped_parts: int) -> list[Array]:
    starts, parts, total = _starts(lengths), {}, sum(lengths)
    mapped = [
        number for number in starts if not starts[number] or lengths[number] * max_mapped_parts >= total
    ]
    end = starts[mapped[-1]] + lengths[mapped[-1]]
    with open_segment(address, writable=True) as file:
        with suppress(OSError):  # the system allows only so many mappings
            memory = memory_mapping.map_file(file, end, writable=True)
            parts = {number: memory[starts[number] :][: lengths[number]] for number in mapped}
        for number in starts.keys() - parts.keys():
            file.seek(starts[number])
            parts[number] = memory_mapping.read(file, lengths[number])
        with suppress(OSError):  # Windows cuts no file that is mapped
            file.truncate(end)
    return [parts[number] for number in range(len(lengths))]
