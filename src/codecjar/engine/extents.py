"""How much of a chunk lies inside its array. Asked only when a codec has refused the chunk."""

import json
import re
from typing import Any

from zarr.buffer import cpu


def extent(name: str, edges: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of the real part of a chunk, whose key ends in its coordinates."""
    coordinates = [int(number) for number in re.findall(r"\d+", name)][-len(shape) :]
    if len(coordinates) != len(shape):
        return None
    inside = tuple(min(edge, n - i * edge) for i, edge, n in zip(coordinates, edges, shape, strict=True))
    return inside if min(inside, default=0) > 0 else None


async def stored_shape(store: Any, key: str) -> tuple[int, ...] | None:
    """Read the shape of the array that a chunk key belongs to. zarr tells a pipeline nothing of a resize."""
    while key:
        key = key.rpartition("/")[0]
        for name in ("zarr.json", ".zarray"):
            document = await store.get(f"{key}/{name}".lstrip("/"), cpu.buffer_prototype)
            if document is not None:
                metadata = json.loads(document.to_bytes())
                regular = metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular"
                return tuple(metadata["shape"]) if regular and "shape" in metadata else None
    return None
