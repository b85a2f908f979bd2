"""Silences warnings, mostly zarr's, that concern codecjar's internal calls and not anything the user did."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import cast

import zarr.errors

from codecjar._backports import HAS_CONTEXT_AWARE_WARNINGS


@contextmanager
def ignore_warnings(category: type[Warning], message: str = "") -> Iterator[None]:
    """Ignore the warnings of a category whose text begins with the regular expression `message`.

    `warnings.catch_warnings` is not thread-safe, because it saves and restores the whole list of filters, so
    that threads undo each other's changes. This adds and removes only its own filter.

    With context-aware warnings it is the other way round: `catch_warnings` is thread-safe, and inside a
    caller's `catch_warnings` the global list has no effect.
    """
    if HAS_CONTEXT_AWARE_WARNINGS:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message, category)
            yield
        return
    entry = ("ignore", re.compile(message), category, None, 0)  # The last two mean any module and any line.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def ignore_numcodecs_warning() -> AbstractContextManager[None]:
    """zarr 3.1.6 warns whenever it builds a `numcodecs.*` codec, even if codecjar is about to replace it."""
    return ignore_warnings(UserWarning, "Numcodecs codecs are not in the Zarr version 3")


def ignore_unstable_dtype_warning() -> AbstractContextManager[None]:
    """zarr warns whenever it serialises a data type that has no specification, even if nothing is stored."""
    return ignore_warnings(zarr.errors.UnstableSpecificationWarning)
