"""The bytes of one key to and from its values, by the engine's own routines, for the tools."""

from collections.abc import Iterator, Sequence

import numpy as np

from codecjar.engine.grid import Grid
from codecjar.engine.layout import Layout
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

    async def get(self, keys: Sequence[str]) -> list[Bytes | None]:
        return [self.data]

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        self.data = None if (payload := items[0][1]) is None else own_bytes(payload)

    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        await self.put([(key, change(self.data))])


def encode_key(layout: Layout, key: str, values: Array) -> Bytes | None:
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
