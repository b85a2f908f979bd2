"""zarr's warnings, where they say nothing to our users."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, cast

import zarr.errors


@contextmanager
def ignore_warnings(category: type[Warning], message: str = "") -> Iterator[None]:
    """Like `warnings.catch_warnings`, which threads cannot share: they would restore each other's filters."""
    entry, filters = ("ignore", re.compile(message), category, None, 0), cast(list[Any], warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def ignore_numcodecs_warning() -> AbstractContextManager[None]:
    """zarr 3.1.6 warns whenever it builds a `numcodecs.*` wrapper, even one that we are about to replace."""
    return ignore_warnings(UserWarning, "Numcodecs codecs are not in the Zarr version 3")


def ignore_unstable_dtype_warning() -> AbstractContextManager[None]:
    """zarr warns of a data type without a specification whenever it spells one, not just when storing."""
    return ignore_warnings(zarr.errors.UnstableSpecificationWarning)
