"""The bytes of one key to and from its values, by the engine's own routines, for the tools."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from codecjar.engine.grid import Grid
from codecjar.engine.layout import SMALL_CHUNK, Layout
from codecjar.engine.planning import tasks_for
from codecjar.engine.reading import Reading
from codecjar.engine.selection import Outer
from codecjar.engine.tasks import Tasks
from codecjar.engine.writing import Writing
from codecjar.spec import Array, Bytes
from codecjar.stores.base import Change, DirectKeys, Payload, own_bytes


class _Held(DirectKeys):
    def __init__(self, data: Bytes | None) -> None:
        self.data = data

    def read(self, key: str) -> Bytes | None:
        return self.data

    def replace_unless(self, items: Sequence[tuple[str, Payload | None]], keep: object) -> list[str]:
        self.data = None if (payload := items[0][1]) is None else own_bytes(payload)
        return []

    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        await self.put([(key, change(self.data))])


def recode_keys(layout: Layout, jobs: Mapping[str, Array]) -> Iterator[tuple[str, Bytes | None, Array]]:
    """Encode keys, and yield each with its bytes and what those decode to. Small whole chunks go together."""
    is_small = layout.shard is None and layout.chunk_bytes <= SMALL_CHUNK and layout.chunk_shape != ()
    names = [key for key, values in jobs.items() if is_small and values.shape == layout.chunk_shape]
    encoded: dict[str, Bytes | None] = {}
    if names:
        stack = np.array([jobs[key] for key in names], layout.dtype)
        pieces = layout.encode(stack, [None] * len(names), lambda _: None, names.__getitem__)
        encoded = dict(zip(names, pieces, strict=True))
    stored = {key: own_bytes(data) for key, data in encoded.items() if data is not None}
    if stored:
        decoded = layout.decode(list(stored.values()), list(stored).__getitem__)
        yield from zip(stored, stored.values(), decoded, strict=True)
    for key, values in jobs.items():
        if key not in stored:
            data = None if key in encoded else _encode_key(layout, key, values)
            yield key, data, values if data is None else decode_key(layout, key, data, values)


def _encode_key(layout: Layout, key: str, values: Array) -> Bytes | None:
    """Encode the part of a key that lies inside its array. `None` means that it need not be stored."""
    held = _Held(None)
    held.run(Writing(held, layout).run(_tasks(layout, key, values, writing=True)))
    return held.data


def decode_key(layout: Layout, key: str, data: Bytes, like: Array) -> Array:
    """Decode the part of a key that has the shape of `like`."""
    held, values = _Held(data), np.empty_like(like)
    held.run(Reading(held, layout).run(_tasks(layout, key, values, writing=False)))
    return values


def _tasks(layout: Layout, key: str, values: Array, *, writing: bool) -> Iterator[Tasks]:
    grid = Grid(values.shape, layout.chunk_shape, layout.key_shape, lambda _: key)
    return tasks_for(grid, Outer(list(map(range, values.shape)), values.shape), values, writing=writing)
