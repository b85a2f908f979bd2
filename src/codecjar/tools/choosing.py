"""`suggest_all`: one choice of codecs for every array of a dataset."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from codecjar.codecs.checksums import CRC32C
from codecjar.codecs.compressors.deflate import GZip
from codecjar.codecs.traits import ANY_ZARR
from codecjar.errors import ConfigError
from codecjar.interop.zarr_arguments import check_format
from codecjar.pipeline.value import Pipeline
from codecjar.tools.bounds import bounds_by_path
from codecjar.tools.budget import THREAD_ALLOWANCE, Budget, task_bytes
from codecjar.tools.nodes import Node, readable_nodes
from codecjar.tools.readers import parse_readers, readers_of
from codecjar.tools.report import Progress
from codecjar.tools.running import Runner
from codecjar.tools.search import Suggestion
from codecjar.tools.stored import StoredArray
from codecjar.tools.subset import Patterns, Subset, opened_subset
from codecjar.tools.suggest import search_for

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
    with opened_subset(source, Subset.parse(include, exclude), storage_options) as opened:
        nodes = readable_nodes(opened.nodes)
        check_format(zarr_format := zarr_format or nodes[0].document["zarr_format"])
        chooser = Chooser(opened.all_nodes, max_error, relative_error, readers, prefer)
        pairs = [(StoredArray(opened.place, node), None) for node in nodes if node.is_array]
        return chooser.choose_all(pairs, zarr_format, progress, Budget.parse(None))


class Chooser:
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
        self.bounds = bounds_by_path("max_error", max_error, nodes, cautious=True)
        self._shares = bounds_by_path("relative_error", relative_error, nodes, cautious=True)

    def choose_all(
        self,
        pairs: Sequence[tuple[StoredArray, StoredArray | None]],
        zarr_format: int,
        progress: Progress | None,
        budget: Budget,
    ) -> dict[str, Suggestion]:
        """Each array comes with the array that it is to become, or with `None` if it stays as it is."""
        found: dict[str, Suggestion] = {}

        def choose(pair: tuple[StoredArray, StoredArray | None]) -> tuple[str, Suggestion]:
            return pair[0].path, self._choose(*pair, zarr_format, budget)

        def take(choice: tuple[str, Suggestion]) -> None:
            found.update([choice])
            if progress:
                progress("", len(found), len(pairs))

        Runner(None).run(choose, pairs, 0, take, at_once=budget.total // _SEARCH_BYTES)
        return {stored.path: found[stored.path] for stored, _ in pairs}

    def _choose(
        self, stored: StoredArray, target: StoredArray | None, zarr_format: int, budget: Budget
    ) -> Suggestion:
        array, best = stored.array, None
        if math.prod(array.shape):
            bound, share = self.bounds.get(stored.path), self._shares.get(stored.path)
            search = search_for(stored, bound, share, target, budget)
            if target is not None and budget.is_given:  # choose only what the conversion then has room for
                chunk_bytes = max(stored.layout().chunk_bytes, target.layout().chunk_bytes)
                room = max(0, budget.total - task_bytes(0, chunk_bytes, is_remote=True)) + THREAD_ALLOWANCE
                search = replace(search, memory_limit=(target.layout().chunk_shape, room))
            is_small = math.prod(array.shape) * array.dtype.itemsize <= _SMALL_ARRAY
            readers = ANY_ZARR if is_small and not search.goal.max_error else self._readers
            wishes = {"readers": readers, "zarr_format": zarr_format, "only_fast": self._only_fast}
            best = replace(search, checksum=True, **wishes).smallest()  # type: ignore[arg-type]
        if best is None:  # an empty array, say. Every reader has this, and it finds damage
            codecs = [GZip(5)] if zarr_format == 2 else [GZip(5), CRC32C()]
            return Suggestion(Pipeline(codecs), 1.0, 0.0, 0.0, 0.0, readers_of(codecs, zarr_format))
        return best
