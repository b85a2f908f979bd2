"""Makes Ctrl-C stop the work that runs on zarr's event loop.

A blocking method of zarr's hands a coroutine to an event loop in another thread, and waits for it. On Ctrl-C
zarr only stops waiting, and the coroutine carries on. To prevent that, the blocking side goes through
`call_interruptibly`, and the coroutine does its work inside `cancel_on_interrupt`.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class _BlockingCall:
    """What a blocking caller shares with the tasks that work for it on the event loop.

    Attributes:
        condition: Guards the other attributes, and is notified whenever a task leaves `tasks`.
        is_abandoned: The caller has stopped waiting, so no further task may start its work.
        tasks: The tasks that are inside `cancel_on_interrupt`.
    """

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.is_abandoned = False
        self.tasks: list[asyncio.Task[object]] = []


_current_call: ContextVar[_BlockingCall | None] = ContextVar("call", default=None)


def call_interruptibly(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call a blocking function of zarr's. If it raises, cancel its tasks and wait for them to stop."""
    call = _BlockingCall()
    token = _current_call.set(call)  # The task on the event loop inherits this thread's context.
    try:
        return function(*args, **kwargs)
    except BaseException:
        with call.condition:
            call.is_abandoned = True
            for task in call.tasks:
                task.get_loop().call_soon_threadsafe(task.cancel)
            call.condition.wait_for(lambda: not call.tasks)
        raise
    finally:
        _current_call.reset(token)


@contextmanager
def cancel_on_interrupt() -> Iterator[None]:
    """Enclose the part of a coroutine that `call_interruptibly` cancels and waits for."""
    call = _current_call.get()
    task = asyncio.current_task()
    if call is None or task is None:
        yield
        return
    with call.condition:
        if call.is_abandoned:  # The interrupt came before the event loop got to this task.
            raise asyncio.CancelledError
        call.tasks.append(task)
    try:
        yield
    finally:
        with call.condition:
            call.tasks.remove(task)
            call.condition.notify()
