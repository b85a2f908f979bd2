"""A handle as plain values, which load under any supported Python and zarr, with no I/O."""

from typing import Any

from zarr.codecs import ShardingCodec
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.core.coerce import is_defined_by_metadata, to_picklable_codec
from codecjar.engine.cache import Cache
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import _build_store, make_store_recipe
from codecjar.metadata.formats import format_2_codecs
from codecjar.metadata.parsing import with_codec_objects

_VERSION = 1


def store_path_to_state(place: StorePath, cache: Cache | None, *, copy_memory_store: bool) -> dict[str, Any]:
    """Describe where a node is. With `copy_memory_store`, a memory store is copied, not shared."""
    recipe = make_store_recipe(place.store, place.path)
    if copy_memory_store and recipe["kind"] == "memory":
        recipe |= {"loan": None, "own": True}
    state = {"version": _VERSION, "store": recipe, "path": place.path}
    return state if cache is None else state | {"cache_bytes": cache.capacity}


def store_path_from_state(state: dict[str, Any]) -> tuple[StorePath, Cache | None]:
    if state["version"] > _VERSION:
        raise ConfigError("this handle was pickled by a newer codecjar: upgrade codecjar here")
    cache = Cache(state["cache_bytes"]) if "cache_bytes" in state else None
    return StorePath(_build_store(state["store"]), state["path"]), cache


def metadata_to_state(metadata: Any) -> dict[str, Any]:
    """Describe the metadata of an array, or of a group with what it has consolidated."""
    if not hasattr(metadata, "shape"):
        state = {"zarr_format": metadata.zarr_format, "attributes": metadata.attributes}
        if (members := compat.consolidated_members(metadata)) is not None:
            state["members"] = {name: metadata_to_state(member) for name, member in members.items()}
        return state
    document = compat.array_metadata_to_json(metadata)
    if metadata.zarr_format == 3:  # as objects: a worker may be unable to look a user's codec up by name
        document["codecs"] = list(map(_travelling, metadata.codecs))
        return {"metadata": document, "big_endian": metadata.dtype.to_native_dtype().byteorder == ">"}
    # Likewise in format 2, but by class: an instance may hold what doesn't pickle.
    foreign = [codec for codec in format_2_codecs(metadata) if not is_defined_by_metadata(codec)]
    classes = {codec.codec_id: type(codec) for codec in foreign if "<locals>" not in type(codec).__qualname__}
    return {"metadata": document, "classes": classes}


def metadata_from_state(state: dict[str, Any]) -> Any:
    if "metadata" not in state:
        members = state.get("members")
        members = members and {name: metadata_from_state(member) for name, member in members.items()}
        return compat.make_group_metadata(state["zarr_format"], state["attributes"], members)
    document = with_codec_objects(_with_classes(state["metadata"], state.get("classes", {})))
    return compat.parse_array_metadata(document, big_endian=state.get("big_endian", False))


def _travelling(codec: Any) -> Any:
    result = to_picklable_codec(codec)
    if type(codec) is ShardingCodec and (order := compat.shard_write_order(codec)) != "morton":
        result["configuration"]["subchunk_write_order"] = order  # zarr's JSON leaves it out
    return result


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
