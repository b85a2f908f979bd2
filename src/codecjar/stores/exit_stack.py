"""Per-thread stacks that own the descriptors, locks and temporary files of local I/O.

An entry of a stack is either a descriptor to close or a *cleanup*, which is a function to call. A *scope*
is a call of `run_in_scope`: however that call ends, it releases the entries that were pushed meanwhile, as a
`contextlib.ExitStack` would. The stacks are global so that a forked child can find the descriptors of every
thread and close its copies. Otherwise the child would share the parent's file locks for as long as it lives.

Ctrl-C can raise `KeyboardInterrupt` between any two calls, and must leave no lock held. So a cleanup is
pushed *before* its lock is taken, and popped only *after* it has run. Every cleanup must therefore be
harmless if it runs before the lock was taken, or runs twice. A descriptor cannot be protected in this way:
Ctrl-C while it is being opened may leak it, but at that point it holds no lock.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from threading import RLock, get_ident
from typing import TypeAlias, TypeVar

from codecjar._backports import interrupt_safe
from codecjar._threads import run_with_cleanup

T = TypeVar("T")
_Entry: TypeAlias = int | Callable[[], object]

_O_BINARY = getattr(os, "O_BINARY", 0)  # Only Windows has this flag, and needs it.
_MAX_OPEN_ATTEMPTS = 20
_FORK_WAIT_SECONDS = 0.0005

_stacks: defaultdict[int, list[_Entry]] = defaultdict(list)
"""The stack of each thread, by the thread's identifier."""
_thread_locks: dict[Hashable, RLock] = {}
"""For each name that is locked by `acquire_thread_lock`, the lock that its holder has acquired."""


def _stack() -> list[_Entry]:
    return _stacks[get_ident()]


def depth() -> int:
    """Return the number of entries on this thread's stack, to pass to `release` later."""
    return len(_stack())


def release(target_depth: int) -> None:
    """Release this thread's entries, the latest first, until only `target_depth` remain."""
    stack = _stack()
    while len(stack) > target_depth:
        entry = stack[-1]
        if isinstance(entry, int):
            # Pop first. A descriptor must never be closed twice, as its number may have been reused.
            stack.pop()
            _call_ignoring_os_errors(os.close, entry)
        else:
            # Pop last, so that a cleanup that Ctrl-C interrupts runs again.
            _call_ignoring_os_errors(entry)
            stack.pop()


def _call_ignoring_os_errors(function: Callable[..., object], *arguments: int) -> None:
    try:  # noqa: SIM105  (`suppress` would add a tenth to the time of reading a small file)
        function(*arguments)
    except OSError:
        pass


def run_in_scope(function: Callable[[], T]) -> T:
    """Call a function, and then release whatever it has pushed on the stack."""
    return run_with_cleanup(function, partial(release, depth()))


def open_descriptor(path: str, flags: int) -> int:
    """Open a file as `os.open` does. The descriptor is closed when the enclosing scope ends."""
    descriptor = os.open(path, flags | _O_BINARY, 0o666)
    _stack().append(descriptor)
    return descriptor


def close_last() -> None:
    """Close the descriptor on top of the stack, and raise any error, which `release` would ignore.

    NFS reports a failed write only when the file is closed.
    """
    os.close(_stack().pop())  # type: ignore[arg-type]


def on_release(cleanup: Callable[[], object]) -> None:
    """Have `cleanup` called when the enclosing scope ends. It must be safe to call early, and twice."""
    _stack().append(cleanup)


def acquire_thread_lock(name: Hashable) -> None:
    """Lock a name, such as a path, against this process's other threads until the enclosing scope ends.

    Raises:
        RuntimeError: This thread holds the lock already, as can happen in a signal handler.
    """
    # An RLock can be released only by its owner, which makes the cleanup safe to run early or twice.
    own_lock = RLock()
    on_release(partial(_release_thread_lock, name, own_lock))
    own_lock.acquire()
    # `setdefault` is atomic, so one thread wins. The others wait for the winner's lock, and try again.
    while (holder_lock := _thread_locks.setdefault(name, own_lock)) is not own_lock:
        with interrupt_safe(holder_lock):
            # A holder removes its lock from the dict before releasing it. So if the lock is still there,
            # this thread has re-entered a lock of its own, and would wait for ever.
            if _thread_locks.get(name) is holder_lock:
                raise RuntimeError(
                    f"cannot write {name} from a call that has interrupted another write to it in the same "
                    "thread, as a signal handler does: write after the first call has returned"
                )


def _release_thread_lock(name: Hashable, own_lock: RLock) -> None:
    if _thread_locks.get(name) is own_lock:
        del _thread_locks[name]
    with suppress(RuntimeError):  # The lock was never acquired, or has been released already.
        own_lock.release()


class _ForkCounts:
    """How many forks this process has begun and ended. The two differ while a fork is under way."""

    begun = 0
    ended = 0


def open_fork_safe(path: str, flags: int) -> int:
    """Like `open_descriptor`, for a file that is going to be locked.

    If another thread forks after the file is opened but before its descriptor is on the stack, the child
    does not know to close its copy, and would share the lock. So whenever a fork overlaps the opening, the
    descriptor is discarded and the file is opened again.
    """
    start_depth = depth()
    for _ in range(_MAX_OPEN_ATTEMPTS):
        ended_before_opening = _ForkCounts.ended
        descriptor = open_descriptor(path, flags)
        if _ForkCounts.begun == ended_before_opening:
            return descriptor
        release(start_depth)
        time.sleep(_FORK_WAIT_SECONDS)
    # Assume that a KeyboardInterrupt skipped the after-fork handler, and reset the counters.
    _ForkCounts.ended = _ForkCounts.begun
    return open_descriptor(path, flags)


def _before_fork() -> None:
    _ForkCounts.begun += 1


def _after_fork_in_parent() -> None:
    # `open_fork_safe` may have reset the counters during this fork, so `ended` must be capped.
    _ForkCounts.ended = min(_ForkCounts.ended + 1, _ForkCounts.begun)


def _after_fork_in_child() -> None:
    """Close the inherited descriptors, but run no cleanup: the locks and files are still the parent's."""
    for stack in _stacks.values():
        for descriptor in [entry for entry in stack if type(entry) is int]:
            with suppress(OSError):
                os.close(descriptor)
        stack.clear()
    _thread_locks.clear()
    _ForkCounts.ended = _ForkCounts.begun


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
