"""`suggest`: try pipelines on a sample of an array."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar.codecs.missing_values import DECLARING_ATTRIBUTES, PACKING_ATTRIBUTES, MissingValues
from codecjar.codecs.traits import Goal
from codecjar.codecs.values import special_fill
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.interop.zarr_arguments import check_format
from codecjar.sources.opening import opened
from codecjar.sources.xarray_objects import is_xarray
from codecjar.spec import Array, ArraySpec
from codecjar.tools.bounds import check_bound
from codecjar.tools.budget import Budget
from codecjar.tools.cf_encoding import CFEncoding
from codecjar.tools.footprint import element_bytes, text_weight
from codecjar.tools.nodes import walk
from codecjar.tools.occupancy import stored_boxes
from codecjar.tools.readers import parse_readers
from codecjar.tools.sampling import samples_of, survey
from codecjar.tools.search import Search, Suggestion
from codecjar.tools.stored import StoredArray

_LARGEST_BOUND = 1e300
_USUAL_MEMORY = 1 << 30
"""Not the default budget, which follows the machine: the same data must give the same choice everywhere."""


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
        max_error: Allow lossy codecs, with this absolute bound on every value of the whole array. It is in
            physical units, after `scale_factor`, as are the errors in the result. NaN, infinities and missing
            values stay as they are. It takes one pass over the array. By default all are lossless.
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
    with _as_array(array, storage_options) as source:
        values = source.array if isinstance(source, StoredArray) else source
        if zarr_format is None:
            zarr_format = values.metadata.zarr_format if isinstance(values, zarr.Array) else 3
        check_format(zarr_format)
        if math.prod(values.shape) == 0:
            raise ConfigError("this array is empty, so there is nothing to try codecs on")
        search = search_for(source, max_error, relative_error)
    if not (found := replace(search, readers=wanted, zarr_format=zarr_format).all_good()):
        raise ConfigError(f"no codec can store an array of {values.dtype}: convert it to numbers or strings")
    return found


def search_for(
    source: StoredArray | Array,
    max_error: float | None,
    relative_error: float | None,
    target: StoredArray | None = None,
    budget: Budget | None = None,
) -> Search:
    """Look at an array that isn't empty.

    `max_error` is in physical units, `target` is what the array is to become, and `budget` is what the search
    may take.
    """
    model = source if target is None else target
    array = source.array if isinstance(source, StoredArray) else source
    spec, missing, encoding = ArraySpec.of(array), MissingValues(), CFEncoding()
    if isinstance(model, StoredArray):
        spec, missing, encoding = ArraySpec.of(model.array), model.missing_values, model.encoding
    budget = budget or Budget.parse(None)
    memory = budget.total if budget.is_given else _USUAL_MEMORY
    stored, itemsize = None, max(array.dtype.itemsize, 1)
    if isinstance(source, StoredArray):
        stored = stored_boxes(source)
        if array.dtype.hasobject:
            itemsize = element_bytes(source.layout()) * text_weight(source, budget)
    samples = samples_of(array, _chunks_of(model, as_stored=target is not None), stored, memory, itemsize)
    goal = Goal(ArraySpec(samples[0].shape, array.dtype))
    rare_values: tuple[Any, ...] = ()

    bound = _LARGEST_BOUND if max_error is None else float(max_error)
    is_wanted = (max_error, relative_error) != (None, None) and relative_error != 0
    if (
        is_wanted
        and spec.dtype.kind in "iuf"
        and spec.dtype.itemsize <= 8
        and encoding.stored_bound(bound, spec.dtype)
    ):
        fill = special_fill(spec)
        kept = missing.merged(MissingValues(() if fill is None else (fill,)))
        found = survey(array, _chunks_of(source, as_stored=True), stored, kept, memory)
        bound = encoding.stored_bound(bound, spec.dtype)
        if relative_error is not None:  # by halves, as the whole range may overflow
            bound = min(bound, 2 * float(relative_error) * (found.high / 2 - found.low / 2))
        goal, rare_values = found.goal(goal.spec, bound, kept), found.rare_values
    usual = (np.nan, 0) if spec.dtype.kind == "f" else ()
    return Search(goal, samples, (spec.fill_value, *usual), missing, rare_values, abs(encoding.scale))


def _chunks_of(array: StoredArray | Array, *, as_stored: bool) -> tuple[int, ...] | None:
    """A NumPy array or a `.npy` file has no chunks, apart from those that it is read in."""
    if not isinstance(array, StoredArray) or array.edges is None:
        return None
    is_made_up = array.variable is not None and array.variable.chunks is None
    return None if is_made_up and not as_stored else array.array.chunks


@contextmanager
def _as_array(given: Any, storage_options: Mapping[str, Any] | None) -> Iterator[StoredArray | Array]:
    if not np.ma.isMaskedArray(given) and isinstance(given, np.ndarray | np.generic | list | tuple):
        yield np.asarray(given)
        return
    with opened(_unpacked(given), only_values=True, storage_options=storage_options) as place:
        node = next(walk(place))
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            raise NotAnArray(f"{place} is not an array: give one of the arrays in it, or use suggest_all")
        yield StoredArray(place, node)


def _unpacked(given: Any) -> Any:
    """The bound is for the values that an xarray variable shows. Of its encoding, only the marks count."""
    if not is_xarray(given) or not hasattr(given, "dtype"):
        return given
    is_packed = bool(given.encoding.keys() & set(PACKING_ATTRIBUTES))
    kept = "chunks", "chunksizes", *(() if is_packed else DECLARING_ATTRIBUTES)
    shown = given.copy(deep=False)
    shown.encoding = {name: value for name, value in given.encoding.items() if name in kept}
    return shown
