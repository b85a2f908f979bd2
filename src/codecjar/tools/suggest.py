"""`suggest`: try pipelines on a sample of an array."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.traits import Goal
from codecjar.codecs.values import special_fill
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.handles.opening import open_array
from codecjar.interop.zarr_arguments import check_format
from codecjar.sources.datasets import is_xarray
from codecjar.sources.opening import opened
from codecjar.sources.virtual import VirtualStore
from codecjar.spec import ArraySpec
from codecjar.tools.bounds import check_bound
from codecjar.tools.meaning import Meaning
from codecjar.tools.nodes import walk
from codecjar.tools.readers import parse_readers
from codecjar.tools.sampling import samples_of, with_range
from codecjar.tools.search import Search, Suggestion
from codecjar.tools.stored import StoredArray


class NotAnArray(ConfigError):
    """It is a group, which the command line takes to `suggest_all`."""


def suggest(
    array: Any,
    *,
    max_error: float | None = None,
    relative_error: float | None = None,
    readers: str | None = None,
    zarr_format: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Suggestion]:
    """Try pipelines that suit the dtype on a spread of chunks, and return the good ones, smallest first.

    One that another beats on size, both speeds, error and readers is left out. For floats, every entry works
    with a fill value of NaN or zero.

    Args:
        array: Any one array that `info` takes.
        max_error: Allow lossy codecs, with this absolute bound on every value of the whole array. NaN,
            infinities and marks for missing data stay exact. It takes one pass over the array. By default
            all are lossless.
        relative_error: Likewise, as a share of the range of the values. Given both, the tighter one holds.
        readers: `"any zarr library"` (or `"any"`) or `"zarr-python"`, for only what that reads with nothing
            more installed.
        zarr_format: The format that must be able to store the entries. A zarr array's own by default, else 3.
        storage_options: For a URL, as in zarr.

    Raises:
        ConfigError: The array is empty or holds objects, or the file is no array.
    """
    check_bound("max_error", max_error)
    check_bound("relative_error", relative_error)
    wanted = parse_readers(readers)
    with _as_array(array, storage_options) as array:
        if zarr_format is None:
            zarr_format = array.metadata.zarr_format if isinstance(array, zarr.Array) else 3
        check_format(zarr_format)
        if math.prod(array.shape) == 0:
            raise ConfigError("this array is empty, so there is nothing to try codecs on")
        search = search_for(array, max_error, relative_error)
    if not (found := replace(search, readers=wanted, zarr_format=zarr_format).all_good()):
        raise ConfigError(f"no codec can store an array of {array.dtype}: convert it to numbers or strings")
    return found


def search_for(
    array: Any, max_error: float | None, relative_error: float | None, target: Any = None
) -> Search:
    """Look at a NumPy or zarr array that isn't empty. `target` is the zarr array that it is to become."""
    model = array if target is None else target
    spec, marks = ArraySpec.of(model), Meaning.of(model).marks if isinstance(model, zarr.Array) else ()
    samples = samples_of(array, _chunks_of(model, as_stored=target is not None))
    goal = Goal(ArraySpec(samples[0].shape, array.dtype))
    bounds = [bound for bound in (max_error, relative_error) if bound is not None]
    if bounds and all(bounds) and spec.dtype.kind in "iuf" and spec.dtype.itemsize <= 8:
        kept = {value for value in (*marks, special_fill(spec)) if value is not None and np.isfinite(value)}
        goal = with_range(replace(goal, marks=tuple(sorted(kept))), array, _chunks_of(array, as_stored=True))
        span = 2 * (goal.high / 2 - goal.low / 2)
        share = math.inf if relative_error is None else float(relative_error) * span
        goal = replace(goal, max_error=min(float(max_error or math.inf), share))
    usual = (np.nan, 0) if spec.dtype.kind == "f" else ()
    return Search(goal, samples, (spec.fill_value, *usual), marks)


def _chunks_of(array: Any, *, as_stored: bool) -> tuple[int, ...] | None:
    """A NumPy array or a `.npy` file has no chunks, apart from those that it is read in."""
    if not isinstance(array, zarr.Array) or compat.stored_chunk_shape(array.metadata) is None:
        return None
    store = array.store
    is_made_up = isinstance(store, VirtualStore) and store.contents.variables[array.path].chunks is None
    return None if is_made_up and not as_stored else array.chunks


@contextmanager
def _as_array(given: Any, storage_options: Mapping[str, Any] | None) -> Iterator[Any]:
    if isinstance(given, zarr.Array):
        yield open_array(given)
    elif not np.ma.isMaskedArray(given) and isinstance(given, np.ndarray | np.generic | list | tuple):
        yield np.asarray(given)
    else:
        with opened(_unpacked(given), only_values=True, storage_options=storage_options) as place:
            node = next(walk(place))
            if node.problem:
                raise CorruptDataError(f"{node.key!r}: {node.problem}")
            if not node.is_array:
                raise NotAnArray(f"{place} is not an array: give one of the arrays in it, or use suggest_all")
            yield StoredArray(place, node).array


def _unpacked(given: Any) -> Any:
    """The bound is for the values that an xarray variable shows. Of its encoding, only the marks count."""
    if not is_xarray(given) or not hasattr(given, "dtype"):
        return given
    is_packed = bool(given.encoding.keys() & {"scale_factor", "add_offset"})
    kept = "chunks", "chunksizes", *(() if is_packed else ("_FillValue", "missing_value"))
    shown = given.copy(deep=False)
    shown.encoding = {name: value for name, value in given.encoding.items() if name in kept}
    return shown
