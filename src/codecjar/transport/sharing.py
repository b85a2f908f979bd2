"""`share`: an array in shared memory, which pickles as a reference."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from codecjar._array_likes import as_lossless_array, has_own_pickling
from codecjar.errors import ConfigError
from codecjar.spec import Array
from codecjar.transport import memory_mapping
from codecjar.transport.segments import Segment, SegmentAddress, open_segment


class _Memory:
    """A segment as this process sees it. The owner's has the `segment`, which lasts as long as this."""

    def __init__(self, address: SegmentAddress, nbytes: int, segment: Segment | None = None) -> None:
        with open_segment(address, writable=False) as file:
            self._bytes = memory_mapping.map_file(file, nbytes, writable=False)
        self.address, self.nbytes, self.segment = address, nbytes, segment
        self.__array_interface__ = self._bytes.__array_interface__  # so that every view keeps this alive
        self.start: int = self.__array_interface__["data"][0]
        _known[address.name] = self

    def offset_of(self, array: Array) -> int | None:
        offset: int = array.__array_interface__["data"][0] - self.start
        return offset if 0 <= offset < self.nbytes else None

    def array(
        self, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: Any, order: Any = "C"
    ) -> "SharedArray":
        result = SharedArray(shape, dtype, np.asarray(self), offset, strides, order)
        result._memory = self
        return result


_known: "weakref.WeakValueDictionary[str, _Memory]" = weakref.WeakValueDictionary()


class SharedArray(np.ndarray[Any, np.dtype]):
    """What `share` returns. Its views are of this type too, and whatever is computed from it is not."""

    __module__ = "codecjar"

    _memory: _Memory | None = None

    def __array_finalize__(self, parent: Any) -> None:
        memory = getattr(parent, "_memory", None)
        if isinstance(memory, _Memory) and memory.offset_of(self) is not None:
            self._memory = memory

    def _settled(self, result: Any) -> Any:
        """Give a result the type that suits where its values lie."""
        if type(result) in (tuple, list) and result and isinstance(result[0], np.ndarray):
            return type(result)(map(self._settled, result))
        if type(result) is SharedArray and result._memory is None:
            return as_plain_view(result)
        if type(result) is np.ndarray and self._memory and self._memory.offset_of(result) is not None:
            result = result.view(SharedArray)
            result._memory = self._memory
        return result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else self._settled(array)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._settled(super().__array_function__(func, types, args, kwargs))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (memory := self._memory) is None or (offset := memory.offset_of(self)) is None:
            return as_plain_view(self).__reduce_ex__(protocol)
        return _open_shared, (
            tuple(memory.address),
            memory.nbytes,
            self.shape,
            self.dtype,
            offset,
            self.strides,
        )

    def __reduce__(self) -> Any:
        return self.__reduce_ex__(4)


def _on_plain_view(name: str) -> Callable[..., Any]:
    @functools.wraps(method := getattr(np.ndarray, name), ("__name__", "__doc__"))
    def call(self: SharedArray, /, *args: Any, **kwargs: Any) -> Any:
        return self._settled(method(as_plain_view(self), *args, **kwargs))

    return call


# These would give a new array the type of the old, and NumPy asks no hook of ours.
_COPYING = """
    __copy__ __deepcopy__ __getitem__ argmax argmin argpartition argsort astype byteswap choose compress conj
    conjugate copy cumprod cumsum dot flatten nonzero ravel repeat reshape round searchsorted take trace
"""
for _name in _COPYING.split():
    setattr(SharedArray, _name, _on_plain_view(_name))


def as_plain_view(array: Array) -> Array:
    """Return a view that pickles with its values."""
    return array.view(np.ndarray) if isinstance(array, SharedArray) else array


def share(array: Any) -> Array:
    """Copy an array into shared memory, and return it read-only. It and its views pickle as references.

    Any pool on this machine can use it while this process holds it, or a view of it. After that, and on
    another machine, a reference is a `ConfigError`. Whatever is computed from it is an ordinary array.

    Args:
        array: Any array whose elements have a fixed size.

    Raises:
        ConfigError: It holds objects, or more than its values, such as a mask.
        DataLossError: It is no NumPy array, and making one would change a value.
    """
    if isinstance(array, SharedArray) and _is_owned(array):
        return array
    values = as_plain_view(as_lossless_array(array, "share"))
    if values.dtype.hasobject:
        raise ConfigError(f"share needs elements of a fixed size, not {values.dtype}: use dumps instead")
    if has_own_pickling(values):
        raise ConfigError(
            f"share would keep only the values of this {type(values).__name__}: share its parts, such as its "
            "data and its mask, or send it through codecjar.ProcessPoolExecutor"
        )
    values = np.asarray(values)
    for as_file in (False, True) if values.nbytes else ():
        try:
            return _copied_into(Segment(as_file=as_file), values)
        except OSError as error:
            if as_file:
                message = f"share found no room ({error}), so this array will pickle with its values"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    values = values.copy("A")
    values.flags.writeable = False
    return values


def _copied_into(segment: Segment, values: Array) -> SharedArray:
    order = "F" if values.flags.fnc else "C"
    try:
        with open_segment(segment.address, writable=True) as file:
            memory_mapping.write(file, values.T if order == "F" else values)
        return _Memory(segment.address, values.nbytes, segment).array(
            values.shape, values.dtype, 0, None, order
        )
    except BaseException:
        segment.close()
        raise


def _is_owned(array: SharedArray) -> bool:
    segment = None if array._memory is None else array._memory.segment
    return segment is not None and segment.owner == os.getpid()


def _open_shared(place: tuple[str, str, str], nbytes: int, *layout: Any) -> SharedArray:
    address = SegmentAddress(*place)
    return (_known.get(address.name) or _Memory(address, nbytes)).array(*layout)


_open_shared.__module__ = "codecjar"


class _Unavailable:
    """Stands for a reference that could not be opened, and raises its error at any use."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(self._message)

    __getattr__ = __getitem__ = __iter__ = __len__ = __reduce_ex__ = __eq__ = __ne__ = _refuse


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_OTHERS = "lt le gt ge neg pos abs invert bool int float complex index contains"
for _name in [*_BINARY.split(), *(f"r{each}" for each in _BINARY.split()), *_OTHERS.split()]:
    setattr(_Unavailable, f"__{_name}__", _Unavailable._refuse)


def _open_or_defer(*reference: Any) -> SharedArray | _Unavailable:
    try:
        return _open_shared(*reference)
    except ConfigError as error:
        return _Unavailable(str(error))


def _reduce_for_multiprocessing(array: SharedArray) -> Any:
    """`multiprocessing.Pool` hangs for ever if a task fails to unpickle, so there the error must wait."""
    reduced = array.__reduce_ex__(4)
    return (_open_or_defer, reduced[1]) if reduced[0] is _open_shared else reduced


def reduce_worker_result(array: SharedArray) -> Any:
    """What a worker has shared goes with its call, before the reference could be used: send the values."""
    return (np.asarray, (as_plain_view(array),)) if _is_owned(array) else _reduce_for_multiprocessing(array)


ForkingPickler.register(SharedArray, _reduce_for_multiprocessing)
