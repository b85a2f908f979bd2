"""`ProcessPoolExecutor`: the standard one, with large buffers going through shared memory."""

import concurrent.futures as futures
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeVar

from codecjar.transport.segments import Segment, SegmentAddress
from codecjar.transport.shared_memory_pickle import (
    SharedMemoryPickle,
    SharedMemoryPickler,
    is_small_message,
    load_message,
)
from codecjar.transport.sharing import SharedArray, reduce_worker_result

P = ParamSpec("P")
T = TypeVar("T")

_filled: set[str] = set()
"""The segments whose results have just arrived. Asking the system would slow a small call by a sixth."""


class ProcessPoolExecutor(futures.ProcessPoolExecutor):
    """`concurrent.futures.ProcessPoolExecutor`, with the same arguments, and faster for large values.

    Arguments or a result of 384 KiB or more go through shared memory, whatever they hold. Values arrive as if
    pickled: of the same types, writable, and private to the receiver. If shared memory is full they take the
    pipe.
    """

    __module__ = "codecjar"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        super().__init__(
            max_workers, mp_context, initializer, initargs, max_tasks_per_child=max_tasks_per_child
        )
        self._spares = _Spares()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`, and return its future."""
        call = _Call((fn, args, kwargs), self._spares)
        future: futures.Future[Any] = super().submit(call)  # type: ignore[arg-type]
        future.add_done_callback(call.finish)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers, as the standard executor does, and free what was kept for their results."""
        self._spares.are_wanted = False
        super().shutdown(wait, cancel_futures=cancel_futures)
        self._spares.clear()


class _Spares(list[Segment]):
    """Empty segments that calls with small results have left, as making one would slow each such call."""

    are_wanted = True


class _Call:
    """One call, which unpickles as a `_Task`. It owns the segment for its result too, as a worker may end.

    It is pickled only when a worker will soon be free. So a call that waits, or is cancelled, holds none.
    """

    __slots__ = "_call", "_for_arguments", "_for_result", "_spares"

    def __init__(self, call: tuple[Any, ...], spares: _Spares) -> None:
        self._call: tuple[Any, ...] | None = call
        self._spares = spares
        self._for_arguments: Segment | None = None
        self._for_result: Segment | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        call, parcel = self._call, None
        if call is not None and not is_small_message([call[0], *call[1], *call[2].values()]):
            call, parcel = None, SharedMemoryPickler(call).to_message(self._place_for_arguments)
        try:
            segment: Segment | None = self._spares.pop()
        except IndexError:
            segment = None
            with suppress(OSError):
                segment = Segment()
        self._for_result = segment
        if self._call is None:  # the pool has broken meanwhile
            self._for_arguments = self._for_result = None
        return _Task, (call, parcel, *(segment.address if segment else ()))

    def _place_for_arguments(self) -> SegmentAddress:
        self._for_arguments = segment = Segment()
        return segment.address

    def finish(self, future: futures.Future[Any]) -> None:
        """A future keeps its callbacks, so this lets go of everything, which closes the segments."""
        segment, self._for_result, self._for_arguments, self._call = self._for_result, None, None, None
        if segment is None:
            return
        if segment.address.name in _filled:
            _filled.remove(segment.address.name)
        elif self._spares.are_wanted and future.exception() is None:
            self._spares.append(segment)


class _Result:
    """Unpickles as the value in its parcel."""

    __slots__ = ("_parcel",)

    def __init__(self, parcel: SharedMemoryPickle) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_result, (self._parcel,)


def _open_result(parcel: SharedMemoryPickle) -> Any:
    if isinstance(parcel, tuple):
        _filled.add(parcel[0].name)
    return load_message(parcel)


class _Task:
    """A call in a worker, as it is or in a parcel, with the address for its result if there is one."""

    __slots__ = "_address", "_call", "_parcel"

    def __init__(self, call: Any, parcel: SharedMemoryPickle | None, *address: str) -> None:
        self._call, self._parcel, self._address = call, parcel, address

    def __call__(self) -> Any:
        # Arguments mostly end together, with the call. Parts of a result are kept apart, so they are copied.
        function, args, kwargs = (
            self._call if self._parcel is None else load_message(self._parcel, max_mapped_parts=32)
        )
        result = function(*args, **kwargs)
        if is_small_message([result]):
            return result
        wrapper = SharedMemoryPickler(result, {SharedArray: reduce_worker_result})
        return _Result(wrapper.to_message(lambda: SegmentAddress(*self._address) if self._address else None))
