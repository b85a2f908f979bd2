"""The one owner of every descriptor, lock and temporary name: a stack for each thread.

`run_in_scope` unwinds the stack however its call ends, as an `ExitStack` would. Unlike one, a forked child can find
the descriptors of every thread, and close its copies of them.

So that Ctrl-C leaves no lock held, a release goes on the stack before its lock is taken, and comes off only
after it has run. It must therefore be harmless to run it early, or twice. A descriptor has no such
protection: Ctrl-C while it is being opened may leak it, but it holds no lock by then.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from threading import RLock, get_ident
from typing import Any, TypeVar

from codecjar._threads import run_with_cleanup

T = TypeVar("T")

BINARY = getattr(os, "O_BINARY", 0)

_stacks: defaultdict[int, list[Any]] = defaultdict(list)
_claims: dict[Hashable, Any] = {}


def _stack() -> list[Any]:
    return _stacks[get_ident()]


def depth() -> int:
    """Return a mark for `release`."""
    return len(_stack())


def release(sentinel: int) -> None:
    """Give up all that this thread has taken since the mark, the latest first."""
    stack = _stack()
    while len(stack) > sentinel:
        if isinstance(stack[-1], int):
            _ignoring_os_errors(os.close, stack.pop())
        else:
            _ignoring_os_errors(stack[-1])
            stack.pop()


def _ignoring_os_errors(function: Callable[..., object], *arguments: int) -> None:
    try:  # noqa: SIM105  (`suppress` would add a tenth to the time of reading a small file)
        function(*arguments)
    except OSError:
        pass


def run_in_scope(function: Callable[[], T]) -> T:
    """Call a function, and release whatever it takes."""
    return run_with_cleanup(function, partial(release, depth()))


def open_descriptor(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | BINARY, 0o666)
    _stack().append(descriptor)
    return descriptor


def close_last() -> None:
    """Close the descriptor that was opened last. NFS reports a failed write here."""
    os.close(_stack().pop())


def on_release(undo: Callable[[], object]) -> None:
    _stack().append(undo)


def acquire_thread_lock(name: Hashable) -> None:
    """Wait until no other thread of this process has claimed a name."""
    mine = RLock()  # which only its owner can release
    on_release(partial(_give_up, name, mine))
    mine.acquire()
    while (holder := _claims.setdefault(name, mine)) is not mine:
        with holder:
            if _claims.get(name) is holder:  # only its owner gets this far
                raise RuntimeError(f"{name} is being written by the call that this one has interrupted")


def _give_up(name: Hashable, mine: Any) -> None:
    if _claims.get(name) is mine:
        del _claims[name]
    with suppress(RuntimeError):  # it was never acquired, or has been released
        mine.release()


class _Forks:
    begun = ended = 0


def open_fork_safe(path: str, flags: int) -> int:
    """Open a file to lock. A child that is forked before it is on the stack would keep it, and the lock."""
    sentinel = depth()
    for _ in range(20):
        ended, descriptor = _Forks.ended, open_descriptor(path, flags)
        if _Forks.begun == ended:
            return descriptor
        release(sentinel)
        time.sleep(0.0005)
    _Forks.ended = _Forks.begun  # Ctrl-C has skipped the handler after a fork, so reset the counters
    return open_descriptor(path, flags)


def _before_fork() -> None:
    _Forks.begun += 1


def _in_parent() -> None:
    _Forks.ended = min(_Forks.ended + 1, _Forks.begun)


def _in_child() -> None:
    """Close the copies, and undo nothing: the locks and the names are still the parent's."""
    for stack in _stacks.values():
        for descriptor in [entry for entry in stack if type(entry) is int]:
            with suppress(OSError):
                os.close(descriptor)
        stack.clear()
    _claims.clear()
    _Forks.ended = _Forks.begun


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
