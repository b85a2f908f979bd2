"""`ProcessPoolExecutor`: the standard process pool, with large values going through shared memory.

The standard executor does all the scheduling. This module only changes what it pickles:

1. `submit` hands it a `_PendingCall`. Pickling that puts large arguments into a segment of shared memory (see
   `segments`), and sets aside an empty segment for the result.
2. In the worker, the pickle loads as a `_Task`, which calls the function. It returns a small result as it
   is, and any other as a `_Result`, whose large buffers it has written to the empty segment.
3. In the parent, the `_Result` loads as the function's return value.

The parent owns both segments, because a worker may exit before its result has been read.
"""

import concurrent.futures as futures
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeAlias, TypeVar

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

_Call: TypeAlias = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]
"""A function, its positional arguments and its keyword arguments."""

_MAX_MAPPED_ARGUMENT_BUFFERS = 32
"""A worker maps its largest argument buffer and any that is 1/32 of the total or more, and copies the rest.

Mapping saves a copy, but buffers that are mapped together can only be freed together. That suits arguments,
which are mostly dropped when the call returns. The caller may keep just one buffer of a result, so of a
result only the largest buffer is mapped.
"""

_filled_segment_names: set[str] = set()
"""The segments in which a result has just arrived, and which therefore cannot be used again.

`_load_result` adds a name, and `_PendingCall.finish` removes it. The set is global because `_load_result` is
called by pickle, and has no access to the call. Asking the operating system whether a segment is still empty
would slow a small call by a sixth.
"""


class ProcessPoolExecutor(futures.ProcessPoolExecutor):
    """A `concurrent.futures.ProcessPoolExecutor` that is faster for large arguments and results.

    Arguments or a result of 384 KiB or more go through shared memory, whatever objects they contain. Values
    arrive as if they had been pickled: they have the same types, and are writable and private to the
    receiver. If shared memory is full, they go through the usual pipe.

    The arguments and the errors are those of the standard executor.

    Args:
        max_workers: The number of worker processes. By default, one for each CPU.
        mp_context: The multiprocessing context that starts the workers.
        initializer: A function that each worker calls when it starts.
        initargs: The arguments of `initializer`. They do not go through shared memory.
        max_tasks_per_child: The number of calls after which a worker is replaced. By default, it never is.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> with cj.ProcessPoolExecutor(1) as pool:
        ...     result = pool.submit(np.cumsum, np.ones(100_000)).result()
        >>> float(result[-1])
        100000.0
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
        self._spare_segments = _SpareSegments()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Schedule `fn(*args, **kwargs)` to run in a worker.

        Args:
            fn: A function that can be pickled.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The future of the call.

        Raises:
            RuntimeError: The executor has been shut down, or is broken because a worker has died.
        """
        call = _PendingCall((fn, args, kwargs), self._spare_segments)
        # `call` is not callable here. In the worker it is unpickled as a `_Task`, which is callable.
        future: futures.Future[T] = super().submit(call)  # type: ignore[arg-type]
        future.add_done_callback(call.finish)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop the workers, as the standard executor does, and free the spare shared memory.

        Args:
            wait: Whether to wait until the pending calls have finished and the workers have exited.
            cancel_futures: Whether to cancel the calls that have not started.
        """
        self._spare_segments.accepts_more = False  # Without `wait`, calls may finish after this returns.
        super().shutdown(wait, cancel_futures=cancel_futures)
        self._spare_segments.clear()


class _SpareSegments(list[Segment]):
    """Result segments that stayed empty, as the result was small. Reuse is quicker than making new ones."""

    accepts_more = True


class _PendingCall:
    """The parent's side of one call. It owns the call's segments, and unpickles as a `_Task`.

    The executor pickles a call only when a worker will soon be free. So a call that is waiting in the queue,
    or is cancelled there, holds no shared memory.
    """

    __slots__ = "_arguments_segment", "_call", "_result_segment", "_spare_segments"

    def __init__(self, call: _Call, spare_segments: _SpareSegments) -> None:
        self._call: _Call | None = call  # `finish` sets this to `None`.
        self._spare_segments = spare_segments
        self._arguments_segment: Segment | None = None
        self._result_segment: Segment | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Write large arguments to a segment, reserve another for the result, and pickle as a `_Task`."""
        call = self._call
        pickled_call = None
        if call is not None:
            function, args, kwargs = call
            if not is_small_message([function, *args, *kwargs.values()]):
                pickled_call = SharedMemoryPickler(call).to_message(self._create_arguments_segment)
                call = None  # The task gets the call in only one of its two forms.
        try:
            segment: Segment | None = self._spare_segments.pop()
        except IndexError:
            segment = None
            with suppress(OSError):  # Without a segment, the result goes through the pipe.
                # Failing to open the segment when the result arrives would break the whole pool.
                segment = Segment(keep_open=True)
        self._result_segment = segment
        # If the pool has broken, another thread may have run `finish` meanwhile, which will not run again.
        # So check for that only now, after the segments have been recorded.
        if self._call is None:
            self._arguments_segment = None
            self._result_segment = None
        # The address is sent as plain strings, which pickle faster than a named tuple.
        address_fields = () if segment is None else segment.address
        return _Task, (call, pickled_call, *address_fields)

    def _create_arguments_segment(self) -> SegmentAddress:
        self._arguments_segment = segment = Segment()
        return segment.address

    def finish(self, future: futures.Future[T]) -> None:
        """Drop the arguments and close the segments, but keep the result's segment for reuse if it is empty.

        This cannot be left to reference counting. A future keeps its callbacks alive, and free-threaded
        Python frees an object late if the thread that made it is idle.

        The segment of a failed call is not reused, as the worker may have written to it before the failure.
        """
        if (arguments_segment := self._arguments_segment) is not None:
            arguments_segment.close()
        segment = self._result_segment
        self._result_segment = None
        self._arguments_segment = None
        self._call = None
        if segment is None:
            return
        if segment.address.name in _filled_segment_names:
            _filled_segment_names.remove(segment.address.name)
        elif self._spare_segments.accepts_more and future.exception() is None:
            self._spare_segments.append(segment)
            return
        segment.close()


class _Result:
    """A worker's pickled return value. It unpickles as that value."""

    __slots__ = ("_message",)

    def __init__(self, message: SharedMemoryPickle) -> None:
        self._message = message

    def __reduce__(self) -> tuple[object, ...]:
        return _load_result, (self._message,)


def _load_result(message: SharedMemoryPickle) -> object:
    if isinstance(message, tuple):  # Only a message whose data is in a segment is a tuple.
        address, _ = message
        _filled_segment_names.add(address.name)
    return load_message(message)


class _Task:
    """The worker's side of one call.

    Args:
        call: The `_Call`, if it was small enough for the pipe. Otherwise `None`.
        pickled_call: The `_Call` as a shared-memory pickle, if it was not.
        *address_fields: The fields of the `SegmentAddress` for the result, if there is such a segment.
    """

    __slots__ = "_address_fields", "_call", "_pickled_call"

    def __init__(self, call: Any, pickled_call: SharedMemoryPickle | None, *address_fields: str) -> None:
        self._call = call
        self._pickled_call = pickled_call
        self._address_fields = address_fields

    def __call__(self) -> object:
        if self._pickled_call is None:
            function, args, kwargs = self._call
        else:
            function, args, kwargs = load_message(
                self._pickled_call, max_mapped_parts=_MAX_MAPPED_ARGUMENT_BUFFERS
            )
        result = function(*args, **kwargs)
        if is_small_message([result]):
            return result
        # A reference to an array that this worker has shared would expire, so that needs its own reducer.
        pickler = SharedMemoryPickler(result, {SharedArray: reduce_worker_result})
        return _Result(pickler.to_message(self._result_address))

    def _result_address(self) -> SegmentAddress | None:
        return SegmentAddress(*self._address_fields) if self._address_fields else None
