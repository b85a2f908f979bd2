"""`suggest`: try pipelines on a sample of an array."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.marks import marks_of
from codecjar.codecs.traits import Goal
from codecjar.codecs.values import special_fill
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.handles.opening import open_array
from codecjar.interop.zarr_arguments import check_format
from codecjar.spec import ArraySpec
from codecjar.stores.place import Place
from codecjar.tools.nodes import walk
from codecjar.tools.readers import parse_readers
from codecjar.tools.sampling import samples_of, with_range
from codecjar.tools.search import Search, Suggestion
from codecjar.tools.stored import StoredArray


def suggest(
    array: Any,
    *,
    max_error: float | None = None,
    relative_error: float | None = None,
    readers: str | None = None,
    zarr_format: int | None = None,
) -> list[Suggestion]:
    """Try pipelines that suit the dtype on a spread of chunks, and return the good ones, smallest first.

    One that another beats on size, both speeds, error and readers is left out. For floats, every entry works
    with a fill value of NaN or zero.

    Args:
        array: A NumPy or zarr array, or the path of a `.npy` file or a zarr array.
        max_error: Allow lossy codecs, with this absolute bound on every value of the whole array. NaN,
            infinities and marks for missing data stay exact. It takes one pass over the array. By default
            all are lossless.
        relative_error: Likewise, as a share of the range of the values. Given both, the tighter one holds.
        readers: `"any zarr library"` (or `"any"`) or `"zarr-python"`, for only what that reads with nothing
            more installed.
        zarr_format: The format that must be able to store the entries. A zarr array's own by default, else 3.

    Raises:
        ConfigError: The array is empty or holds objects, or the file is no array.
    """
    check_bound("max_error", max_error)
    check_bound("relative_error", relative_error)
    wanted, array = parse_readers(readers), _opened(array)
    if zarr_format is None:
        zarr_format = array.metadata.zarr_format if isinstance(array, zarr.Array) else 3
    check_format(zarr_format)
    if array.size == 0:
        raise ConfigError("this array is empty, so there is nothing to try codecs on")
    search = search_for(array, max_error, relative_error)
    if not (found := replace(search, readers=wanted, zarr_format=zarr_format).all_good()):
        raise ConfigError(f"no codec can store an array of {array.dtype}: convert it to numbers or strings")
    return found


def check_bound(name: str, bound: Any) -> None:
    is_number = isinstance(bound, int | float | np.integer | np.floating) and not isinstance(bound, bool)
    if bound is not None and not (is_number and 0 <= bound < math.inf):
        raise ConfigError(f"{name} must be a finite number of 0 or more, not {bound!r}")


def search_for(array: Any, max_error: float | None, relative_error: float | None) -> Search:
    """Look at a NumPy or zarr array that isn't empty."""
    spec, chunks, marks = ArraySpec.of(array), None, tuple[Any, ...]()
    if isinstance(array, zarr.Array):
        chunks = array.chunks if compat.stored_chunk_shape(array.metadata) is not None else None
        marks = marks_of(
            [array.attrs], spec.dtype, spec.fill_value if array.metadata.zarr_format == 2 else None
        )
    samples = samples_of(array, chunks)
    goal = Goal(ArraySpec(samples[0].shape, spec.dtype))
    bounds = [bound for bound in (max_error, relative_error) if bound is not None]
    if bounds and all(bounds) and spec.dtype.kind in "iuf" and spec.dtype.itemsize <= 8:
        kept = {value for value in (*marks, special_fill(spec)) if value is not None and np.isfinite(value)}
        goal = with_range(replace(goal, marks=tuple(sorted(kept))), array, chunks)
        share = (
            math.inf if relative_error is None else 2 * float(relative_error) * (goal.high / 2 - goal.low / 2)
        )
        goal = replace(goal, max_error=min(float(max_error or math.inf), share))
    usual = (np.nan, 0) if spec.dtype.kind == "f" else ()
    return Search(goal, samples, (spec.fill_value, *usual), marks)


def _opened(array: Any) -> Any:
    if (
        isinstance(array, str | os.PathLike)
        and os.path.isfile(array)
        and not os.fspath(array).endswith(".zip")
    ):
        try:
            return np.lib.format.open_memmap(array, mode="r")
        except (ValueError, EOFError) as error:
            raise ConfigError(
                f"{os.fspath(array)} is not a whole .npy file of numbers or text: {error}"
            ) from error
    if isinstance(array, str | os.PathLike | zarr.Group):
        node = next(walk(place := Place(array, writable=False)))
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            raise ConfigError(f"{place.store_path} is not an array: give the path of one of the arrays in it")
        return StoredArray(place, node).array
    return open_array(array) if isinstance(array, zarr.Array) else np.asarray(array)
