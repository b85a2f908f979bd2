"""Ctrl-C for work on zarr's event loop. zarr itself only stops waiting, and the work carries on."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class _Call:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.abandoned = False
        self.tasks: list[asyncio.Task[Any]] = []


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def call_interruptibly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking method of zarr's. If the wait ends early, stop the work and wait until it has."""
    call = _Call()
    token = _call.set(call)  # the loop's task inherits it
    try:
        return function(*args, **kwargs)
    except BaseException:
        with call.changed:
            call.abandoned = True
            for task in call.tasks:
                task.get_loop().call_soon_threadsafe(task.cancel)
            call.changed.wait_for(lambda: not call.tasks)
        raise
    finally:
        _call.reset(token)


@contextmanager
def cancel_on_interrupt() -> Iterator[None]:
    """Mark the part of a coroutine that `call_interruptibly` stops."""
    call, task = _call.get(), asyncio.current_task()
    if call is None or task is None:
        yield
        return
    with call.changed:
        if call.abandoned:
            raise asyncio.CancelledError
        call.tasks.append(task)
    try:
        yield
    finally:
        with call.changed:
            call.tasks.remove(task)
            call.changed.notify()
