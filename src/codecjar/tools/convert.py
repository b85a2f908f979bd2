"""`convert`: copy an array or a group, perhaps into another format, other codecs or other chunks."""

import hashlib
from collections import Counter
from typing import Any

from codecjar.errors import ConfigError, CorruptDataError, DataLossError
from codecjar.interop.zarr_arguments import check_format
from codecjar.stores.place import Place
from codecjar.tools.conventions import must_stay_exact
from codecjar.tools.copying import Copy
from codecjar.tools.nodes import walk
from codecjar.tools.planning import Changes, plan
from codecjar.tools.report import Progress, Report
from codecjar.tools.stored import StoredArray

_MARKER = ".codecjar-convert"


def convert(
    source: Any,
    target: Any,
    *,
    codecs: Any = None,
    zarr_format: int | None = None,
    chunks: Any = None,
    shards: Any = None,
    progress: Progress | None = None,
) -> Report:
    """Copy an array or a whole group, keeping whatever isn't given anew. The source is only read.

    It streams, and reads back what it wrote. Chunks whose bytes need no change are copied without decoding.
    The metadata is written last, so an unfinished target doesn't open: run the same call again to finish it.

    Args:
        source: A path, a URL, a zarr store, or an open array or group.
        target: A path, a URL or a store, with nothing in it.
        codecs: The new codecs. In a group, a filter or serializer is skipped for an array that it refuses,
            and a lossy one for coordinates, bounds and whatever else describes the grid.
        zarr_format: 2 or 3.
        chunks: One length for every axis, or a shape, for the arrays with that many dimensions.
        shards: The same, or `False` for none.
        progress: Called now and then with an array's path, its keys done, and their total.

    Raises:
        ConfigError: The target holds other data or overlaps the source, or the changes are impossible.
        CorruptDataError: A chunk that had to be decoded is damaged.
        DataLossError: A value would not come back from the new codecs.
    """
    if zarr_format is not None:
        check_format(zarr_format)
    old, new = Place(source, writable=False), Place(target, writable=True)
    nodes = [node for node in walk(old) if not node.is_index]  # consolidated metadata is made afresh
    for node in nodes:
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if old.overlaps(new, node.path):  # a node may be a link to somewhere else
            raise ConfigError(f"the target {new.store_path} overlaps the source: choose one outside it")
    arrays = {node.path: StoredArray(old, node) for node in nodes if node.is_array}
    grid = (tuple(given) if isinstance(given, list) else given for given in (chunks, shards))
    exact = must_stay_exact(nodes)
    memory = plan(old, nodes, arrays, Changes(codecs, zarr_format, *grid), exact)
    planned = Place(memory, writable=False)
    targets = [StoredArray(planned, node, writing=True) for node in walk(planned) if node.is_array]
    # Deepest first, and attributes before the document that they belong to: the root opens last of all.
    order = sorted(memory, key=lambda key: (-key.count("/"), key.endswith((".zarray", ".zgroup")), key))
    documents = {key: memory[key].to_bytes() for key in order}

    mode = _start(old, new, documents)
    try:
        copies = (
            Copy(arrays[a.path], a, new, mode, exact=a.path in exact and codecs is not None) for a in targets
        )
        counts = sum((copy.run(progress) for copy in copies), Counter[str]())
    except DataLossError:
        if mode == "new" and new.store.supports_deletes:  # it was empty, and this job can never finish
            new.clear()
        raise
    if mode != "compare":
        for key, data in documents.items():
            new.put({key: data})
        if new.store.supports_deletes:
            leftovers = [key for key in new.listing() if key.endswith(".partial")] if mode == "resume" else []
            new.put(dict.fromkeys([*leftovers, _MARKER]))
    return Report(
        arrays=len(targets),
        chunks=counts["stored"],
        missing=sum(array.count for array in targets) - counts["stored"],
        unprotected=tuple(
            array.path for array in targets if array.count and not array.layout().key_chain.plan.finds_damage
        ),
        copied=counts["copied"],
        resumed=counts["resumed"],
    )


def _start(source: Place, target: Place, documents: dict[str, bytes]) -> str:
    """Claim the target, and return the mode of `Copy` that suits what it holds."""
    job = hashlib.sha256(repr((source.name, documents)).encode()).hexdigest().encode()
    marker, *present = target.get([_MARKER, *documents])
    if marker is not None and bytes(marker) == job:
        return "resume"
    if marker is not None:
        raise ConfigError(f"{target.store_path} holds part of another conversion: finish that, or delete it")
    if all(key.startswith(_MARKER) for key in target.listing()):
        if target.store.supports_deletes:
            target.put({_MARKER: job})
        return "new"
    if [data and bytes(data) for data in present] == list(documents.values()):
        return "compare"  # perhaps this very job, finished
    raise ConfigError(f"the target {target.store_path} holds other data: choose an empty one")
