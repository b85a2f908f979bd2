"""Converts a handle to plain values and back, with no I/O.

zarr's own pickles do not load under other versions of zarr or Python. The plain values do.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

from zarr.codecs import ShardingCodec
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.codecs.serializers.round import Round
from codecjar.core.coerce import AnyCodec, is_defined_by_metadata, to_picklable_codec
from codecjar.engine.cache import Cache
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import Recipe, _build_store, make_store_recipe
from codecjar.metadata.formats import format_2_codecs
from codecjar.metadata.parsing import with_codec_objects

_STATE_VERSION = 1


class HandleState(TypedDict, total=False):
    """What the pickle of an array or a group holds. Stored pickles depend on these keys.

    Attributes:
        version: The version of this layout.
        store: The recipe for the store.
        path: The node's path in the store.
        cache_bytes: The capacity of the cache, if there is one. Its contents are not pickled.
        metadata: An array's metadata document. The absence of this key identifies a group.
        big_endian: In format 3, whether the array's dtype is big-endian, which the document does not say.
        classes: In format 2, the classes of the array's third-party codecs, by their ids.
        config: zarr's run-time settings for the array.
        settings: codecjar's settings for the array, if there are any.
        rounding: The array's `Round`, if its metadata cannot hold it.
        zarr_format: A group's format.
        attributes: A group's attributes.
        members: The metadata of a group's children, by name, if it is consolidated.
    """

    version: int
    store: Recipe
    path: str
    cache_bytes: int
    metadata: Mapping[str, object]
    big_endian: bool
    classes: dict[str, type[compat.Numcodec]]
    config: dict[str, object]
    settings: dict[str, object]
    rounding: Round
    zarr_format: compat.ZarrFormat
    attributes: JSONObject
    members: "dict[str, HandleState]"


def store_path_to_state(
    store_path: StorePath, cache: Cache | None, *, copy_memory_store: bool
) -> HandleState:
    """Describe where a node is. With `copy_memory_store`, a memory store is copied, not shared."""
    recipe = make_store_recipe(store_path.store, store_path.path)
    if copy_memory_store and recipe["kind"] == "memory":
        recipe["loan"] = None  # drop the reference to the original store
        recipe["own"] = True
    state: HandleState = {"version": _STATE_VERSION, "store": recipe, "path": store_path.path}
    if cache is not None:
        state["cache_bytes"] = cache.capacity
    return state


def store_path_from_state(state: HandleState) -> tuple[StorePath, Cache | None]:
    """Rebuild a node's store and path, and an empty cache if the node had a cache."""
    if state["version"] > _STATE_VERSION:
        raise ConfigError("this handle was pickled by a newer codecjar: upgrade codecjar here")
    cache = Cache(state["cache_bytes"]) if "cache_bytes" in state else None
    return StorePath(_build_store(state["store"]), state["path"]), cache


def metadata_to_state(metadata: compat.ZarrMetadata | compat.GroupMetadata) -> HandleState:
    """Describe the metadata of an array, or of a group together with its consolidated metadata."""
    if isinstance(metadata, compat.GroupMetadata):
        state: HandleState = {"zarr_format": metadata.zarr_format, "attributes": metadata.attributes}
        if (members := compat.consolidated_members(metadata)) is not None:
            state["members"] = {name: metadata_to_state(member) for name, member in members.items()}
        return state
    document = compat.array_metadata_to_json(metadata)
    # A worker may be unable to look a user's codec up by name, so format 3 pickles the codec objects.
    if metadata.zarr_format == 3:
        return {
            "metadata": {**document, "codecs": list(map(_codec_to_state, metadata.codecs))},
            "big_endian": metadata.dtype.to_native_dtype().byteorder == ">",
        }
    # Format 2 pickles only their classes, as an instance may hold something that does not pickle. A class
    # that is defined inside a function does not pickle either.
    classes = {
        codec.codec_id: type(codec)
        for codec in format_2_codecs(metadata)
        if not is_defined_by_metadata(codec) and "<locals>" not in type(codec).__qualname__
    }
    return {"metadata": document, "classes": classes}


def array_metadata_from_state(state: HandleState) -> compat.ZarrMetadata:
    document = with_codec_objects(_build_format_2_codecs(state["metadata"], state.get("classes", {})))
    return compat.parse_array_metadata(document, big_endian=state.get("big_endian", False))


def group_metadata_from_state(state: HandleState) -> compat.GroupMetadata:
    members = None
    if (member_states := state.get("members")) is not None:
        members = {name: _member_metadata_from_state(member) for name, member in member_states.items()}
    return compat.make_group_metadata(state["zarr_format"], state["attributes"], members)


def _member_metadata_from_state(state: HandleState) -> compat.ZarrMetadata | compat.GroupMetadata:
    return array_metadata_from_state(state) if "metadata" in state else group_metadata_from_state(state)


def _codec_to_state(codec: AnyCodec) -> object:
    state: Any = to_picklable_codec(codec)
    if type(codec) is ShardingCodec and (order := compat.shard_write_order(codec)) != "morton":
        state["configuration"]["subchunk_write_order"] = order  # zarr's JSON leaves it out
    return state


def _build_format_2_codecs(
    document: Mapping[str, Any], classes: dict[str, type[compat.Numcodec]]
) -> dict[str, Any]:
    """Instantiate the codecs whose classes were pickled, as this process may not have registered them."""

    def build(config: JSONObject | None) -> object:
        if config is None or config["id"] not in classes:
            return config
        arguments = {key: value for key, value in config.items() if key != "id"}
        return classes[str(config["id"])].from_config(arguments)

    result = dict(document)
    if classes:
        if document["filters"]:
            result["filters"] = list(map(build, document["filters"]))
        result["compressor"] = build(document["compressor"])
    return result
