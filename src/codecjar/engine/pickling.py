"""A handle as plain values, which load under any supported Python and zarr, with no I/O."""

import copy
import dataclasses
from typing import Any

import zarr
from zarr.codecs import ShardingCodec
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.codecs.flavours import is_interchangeable, listed, portable
from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine.store_recipes import _build_store, recipe_for
from codecjar.errors import ConfigError

_VERSION = 1


def describe(node: Any, *, own_copy: bool = False) -> dict[str, Any]:
    """Describe an async array or group. With `own_copy`, a memory store is copied, not shared."""
    place, metadata = node.store_path, node.metadata
    recipe = recipe_for(place.store, place.path)
    if own_copy and recipe["kind"] == "memory":
        recipe |= {"loan": None, "own": True}
    state = {"version": _VERSION, "store": recipe, "path": place.path}
    if isinstance(node, zarr.AsyncGroup):
        return state | {"zarr_format": metadata.zarr_format, "attributes": metadata.attributes}
    document = compat.array_document(metadata)
    if metadata.zarr_format == 3:  # as objects: a worker may be unable to look a user's codec up by name
        document["codecs"] = list(map(_travelling, metadata.codecs))
        state["big_endian"] = node.dtype.byteorder == ">"
    else:  # likewise, but by class: an instance may hold what doesn't pickle
        foreign = [
            c for c in (*(metadata.filters or ()), *listed(metadata.compressor)) if not is_interchangeable(c)
        ]
        state["classes"] = {c.codec_id: type(c) for c in foreign if "<locals>" not in type(c).__qualname__}
    if settings := node.codec_pipeline.facts.settings:
        state["settings"] = settings
    return state | {"metadata": document, "config": dataclasses.asdict(node.config)}


def _travelling(codec: Any) -> Any:
    result = portable(codec)
    if type(codec) is ShardingCodec and (order := compat.shard_write_order(codec)) != "morton":
        result["configuration"]["subchunk_write_order"] = order  # zarr's JSON leaves it out
    return result


def reduce(node: Any, *, blocking: bool) -> tuple[Any, ...]:
    return _restore, (describe(node), blocking)


def deep_copy(node: Any, memo: dict[int, Any]) -> Any:
    return _restore(copy.deepcopy(describe(node, own_copy=True), memo), True)


def _with_classes(document: dict[str, Any], classes: dict[str, Any]) -> dict[str, Any]:
    """Build the codecs of format 2 whose classes travelled, as this process may not have registered them."""

    def built(config: Any) -> Any:
        if config is None or config["id"] not in classes:
            return config
        return classes[config["id"]].from_config({key: value for key, value in config.items() if key != "id"})

    if not classes:
        return document
    filters = document["filters"] and list(map(built, document["filters"]))
    return document | {"filters": filters, "compressor": built(document["compressor"])}


def _restore(state: dict[str, Any], blocking: bool) -> Any:
    from codecjar.engine.group import GroupHandle
    from codecjar.engine.handle import AsyncHandle, adopt

    if state["version"] > _VERSION:
        raise ConfigError("this handle was pickled by a newer codecjar: upgrade codecjar here")
    place = StorePath(_build_store(state["store"]), state["path"])
    if "metadata" not in state:
        return GroupHandle(
            compat.group_from(place, state["zarr_format"], state["attributes"]), unpickled=True
        )
    with existing_array(), with_our_names():
        metadata = compat.array_metadata(
            _with_classes(state["metadata"], state.get("classes", {})),
            big_endian=state.get("big_endian", False),
        )
    array = AsyncHandle(metadata, place, compat.known_config(state["config"]))
    array.codec_pipeline.facts.settings.update(state.get("settings", {}))  # type: ignore[attr-defined]
    array.check_on_first_use()
    return adopt(array) if blocking else array


_restore.__module__ = "codecjar"  # pickles name it there, so that this module can move
