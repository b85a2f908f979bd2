"""`share`, which puts an array in shared memory so that it pickles as a small reference.

A *reference* is the address of a segment (see `segments`) and the layout of an array within that segment.
Unpickling one maps the segment, once in each process, and returns a view of it.

The result of `share` is a `SharedArray`. Most of this module sees to it that views of such an array are
`SharedArray`s too, while results that have memory of their own are plain arrays.
"""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NoReturn, SupportsIndex, TypeAlias

import numpy as np

from codecjar._array_likes import as_lossless_array, has_own_pickling
from codecjar.errors import ConfigError
from codecjar.spec import Array, Shape
from codecjar.transport import memory_mapping
from codecjar.transport.segments import Segment, SegmentAddress, open_segment

_Reduced: TypeAlias = str | tuple[Any, ...]
"""The result of `__reduce__`."""


class _MappedSegment:
    """A segment that is mapped read-only into this process. Every array that views it keeps it alive.

    Attributes:
        address: The segment's address.
        nbytes: The size of the mapping.
        segment: The `Segment` itself if this mapping was made by `share`, so that the segment lasts for as
            long as any array does. `None` if the mapping was made by unpickling a reference.
    """

    def __init__(self, address: SegmentAddress, nbytes: int, segment: Segment | None = None) -> None:
        with open_segment(address, writable=False) as file:
            self._bytes = memory_mapping.map_file(file, nbytes, writable=False)
        self.address = address
        self.nbytes = nbytes
        self.segment = segment
        # With this attribute, `np.asarray(self)` views the mapping and has this object as its base.
        self.__array_interface__ = self._bytes.__array_interface__
        self._start_pointer: int = self.__array_interface__["data"][0]
        _mapped_segments[address.name] = self

    def offset_of(self, array: Array) -> int | None:
        """Return the offset in bytes of an array's first element, or `None` if that lies elsewhere."""
        offset: int = array.__array_interface__["data"][0] - self._start_pointer
        return offset if 0 <= offset < self.nbytes else None

    def make_array(
        self,
        shape: Shape,
        dtype: np.dtype,
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
        order: Literal["C", "F"] = "C",
    ) -> "SharedArray":
        """Return a view of the segment. The arguments are those of `numpy.ndarray`."""
        array = SharedArray(shape, dtype, np.asarray(self), offset, strides, order)
        array._memory = self
        return array


_mapped_segments: "weakref.WeakValueDictionary[str, _MappedSegment]" = weakref.WeakValueDictionary()
"""The segments that this process has mapped, by name."""


class SharedArray(np.ndarray[Any, np.dtype]):
    """The type of the array that `share` returns, and of its views. Computed results are plain arrays."""

    __module__ = "codecjar"

    # The segment in which the elements lie. It is `None` if NumPy has given this type to a copy.
    _memory: _MappedSegment | None = None

    def __array_finalize__(self, parent: object) -> None:
        memory = getattr(parent, "_memory", None)
        if isinstance(memory, _MappedSegment) and memory.offset_of(self) is not None:
            self._memory = memory

    def _retype(self, result: Any) -> Any:
        """Return a result as a `SharedArray` if it lies in shared memory, and otherwise as a plain array.

        A tuple or a list of arrays is converted item by item. Anything else is returned unchanged.
        """
        if type(result) in (tuple, list) and result and isinstance(result[0], np.ndarray):
            return type(result)(map(self._retype, result))
        if type(result) is SharedArray and result._memory is None:
            return as_plain_view(result)
        if type(result) is np.ndarray and self._memory and self._memory.offset_of(result) is not None:
            result = result.view(SharedArray)
            result._memory = self._memory
        return result

    def __array_wrap__(self, array: Array, context: object = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else self._retype(array)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._retype(super().__array_function__(func, types, args, kwargs))

    def __reduce_ex__(self, protocol: SupportsIndex) -> _Reduced:
        memory = self._memory
        offset = None if memory is None else memory.offset_of(self)
        if memory is None or offset is None:
            return as_plain_view(self).__reduce_ex__(protocol)
        reference = tuple(memory.address), memory.nbytes, self.shape, self.dtype, offset, self.strides
        return _open_shared, reference

    def __reduce__(self) -> _Reduced:
        return self.__reduce_ex__(4)


def _wrap_ndarray_method(name: str) -> Callable[..., object]:
    """Return a method that runs `ndarray`'s method of this name on a plain view, and retypes the result."""
    method = getattr(np.ndarray, name)

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def wrapper(self: SharedArray, /, *args: object, **kwargs: object) -> object:
        return self._retype(method(as_plain_view(self), *args, **kwargs))

    return wrapper


# These methods can return a copy, to which NumPy would give the original's class without calling
# `__array_wrap__` or `__array_function__`.
_COPYING_METHODS = """
    __copy__ __deepcopy__ __getitem__ argmax argmin argpartition argsort astype byteswap choose compress conj
    conjugate copy cumprod cumsum dot flatten nonzero ravel repeat reshape round searchsorted take trace
"""
for _name in _COPYING_METHODS.split():
    setattr(SharedArray, _name, _wrap_ndarray_method(_name))


def as_plain_view(array: Array) -> Array:
    """View a `SharedArray` as an `ndarray`, which pickles with its values. Leave other arrays alone."""
    return array.view(np.ndarray) if isinstance(array, SharedArray) else array


def share(array: object) -> Array:
    """Copy an array into shared memory, so that other processes can read it without further copies.

    The result and its views pickle as small references, which work with any process pool on this machine.
    **Keep the result, or a view of it, until the workers are done.** After that, and on another machine,
    unpickling a reference raises `ConfigError`. Whatever is computed from the result is an ordinary array.

    Args:
        array: An array whose elements have a fixed size, or an array-like object such as a list.

    Returns:
        A read-only array with the same values. If there is no room in shared memory, a `RuntimeWarning` says
        so, and the result is an ordinary read-only copy that pickles with its values.

    Raises:
        ConfigError: The array holds Python objects or variable-length strings, or has more state than its
            values, such as a mask.
        DataLossError: The argument is not a NumPy array, and converting it would change a value.

    Examples:
        >>> import pickle
        >>> import numpy as np
        >>> import codecjar as cj
        >>> shared = cj.share(np.arange(1_000_000))
        >>> reference = pickle.dumps(shared[500_000:])
        >>> len(reference) < 1000
        True
        >>> int(pickle.loads(reference)[0])
        500000
    """
    if isinstance(array, SharedArray) and _is_owned_by_this_process(array):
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
    if values.nbytes:  # An empty file cannot be mapped, and an empty array's pickle is small anyway.
        with suppress(OSError):
            return _copy_into_segment(Segment(), values)
        try:
            return _copy_into_segment(Segment(as_file=True), values)
        except OSError as error:
            message = f"share found no room in shared memory ({error}), so this array pickles with its values"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    values = values.copy("A")
    values.flags.writeable = False
    return values


def _copy_into_segment(segment: Segment, values: Array) -> SharedArray:
    """Fill an empty segment, and return the array in it. On any error, free the segment at once."""
    order: Literal["C", "F"] = "F" if values.flags.fnc else "C"  # `fnc` is Fortran order but not C order.
    try:
        with open_segment(segment.address, writable=True) as file:
            memory_mapping.write(file, values.T if order == "F" else values)
        return _MappedSegment(segment.address, values.nbytes, segment).make_array(
            values.shape, values.dtype, order=order
        )
    except BaseException:
        segment.close()
        raise


def _is_owned_by_this_process(array: SharedArray) -> bool:
    """Return whether this process shared the array, and did not unpickle it or inherit it through a fork."""
    segment = None if array._memory is None else array._memory.segment
    return segment is not None and segment.owner == os.getpid()


def _open_shared(
    address_fields: tuple[str, str, str],
    nbytes: int,
    shape: Shape,
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> SharedArray:
    """Turn a reference back into an array. Pickles call this function, so its signature must not change."""
    address = SegmentAddress(*address_fields)
    memory = _mapped_segments.get(address.name) or _MappedSegment(address, nbytes)
    return memory.make_array(shape, dtype, offset, strides)


_open_shared.__module__ = "codecjar"


class _UnavailableArray:
    """Takes the place of an array whose reference could not be opened, and raises that error at any use."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _raise_error(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(self._message)

    __getattr__ = __getitem__ = __iter__ = __len__ = __reduce_ex__ = __eq__ = __ne__ = _raise_error


# Python looks up operators on the class, without calling `__getattr__`, so each must be set there.
_BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_OTHER_OPERATORS = "lt le gt ge neg pos abs invert bool int float complex index contains"
for _name in _BINARY_OPERATORS.split():
    setattr(_UnavailableArray, f"__{_name}__", _UnavailableArray._raise_error)
    setattr(_UnavailableArray, f"__r{_name}__", _UnavailableArray._raise_error)
for _name in _OTHER_OPERATORS.split():
    setattr(_UnavailableArray, f"__{_name}__", _UnavailableArray._raise_error)


def _open_or_defer(*reference: Any) -> SharedArray | _UnavailableArray:
    """Like `_open_shared`, but put off any error until the array is used."""
    try:
        return _open_shared(*reference)
    except ConfigError as error:
        return _UnavailableArray(str(error))


def _reduce_for_multiprocessing(array: SharedArray) -> _Reduced:
    """Reduce an array so that unpickling cannot fail: a `multiprocessing.Pool` would then hang for ever."""
    reduced = array.__reduce_ex__(4)
    function, arguments = reduced[0], reduced[1]
    return (_open_or_defer, arguments) if function is _open_shared else reduced


def reduce_worker_result(array: SharedArray) -> _Reduced:
    """Reduce a shared array that a worker returns.

    If the worker shared the array itself, the values are sent. The worker drops the array when its call
    ends, so a reference would expire before the parent could open it.
    """
    if _is_owned_by_this_process(array):
        return np.asarray, (as_plain_view(array),)
    return _reduce_for_multiprocessing(array)


ForkingPickler.register(SharedArray, _reduce_for_multiprocessing)
