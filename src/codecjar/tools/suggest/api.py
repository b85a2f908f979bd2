"""`suggest` and `suggest_all`: find the best codecs for an array, or for each array of a dataset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.compressors.gzip import GZip
from codecjar.core.missing_values import MISSING_VALUE_ATTRIBUTES, PACKING_ATTRIBUTES, MissingValues
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.core.value_checks import finite_nonzero_fill
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.interop.zarr_kwargs import check_zarr_format
from codecjar.pipeline.pipeline import Pipeline
from codecjar.sources.open_source import open_source
from codecjar.sources.xarray_objects import is_xarray
from codecjar.spec import Array, ArraySpec
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import CFEncoding
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes, walk
from codecjar.tools.dataset.listing import find_stored_boxes
from codecjar.tools.dataset.per_array import check_error_bound, resolve_error_bounds
from codecjar.tools.dataset.subset import Patterns, Subset, open_subset
from codecjar.tools.executors import TaskRunner
from codecjar.tools.formatting import common_readers, parse_readers
from codecjar.tools.memory_budget import (
    THREAD_ALLOWANCE_BYTES,
    MemoryBudget,
    element_bytes,
    task_memory_bytes,
    text_size_factor,
)
from codecjar.tools.results import Progress
from codecjar.tools.suggest.sampling import sample_chunks, scan_values
from codecjar.tools.suggest.search import CodecSearch, Suggestion

_LARGEST_BOUND = 1e300
_USUAL_MEMORY = 1 << 30
"""Not the default budget, which follows the machine: the same data must give the same choice everywhere."""


class NotAnArrayError(ConfigError):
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
        readers: `"any zarr import_library"` (or `"any"`) or `"zarr-python"`, for only what that reads with nothing
            more installed.
        zarr_format: The format that must be able to store the entries. A zarr array's own by default, else 3.
        storage_options: For a URL, as in zarr.

    Raises:
        ConfigError: The array is empty or holds objects, or the file is no array.
    """
    check_error_bound("max_error", max_error)
    check_error_bound("relative_error", relative_error)
    wanted = parse_readers(readers)
    with _as_array(array, storage_options) as source:
        values = source.array if isinstance(source, StoredArray) else source
        if zarr_format is None:
            zarr_format = values.metadata.zarr_format if isinstance(values, zarr.Array) else 3
        check_zarr_format(zarr_format)
        if math.prod(values.shape) == 0:
            raise ConfigError("this array is empty, so there is nothing to try codecs on")
        search = search_for(source, max_error, relative_error)
    if not (found := replace(search, readers=wanted, zarr_format=zarr_format).pareto_front()):
        raise ConfigError(f"no codec can store an array of {values.dtype}: convert it to numbers or strings")
    return found


def search_for(
    source: StoredArray | Array,
    max_error: float | None,
    relative_error: float | None,
    target: StoredArray | None = None,
    budget: MemoryBudget | None = None,
) -> CodecSearch:
    """Look at an array that isn't empty.

    `max_error` is in physical units, `target` is what the array is to become, and `budget` is what the search
    may take.
    """
    model = source if target is None else target
    array = source.array if isinstance(source, StoredArray) else source
    spec, missing, encoding = ArraySpec.of(array), MissingValues(), CFEncoding()
    if isinstance(model, StoredArray):
        spec, missing, encoding = ArraySpec.of(model.array), model.missing_values, model.encoding
    budget = budget or MemoryBudget.parse(None)
    memory = budget.total if budget.is_explicit else _USUAL_MEMORY
    stored, itemsize = None, max(array.dtype.itemsize, 1)
    if isinstance(source, StoredArray):
        stored = find_stored_boxes(source)
        if array.dtype.hasobject:
            itemsize = element_bytes(source.layout()) * text_size_factor(source, budget)
    samples = sample_chunks(array, _chunks_of(model, as_stored=target is not None), stored, memory, itemsize)
    goal = Goal(ArraySpec(samples[0].shape, array.dtype))
    special_values: tuple[Any, ...] = ()

    bound = _LARGEST_BOUND if max_error is None else float(max_error)
    is_wanted = (max_error, relative_error) != (None, None) and relative_error != 0
    if (
        is_wanted
        and spec.dtype.kind in "iuf"
        and spec.dtype.itemsize <= 8
        and encoding.stored_bound(bound, spec.dtype)
    ):
        fill = finite_nonzero_fill(spec)
        kept = missing.merge(MissingValues(() if fill is None else (fill,)))
        found = scan_values(array, _chunks_of(source, as_stored=True), stored, kept, memory)
        bound = encoding.stored_bound(bound, spec.dtype)
        if relative_error is not None:  # by halves, as the whole range may overflow
            bound = min(bound, 2 * float(relative_error) * (found.high / 2 - found.low / 2))
        goal, special_values = found.goal(goal.spec, bound, kept), found.special_values
    usual = (np.nan, 0) if spec.dtype.kind == "f" else ()
    return CodecSearch(goal, samples, (spec.fill_value, *usual), missing, special_values, abs(encoding.scale))


def _chunks_of(array: StoredArray | Array, *, as_stored: bool) -> tuple[int, ...] | None:
    """A NumPy array or a `.npy` file has no chunks, apart from those that it is read in."""
    if not isinstance(array, StoredArray) or array.object_shape is None:
        return None
    is_made_up = array.variable is not None and array.variable.chunks is None
    return None if is_made_up and not as_stored else array.array.chunks


@contextmanager
def _as_array(given: Any, storage_options: Mapping[str, Any] | None) -> Iterator[StoredArray | Array]:
    if not np.ma.isMaskedArray(given) and isinstance(given, np.ndarray | np.generic | list | tuple):
        yield np.asarray(given)
        return
    with open_source(_unpacked(given), drop_coords=True, storage_options=storage_options) as place:
        node = next(walk(place))
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            raise NotAnArrayError(
                f"{place} is not an array: give one of the arrays in it, or use suggest_all"
            )
        yield StoredArray(place, node)


def _unpacked(given: Any) -> Any:
    """The bound is for the values that an xarray variable shows. Of its encoding, only the marks count."""
    if not is_xarray(given) or not hasattr(given, "dtype"):
        return given
    is_packed = bool(given.encoding.keys() & set(PACKING_ATTRIBUTES))
    kept = "chunks", "chunksizes", *(() if is_packed else MISSING_VALUE_ATTRIBUTES)
    shown = given.copy(deep=False)
    shown.encoding = {name: value for name, value in given.encoding.items() if name in kept}
    return shown


_SEARCH_BYTES = 96 << 20
_SMALL_ARRAY = 16 << 10
"""Up to this size, the few bytes saved are not worth a library that every reader must have."""


def suggest_all(
    source: Any,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: float | Mapping[str, float] | None = None,
    relative_error: float | Mapping[str, float] | None = None,
    readers: str | None = None,
    prefer: str = "size",
    zarr_format: int | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Suggestion]:
    """Choose codecs for every array, by its path, each ending in a checksum. `convert` takes the result.

    The same data gives the same choice every time: only the speeds in the result come from the clock.

    Args:
        source: Anything that `info` takes.
        include: As for `convert`.
        exclude: Likewise.
        max_error: The error allowed in physical units, after `scale_factor`, as are those in the result: one
            for all arrays, or a mapping from paths or glob patterns. Coordinates, bounds, flags and labels
            stay exact unless they are named.
        relative_error: Likewise, as a share of each array's range.
        readers: As for `suggest`.
        prefer: `"size"`, or `"speed"` for the smallest of the codecs that are fast.
        zarr_format: The format that must be able to store the choices. The source's by default.
        progress: Called now and then with `""`, the arrays done, and their total.
        storage_options: For a URL, as in zarr.

    Raises:
        ConfigError: A name matches no array.
    """
    with open_subset(source, Subset.parse(include, exclude), storage_options) as opened:
        nodes = require_readable_nodes(opened.nodes)
        check_zarr_format(zarr_format := zarr_format or nodes[0].document["zarr_format"])
        chooser = CodecChooser(opened.all_nodes, max_error, relative_error, readers, prefer)
        pairs = [(StoredArray(opened.location, node), None) for node in nodes if node.is_array]
        return chooser.choose_all(pairs, zarr_format, progress, MemoryBudget.parse(None))


class CodecChooser:
    """The wishes for one dataset.

    Attributes:
        bounds: The error allowed to each array that may change, in physical units.
    """

    def __init__(
        self, nodes: Sequence[Node], max_error: Any, relative_error: Any, readers: Any, prefer: str
    ) -> None:
        if prefer not in ("size", "speed"):
            raise ConfigError(f"prefer must be 'size' or 'speed', not {prefer!r}")
        self._readers, self._only_fast = parse_readers(readers), prefer == "speed"
        self.bounds = resolve_error_bounds("max_error", max_error, nodes, skip_categorical=True)
        self._shares = resolve_error_bounds("relative_error", relative_error, nodes, skip_categorical=True)

    def choose_all(
        self,
        pairs: Sequence[tuple[StoredArray, StoredArray | None]],
        zarr_format: int,
        progress: Progress | None,
        budget: MemoryBudget,
    ) -> dict[str, Suggestion]:
        """Each array comes with the array that it is to become, or with `None` if it stays as it is."""
        found: dict[str, Suggestion] = {}

        def choose(pair: tuple[StoredArray, StoredArray | None]) -> tuple[str, Suggestion]:
            return pair[0].path, self._choose(*pair, zarr_format, budget)

        def take(choice: tuple[str, Suggestion]) -> None:
            found.update([choice])
            if progress:
                progress("", len(found), len(pairs))

        TaskRunner(None).run(choose, pairs, 0, take, max_concurrent=budget.total // _SEARCH_BYTES)
        return {stored.path: found[stored.path] for stored, _ in pairs}

    def _choose(
        self, stored: StoredArray, target: StoredArray | None, zarr_format: int, budget: MemoryBudget
    ) -> Suggestion:
        array, best = stored.array, None
        if math.prod(array.shape):
            bound, share = self.bounds.get(stored.path), self._shares.get(stored.path)
            search = search_for(stored, bound, share, target, budget)
            if target is not None and budget.is_explicit:  # choose only what the conversion then has room for
                chunk_bytes = max(stored.layout().chunk_bytes, target.layout().chunk_bytes)
                room = (
                    max(0, budget.total - task_memory_bytes(0, chunk_bytes, is_remote=True))
                    + THREAD_ALLOWANCE_BYTES
                )
                search = replace(search, memory_limit=(target.layout().chunk_shape, room))
            is_small = math.prod(array.shape) * array.dtype.itemsize <= _SMALL_ARRAY
            readers = ANY_ZARR if is_small and not search.goal.max_error else self._readers
            wishes = {"readers": readers, "zarr_format": zarr_format, "only_fast": self._only_fast}
            best = replace(search, checksum=True, **wishes).smallest()  # type: ignore[arg-type]
        if best is None:  # an empty array, say. Every reader has this, and it finds damage
            codecs = [GZip(5)] if zarr_format == 2 else [GZip(5), CRC32C()]
            return Suggestion(Pipeline(codecs), 1.0, 0.0, 0.0, 0.0, common_readers(codecs, zarr_format))
        return best
