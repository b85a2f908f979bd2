"""zarr's async group, with its arrays' metadata parsed by us."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import zarr
import zarr.api.asynchronous
from zarr.abc.store import Store
from zarr.storage import StorePath, WrapperStore

from codecjar import _zarr_compat as compat
from codecjar.metadata.parsing import with_codec_objects


class AsyncGroup(zarr.AsyncGroup):
    """zarr builds every group with `from_dict`, and finds every member with `getitem`."""

    @classmethod
    def from_dict(cls, store_path: StorePath, data: dict[str, Any]) -> zarr.AsyncGroup:
        with compat.ignore_numcodecs_warning():
            return super().from_dict(store_path, with_codec_objects(data))

    async def getitem(self, key: str) -> Any:
        if self.metadata.consolidated_metadata is not None:  # which `from_dict` has parsed
            return await super().getitem(key)
        path = self.store_path / key
        document = await _read_document(path, self.metadata.zarr_format)
        if document is None:
            raise KeyError(key)
        if document.get("node_type") == "group":
            return self.from_dict(path, document)
        if document.get("node_type") != "array":
            return await super().getitem(key)  # zarr says what is wrong with it
        with compat.ignore_numcodecs_warning():
            return zarr.AsyncArray(with_codec_objects(document), path)  # type: ignore[call-overload]

    async def create_hierarchy(self, nodes: Any, *, overwrite: bool = False) -> AsyncIterator[Any]:
        """zarr parses the nodes that are in the way by itself, so it is shown them without their codecs."""
        store = self.store_path.store
        outline = zarr.AsyncGroup(self.metadata, StorePath(_WithoutCodecs(store), self.path))
        async for name, node in outline.create_hierarchy(nodes, overwrite=overwrite):
            kind: Any = zarr.AsyncArray if isinstance(node, zarr.AsyncArray) else zarr.AsyncGroup
            yield name, kind(node.metadata, StorePath(store, node.path))


class _WithoutCodecs(WrapperStore[Store]):
    """A view of a store in which every array is a plain scalar, and no group has consolidated metadata."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data, name = await super().get(key, prototype, byte_range), key.rpartition("/")[2]
        if data is None or name not in ("zarr.json", ".zarray"):
            return data
        document = json.loads(data.to_bytes())
        if document.get("node_type") == "group":
            document.pop("consolidated_metadata", None)
            return compat.to_buffer(json.dumps(document).encode())
        scalar: dict[str, Any] = {}
        await zarr.api.asynchronous.create_array(
            scalar, shape=(), dtype="u1", zarr_format=document["zarr_format"]
        )
        return scalar[name]


async def _read_document(path: StorePath, zarr_format: int) -> dict[str, Any] | None:
    """Return a node's metadata, with its attributes and `node_type` as in format 3, if there is a node."""
    names = ["zarr.json"] if zarr_format == 3 else [".zarray", ".zgroup", ".zattrs"]
    buffers = await asyncio.gather(*((path / name).get() for name in names))
    found = {name: data.to_bytes() for name, data in zip(names, buffers, strict=True) if data is not None}
    attributes = found.pop(".zattrs", b"{}")
    if not found:
        return None
    name, text = next(iter(found.items()))
    document = json.loads(text)
    if not isinstance(document, dict):
        return {}
    if zarr_format == 2:
        document |= {"attributes": json.loads(attributes), "node_type": _NODE_TYPES[name]}
    return document


_NODE_TYPES = {".zarray": "array", ".zgroup": "group"}


async def consolidate_metadata(store: Any) -> None:
    """Like `zarr.consolidate_metadata`, which would look every codec up in zarr's registry."""

    async def with_members(group: zarr.AsyncGroup) -> Any:
        plain = compat.make_group_metadata(group.metadata.zarr_format, group.metadata.attributes, None)
        members = {
            name: await with_members(node) if isinstance(node, zarr.AsyncGroup) else node.metadata
            async for name, node in AsyncGroup(plain, group.store_path).members()
        }
        return compat.make_group_metadata(plain.zarr_format, plain.attributes, dict(sorted(members.items())))

    root = await AsyncGroup.open(store, zarr_format=None, use_consolidated=False)
    for name, data in (await with_members(root)).to_buffer_dict(compat.CPU_BUFFER_PROTOTYPE).items():
        await (root.store_path / name).set(data)
