"""`suggest` and `suggest_all`: find the best codecs for an array, or for each array of a dataset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np
import zarr

from codecjar._types import Element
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
from codecjar.spec import Array, ArraySpec, Shape, is_extension_dtype
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import CFEncoding, find_lossless_paths
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes, walk
from codecjar.tools.dataset.listing import find_stored_boxes
from codecjar.tools.dataset.per_array import Bound, check_error_bound, resolve_error_bounds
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
from codecjar.tools.suggest.sampling import looks_packed, sample_chunks, scan_distinct_values, scan_values
from codecjar.tools.suggest.search import CodecSearch, MemoryLimit, Suggestion, count_drawbacks

if TYPE_CHECKING:
    import xarray

_UNLIMITED_ERROR = 1e300
"""Stands in for `max_error` if only `relative_error` is given. It is finite, so that arithmetic works."""
_DEFAULT_SEARCH_MEMORY_BYTES = 1 << 30
"""This replaces the default budget, which varies by machine, so that the same data gives the same choice."""
_MEMORY_PER_SEARCH_BYTES = 96 << 20
"""What one array's search is assumed to take, in deciding how many arrays to search at once."""
_SMALL_ARRAY_BYTES = 16 << 10
"""Up to this size, the few bytes that a rarer codec saves are not worth making every reader install it."""
_MAX_PORTABLE_COORDINATE_BYTES = 16 << 20
"""Every reader needs the coordinates, whichever variable it wants. So up to this size they stay portable."""
_WORTHWHILE_SHARE = 0.01

_SourceAndTarget: TypeAlias = tuple[StoredArray, StoredArray | None]


class NotAnArrayError(ConfigError):
    """`suggest` was given a group. The command line catches this error and calls `suggest_all` instead."""


def suggest(
    array: object,
    *,
    max_error: float | None = None,
    relative_error: float | None = None,
    readers: str | None = None,
    zarr_format: int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> list[Suggestion]:
    """Try the pipelines that suit an array's dtype on chunks from all over it, and return the good ones.

    A pipeline is left out if another is at least as good in every respect: size, encoding speed, decoding
    speed, error and readers. For floats, every suggestion works with a fill value of NaN or zero.

    Args:
        array: One array: a NumPy, zarr or xarray array, an array of another library, or the path or URL of a
            zarr array or of a file that holds a single array.
        max_error: Allow lossy codecs, with this absolute bound on the error of every value in the whole
            array. The bound is in physical units, after `scale_factor`, as are the errors in the result. NaN,
            infinities and missing values stay as they are. A bound costs one pass over the whole array. By
            default all suggestions are lossless.
        relative_error: The same kind of bound, as a fraction of the range of the values. If both bounds are
            given, the tighter one applies.
        readers: `"any zarr library"` (or `"any"`) or `"zarr-python"`, to get only pipelines that these can
            read with nothing else installed. By default, as with `"plugins"`, all pipelines are tried.
        zarr_format: The format that must be able to store the pipelines. By default it is a zarr array's own
            format, and otherwise 3.
        storage_options: Options for a URL, as in zarr.

    Returns:
        At least one suggestion. The suggestion with the smallest stored size comes first.

    Raises:
        ConfigError: An argument is invalid, the array is empty, no codec can store its dtype, or `array` is
            a group.
        CorruptDataError: The array's metadata or one of the chunks that were read is damaged.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.linspace(0, 1, 1000, dtype="float32")
        >>> best = cj.suggest(values, max_error=0.01)[0]
        >>> best.ratio > 1 and best.error <= 0.01
        True
        >>> array = cj.create_array("values.zarr", data=values, codecs=best)
    """
    check_error_bound("max_error", max_error)
    check_error_bound("relative_error", relative_error)
    required_readers = parse_readers(readers, default=None)
    with _open_single_array(array, storage_options) as source:
        values = source.array if isinstance(source, StoredArray) else source
        if zarr_format is None:
            zarr_format = values.metadata.zarr_format if isinstance(values, zarr.Array) else 3
        check_zarr_format(zarr_format)
        if math.prod(values.shape) == 0:
            raise ConfigError("this array is empty, so there is nothing to try codecs on")
        search = _prepare_search(source, max_error, relative_error, may_repack=True)
    suggestions = replace(search, readers=required_readers, zarr_format=zarr_format).pareto_front()
    if not suggestions:
        raise ConfigError(f"no codec can store an array of {values.dtype}: convert it to numbers or strings")
    return suggestions


def suggest_all(
    source: object,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: float | Mapping[str, float] | None = None,
    relative_error: float | Mapping[str, float] | None = None,
    readers: str | None = None,
    prefer: str = "size",
    zarr_format: int | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> dict[str, Suggestion]:
    """Choose codecs for every array of a dataset. Every choice can detect damage, by a checksum.

    A longer, slower or less portable list of codecs is chosen only if it saves a worthwhile share of the
    whole dataset. The same data gives the same choices every time. Only the speeds in the result depend on
    timing.

    Args:
        source: A zarr array, group or store, a path or URL of one, an xarray object, an array of another
            library, or a NetCDF, HDF5, TIFF or `.npy` file.
        include: Paths or glob patterns of the arrays and groups to take. Their coordinates are included.
        exclude: Paths or glob patterns of the arrays and groups to leave out.
        max_error: The absolute error allowed: one bound for all arrays, or a mapping from paths or glob
            patterns to bounds. It is in physical units, after `scale_factor`, as are the errors in the
            result. Coordinates, bounds, flags and labels stay exact unless they are named.
        relative_error: The same kind of bound, as a fraction of the range of each array's values.
        readers: Who must be able to read the chosen codecs. By default it is `"any zarr library"` (or
            `"any"`). `"zarr-python"` also allows numcodecs' codecs. `"plugins"` gives the smallest result,
            for which a reader may have to install more than zarr.
        prefer: `"size"` for the smallest result, or `"speed"` for the smallest among the fast codecs.
        zarr_format: The format that must be able to store the choices. By default it is the source's.
        progress: Called periodically with `""`, the number of arrays that are done, and their total.
        storage_options: Options for a URL, as in zarr.

    Returns:
        One suggestion for each array, by path. `convert` accepts this mapping as its `codecs`.

    Raises:
        ConfigError: An argument is invalid, or a path or pattern matches no array.
        CorruptDataError: Metadata or one of the chunks that were read is damaged.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> group = cj.open_group("data.zarr", mode="w")
        >>> counts = group.create_array("counts", data=np.arange(1000))
        >>> choices = cj.suggest_all("data.zarr")
        >>> list(choices)
        ['counts']
        >>> report = cj.convert("data.zarr", "smaller.zarr", codecs=choices)
    """
    with open_subset(source, Subset.parse(include, exclude), storage_options) as opened:
        nodes = require_readable_nodes(opened.nodes)
        zarr_format = zarr_format or nodes[0].document["zarr_format"]
        check_zarr_format(zarr_format)
        chooser = CodecChooser(opened.all_nodes, max_error, relative_error, readers, prefer)
        pairs = [(StoredArray(opened.location, node), None) for node in nodes if node.is_array]
        choices = chooser.choose_all(pairs, zarr_format, progress, MemoryBudget.parse(None))
    return {path: choice.suggestion for path, choice in choices.items()}


class Choice(NamedTuple):
    """The codecs for one array, and the error in physical units that they were allowed, which may be 0."""

    suggestion: Suggestion
    bound: float


class _Shortlist(NamedTuple):
    """The suggestions for one array, with its size in memory, and the error that they were allowed."""

    suggestions: list[Suggestion]
    nbytes: int
    bound: float

    def stored_bytes(self, suggestion: Suggestion) -> float:
        return self.nbytes / suggestion.ratio


class CodecChooser:
    """Chooses one pipeline for each array of a dataset, for `suggest_all` and `convert`.

    `nodes` are all of the dataset's arrays and groups. The other arguments are those of `suggest_all`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        max_error: Bound | Mapping[str, Bound] | None,
        relative_error: float | Mapping[str, float] | None,
        readers: str | None,
        prefer: str,
    ) -> None:
        if prefer not in ("size", "speed"):
            raise ConfigError(f"prefer must be 'size' or 'speed', not {prefer!r}")
        self._readers = parse_readers(readers, default=ANY_ZARR)
        self._lossless_paths = find_lossless_paths(nodes)
        self._only_fast = prefer == "speed"
        self._max_errors = resolve_error_bounds("max_error", max_error, nodes, skip_categorical=True)
        self._relative_errors = resolve_error_bounds(
            "relative_error", relative_error, nodes, skip_categorical=True
        )

    def choose_all(
        self,
        pairs: Sequence[_SourceAndTarget],
        zarr_format: int,
        progress: Progress | None,
        budget: MemoryBudget,
    ) -> dict[str, Choice]:
        """Return the choice for each array, by path and in the order of `pairs`.

        Each pair has an array, and the planned array that `convert` will make of it. If the second is `None`,
        the codecs are chosen for the array's present chunks.
        """
        shortlists: dict[str, _Shortlist] = {}

        def search(pair: _SourceAndTarget) -> tuple[str, _Shortlist]:
            source, target = pair
            return source.path, self._search(source, target, zarr_format, budget)

        def record(result: tuple[str, _Shortlist]) -> None:
            path, shortlist = result
            shortlists[path] = shortlist
            if progress:
                progress("", len(shortlists), len(pairs))

        max_concurrent = budget.total // _MEMORY_PER_SEARCH_BYTES
        TaskRunner(None).run(search, pairs, 0, record, max_concurrent=max_concurrent)
        return _choose_from({source.path: shortlists[source.path] for source, _ in pairs})

    def _search(
        self, source: StoredArray, target: StoredArray | None, zarr_format: int, budget: MemoryBudget
    ) -> _Shortlist:
        nbytes = math.prod(source.array.shape) * source.array.dtype.itemsize
        if not math.prod(source.array.shape):
            return _Shortlist([_fallback_suggestion(zarr_format)], nbytes, bound=0)
        max_error = self._max_errors.get(source.path)
        relative_error = self._relative_errors.get(source.path)
        search = _prepare_search(source, max_error, relative_error, target, budget)
        if target is not None and budget.is_explicit:
            search = replace(search, memory_limit=_codec_memory_limit(source, target, budget))

        bound = search.goal.max_error * search.scale
        if bound and max_error is not None:  # Prefer the user's own number to one that was converted twice.
            bound = max_error if relative_error is None else min(max_error, bound)
        portable_up_to = (
            _MAX_PORTABLE_COORDINATE_BYTES if source.path in self._lossless_paths else _SMALL_ARRAY_BYTES
        )
        readers = ANY_ZARR if nbytes <= portable_up_to and not bound else self._readers
        search = replace(
            search, checksum=True, readers=readers, zarr_format=zarr_format, only_fast=self._only_fast
        )
        return _Shortlist(search.shortlist() or [_fallback_suggestion(zarr_format)], nbytes, bound)


def _choose_from(shortlists: Mapping[str, _Shortlist]) -> dict[str, Choice]:
    """Choose one suggestion for each array, weighing its stored size against its drawbacks.

    Each drawback must pay for itself by saving a share of the dataset's *typical* array: the mean of the
    arrays' stored sizes, weighted by those sizes. For a dataset with one large array, that is nearly the
    whole dataset. For one with many equal arrays it is one of them, since each of them then saves as much.
    """
    sizes = [shortlist.stored_bytes(shortlist.suggestions[0]) for shortlist in shortlists.values()]
    typical_bytes = sum(size * size for size in sizes) / (sum(sizes) or 1)
    bytes_per_drawback = _WORTHWHILE_SHARE * typical_bytes

    def choose(shortlist: _Shortlist) -> Choice:
        def cost(suggestion: Suggestion) -> float:
            return shortlist.stored_bytes(suggestion) + bytes_per_drawback * count_drawbacks(suggestion)

        return Choice(min(shortlist.suggestions, key=cost), shortlist.bound)

    return {path: choose(shortlist) for path, shortlist in shortlists.items()}


def _codec_memory_limit(source: StoredArray, target: StoredArray, budget: MemoryBudget) -> MemoryLimit:
    """Return how much working memory the conversion will have left for the codecs that are chosen."""
    chunk_bytes = max(source.layout().chunk_bytes, target.layout().chunk_bytes)
    free_bytes = max(0, budget.total - task_memory_bytes(0, chunk_bytes, is_remote=True))
    return MemoryLimit(target.layout().chunk_shape, free_bytes + THREAD_ALLOWANCE_BYTES)


def _fallback_suggestion(zarr_format: int) -> Suggestion:
    """Return gzip, which every reader has and which detects damage, for an array with no measured result."""
    codecs = [GZip(5)] if zarr_format == 2 else [GZip(5), CRC32C()]
    return Suggestion(
        Pipeline(codecs),
        ratio=1.0,
        encode_speed=0.0,
        decode_speed=0.0,
        error=0.0,
        readers=common_readers(codecs, zarr_format),
    )


def _prepare_search(
    source: StoredArray | Array,
    max_error: float | None,
    relative_error: float | None,
    target: StoredArray | None = None,
    budget: MemoryBudget | None = None,
    *,
    may_repack: bool = False,
) -> CodecSearch:
    """Read all that a search needs from an array, so that the search can run after the source is closed.

    Args:
        source: An array that is not empty.
        max_error: The absolute error allowed, in physical units.
        relative_error: The error allowed, as a fraction of the range of the values.
        target: The planned array that `convert` will make of `source`. If it is given, the codecs must suit
            its chunks, fill value and missing values instead of the source's.
        budget: The memory that the search may take.
        may_repack: Look for floats that were unpacked from integers. The codecs that pack them again are
            exact for these values, but a reopened array would round others. So they are offered to a user who
            reads the list, and never chosen for one who asked for no loss.
    """
    array = source.array if isinstance(source, StoredArray) else source
    destination = source if target is None else target
    spec = ArraySpec.of(array)
    missing = MissingValues()
    encoding = CFEncoding()
    if isinstance(destination, StoredArray):
        spec = ArraySpec.of(destination.array)
        missing = destination.missing_values
        encoding = destination.encoding

    budget = budget or MemoryBudget.parse(None)
    memory = budget.total if budget.is_explicit else _DEFAULT_SEARCH_MEMORY_BYTES
    stored_boxes = None
    itemsize = max(array.dtype.itemsize, 1)
    if isinstance(source, StoredArray):
        stored_boxes = find_stored_boxes(source)
        if array.dtype.hasobject:
            itemsize = element_bytes(source.layout()) * text_size_factor(source, budget)
    chunk_shape = _get_chunk_shape(destination, allow_synthetic=target is not None)
    samples = sample_chunks(array, chunk_shape, stored_boxes, memory, itemsize)

    goal = Goal(ArraySpec(samples[0].shape, array.dtype))
    special_values: tuple[Element, ...] = ()
    physical_bound = _UNLIMITED_ERROR if max_error is None else float(max_error)
    allows_error = (max_error is not None or relative_error is not None) and relative_error != 0
    is_real_number = (
        spec.dtype.kind in "iuf" and spec.dtype.itemsize <= 8 and not is_extension_dtype(spec.dtype)
    )
    source_chunk_shape = _get_chunk_shape(source, allow_synthetic=True)
    # Codecs that round must keep the fill value exact, just as they keep the missing values.
    fill_value = finite_nonzero_fill(spec)
    exact_values = missing.merge(MissingValues(() if fill_value is None else (fill_value,)))
    if allows_error and is_real_number and (bound := encoding.stored_bound(physical_bound, spec.dtype)):
        summary = scan_values(array, source_chunk_shape, stored_boxes, exact_values, memory)
        if relative_error is not None:
            half_range = summary.high / 2 - summary.low / 2  # The whole range might overflow.
            bound = min(bound, 2 * float(relative_error) * half_range)
        goal = summary.goal(goal.spec, bound, exact_values)
        special_values = summary.special_values
    elif may_repack and looks_packed(samples):
        goal = replace(
            goal,
            sentinels=tuple(value for value in exact_values.declared if np.isfinite(value)),
            distinct_values=scan_distinct_values(array, source_chunk_shape, stored_boxes, memory),
        )

    common_fill_values = (np.nan, 0) if spec.dtype.kind == "f" else ()
    return CodecSearch(
        goal,
        samples,
        fill_values=(spec.fill_value, *common_fill_values),
        missing=missing,
        special_values=special_values,
        scale=abs(encoding.scale),
    )


def _get_chunk_shape(array: StoredArray | Array, *, allow_synthetic: bool) -> Shape | None:
    """Return an array's chunk shape, or `None` if it has no regular chunks.

    A source without chunks, such as a `.npy` file, is presented as a zarr array with synthetic chunks in
    which it is read. These count only with `allow_synthetic`.
    """
    if not isinstance(array, StoredArray) or array.object_shape is None:
        return None
    is_synthetic = array.variable is not None and array.variable.chunks is None
    return None if is_synthetic and not allow_synthetic else array.array.chunks


@contextmanager
def _open_single_array(
    source: object, storage_options: Mapping[str, object] | None
) -> Iterator[StoredArray | Array]:
    """Open the argument of `suggest`. A masked array is opened like a file, so that its mask counts."""
    if not np.ma.isMaskedArray(source) and isinstance(source, np.ndarray | np.generic | list | tuple):
        yield np.asarray(source)
        return
    if is_xarray(source) and hasattr(source, "dtype"):
        source = _without_value_encoding(cast("xarray.DataArray", source))
    with open_source(source, drop_coords=True, storage_options=storage_options) as location:
        node = next(walk(location))
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            raise NotAnArrayError(
                f"{location} is not an array: give one of the arrays in it, or use suggest_all"
            )
        yield StoredArray(location, node)


def _without_value_encoding(variable: "xarray.DataArray") -> "xarray.DataArray":
    """Return a shallow copy whose encoding does not pack its values or change their dtype.

    The error bound applies to the values that the user sees, so the codecs must be tried on those. The copy's
    encoding keeps the chunks. It also keeps the missing values, unless they are in packed units.
    """
    kept_names = ["chunks", "chunksizes"]
    is_packed = any(name in variable.encoding for name in PACKING_ATTRIBUTES)
    if not is_packed:
        kept_names += MISSING_VALUE_ATTRIBUTES
    copy = variable.copy(deep=False)
    copy.encoding = {name: value for name, value in variable.encoding.items() if name in kept_names}
    return copy
