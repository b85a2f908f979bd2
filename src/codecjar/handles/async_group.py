"""zarr's async group, changed so that codecjar parses the metadata of its arrays.

zarr looks codecs up by name in its registry, and fails on those that only codecjar has. So the code here
replaces such names with codec objects before zarr sees a document.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from functools import partial

import zarr
import zarr.api.asynchronous
from zarr.abc.store import ByteRequest, Store
from zarr.storage import StoreLike, StorePath, WrapperStore

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.metadata.parsing import parse_group, prepare_existing_metadata

_FORMAT_2_NODE_TYPES = {".zarray": "array", ".zgroup": "group"}


class AsyncGroup(zarr.AsyncGroup):
    """Overrides `from_dict`, with which zarr builds every group, and `getitem`, which opens every member."""

    @classmethod
    def from_dict(cls, store_path: StorePath, data: JSONObject) -> zarr.AsyncGroup:
        with compat.ignore_numcodecs_warning():
            return parse_group(data, partial(super().from_dict, store_path))

    async def getitem(self, key: str) -> compat.ZarrAsyncArray | zarr.AsyncGroup:
        if self.metadata.consolidated_metadata is not None:  # `from_dict` has parsed the members already
            return await super().getitem(key)
        path = self.store_path / key
        document = await _read_document(path, self.metadata.zarr_format)
        if document is None:
            raise KeyError(key)
        if document.get("node_type") == "group":
            return self.from_dict(path, document)
        if document.get("node_type") != "array":
            return await super().getitem(key)  # zarr reports what is wrong with the document
        with compat.ignore_numcodecs_warning():
            return zarr.AsyncArray(prepare_existing_metadata(document), path)

    async def create_hierarchy(
        self,
        nodes: dict[str, compat.ZarrMetadata | compat.GroupMetadata],
        *,
        overwrite: bool = False,
    ) -> AsyncIterator[tuple[str, zarr.AsyncGroup | compat.ZarrAsyncArray]]:
        """Create several nodes at once.

        zarr parses any existing nodes at those paths without calling `getitem`, so it gets a view of the
        store that hides their codecs. The new nodes are then attached to the real store.
        """
        store = self.store_path.store
        view = zarr.AsyncGroup(self.metadata, StorePath(_WithoutCodecs(store), self.path))
        async for name, node in view.create_hierarchy(nodes, overwrite=overwrite):
            store_path = StorePath(store, node.path)
            if isinstance(node, zarr.AsyncArray):
                yield name, zarr.AsyncArray(node.metadata, store_path)
            else:
                yield name, zarr.AsyncGroup(node.metadata, store_path)


class _WithoutCodecs(WrapperStore[Store]):
    """A view of a store in which every array is a plain scalar, and no group has consolidated metadata."""

    async def get(
        self, key: str, prototype: compat.BufferPrototype, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None:
        data = await super().get(key, prototype, byte_range)
        name = key.rpartition("/")[2]
        if data is None or name not in ("zarr.json", ".zarray"):
            return data
        document = json.loads(data.to_bytes())
        if document.get("node_type") == "group":
            document.pop("consolidated_metadata", None)
            return compat.to_buffer(json.dumps(document).encode())
        scalar_store: dict[str, compat.Buffer] = {}
        await zarr.api.asynchronous.create_array(
            scalar_store, shape=(), dtype="u1", zarr_format=document["zarr_format"]
        )
        return scalar_store[name]


async def _read_document(path: StorePath, zarr_format: int) -> JSONObject | None:
    """Return a node's metadata, with `attributes` and `node_type` as in format 3.

    The result is `None` if there is no node at the path, and empty if the metadata is not a JSON object.
    """
    names = ["zarr.json"] if zarr_format == 3 else [".zarray", ".zgroup", ".zattrs"]
    buffers = await asyncio.gather(*((path / name).get() for name in names))
    stored = {name: data.to_bytes() for name, data in zip(names, buffers, strict=True) if data is not None}
    attributes = stored.pop(".zattrs", b"{}")
    if not stored:
        return None
    name, text = next(iter(stored.items()))  # if there are both, `.zarray` wins over `.zgroup`
    document = json.loads(text)
    if not isinstance(document, dict):
        return {}
    if zarr_format == 2:
        document |= {"attributes": json.loads(attributes), "node_type": _FORMAT_2_NODE_TYPES[name]}
    return document


async def consolidate_metadata(store: StoreLike) -> None:
    """Do what `zarr.consolidate_metadata` does, but without looking every codec up in zarr's registry."""
    root = await AsyncGroup.open(store, zarr_format=None, use_consolidated=False)
    metadata = await _collect_metadata(root)
    for name, data in metadata.to_buffer_dict(compat.CPU_BUFFER_PROTOTYPE).items():
        await (root.store_path / name).set(data)


async def _collect_metadata(group: zarr.AsyncGroup) -> compat.GroupMetadata:
    """Return a group's metadata, consolidated afresh from the stored metadata of all its descendants."""
    plain = compat.make_group_metadata(group.metadata.zarr_format, group.metadata.attributes, None)
    members = {
        name: await _collect_metadata(node) if isinstance(node, zarr.AsyncGroup) else node.metadata
        async for name, node in AsyncGroup(plain, group.store_path).members()
    }
    return compat.make_group_metadata(plain.zarr_format, plain.attributes, dict(sorted(members.items())))
