"""The one thread pool: lazy, fork-safe, never pickled."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a loop of its own. zarr's loop may be the one that is waiting for us."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's, say, and a thread can run only one
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(lambda: run_coroutine(coroutine)).result()
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()
