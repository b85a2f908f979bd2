"""The store between two stages of a rechunking.

Each block is one object: its pieces, one for each block of the next stage that it meets, in C order, and then
where each of them ends. A piece that holds only the fill value is empty.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr.codecs

from codecjar._backports import batched
from codecjar._threads import run_in_parallel
from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.engine.grid import positions_overlapping
from codecjar.errors import ConfigError, add_key_to_errors
from codecjar.handles.read_many import read_many
from codecjar.pipeline.empty_chunks import FillValue
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec, BytesLike, Shape
from codecjar.stores.location import StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.memory_budget import empty_block

_OFFSET = np.dtype("<u8")
_FETCHED_BYTES, _FETCHED_PIECES = 16 << 20, 32


def block_region(block: Sequence[int], edges: Sequence[int], shape: Sequence[int]) -> list[range]:
    return [
        range(at * edge, min((at + 1) * edge, n)) for at, edge, n in zip(block, edges, shape, strict=True)
    ]


def overlap_slices(region: Sequence[range], outer: Sequence[range]) -> tuple[Any, ...]:
    """Return the index, in the values of `outer`, of the part that it shares with `region`."""
    axes = zip(region, outer, strict=True)
    return (*(slice(max(a.start - b.start, 0), min(a.stop, b.stop) - b.start) for a, b in axes), ...)


def read_regions(array: Any, regions: Sequence[Sequence[range]]) -> list[Array]:
    """Read parts of a zarr array, into memory that goes back to the system when it is freed."""
    selections = (tuple(slice(axis.start, axis.stop) for axis in region) for region in regions)
    return read_many(
        array, selections, out=[empty_block(list(map(len, region)), array.dtype) for region in regions]
    )


@dataclass(frozen=True)
class IntermediateArray:
    """What one stage leaves for the next.

    Attributes:
        place: Where.
        number: The stage that writes it.
        shape: The array's shape.
        write_block_shape: The shape of that stage's blocks.
        read_block_shape: The shape of the next stage's.
    """

    place: StoreLocation
    number: int
    shape: Shape
    write_block_shape: Shape
    read_block_shape: Shape

    def _key(self, block: Shape) -> str:
        return f"{self.number}/{'.'.join(map(str, block))}"

    def _pipeline(self, dtype: np.dtype) -> Pipeline:
        """A local disk is faster than any compressor."""
        codecs = [zarr.codecs.VLenBytesCodec()] * (dtype.kind == "O")
        return Pipeline([*codecs, *[Zstd(1)] * self.place.is_remote, CRC32C()])

    def put(self, block: Shape, values: Array, fill: FillValue) -> None:
        region, pipeline = (
            block_region(block, self.write_block_shape, self.shape),
            self._pipeline(values.dtype),
        )

        def parts() -> Iterator[BytesLike]:
            ends = [0]
            for following in positions_overlapping(region, self.read_block_shape):
                piece = values[
                    overlap_slices(block_region(following, self.read_block_shape, self.shape), region)
                ]
                yield (data := b"" if fill.matches_all(piece) else pipeline.encode(piece))
                ends.append(ends[-1] + len(data))
            yield np.array(ends, _OFFSET).tobytes()

        self.place.put({self._key(block): ByteStream(parts)})

    def get(self, block: Shape, stored: Iterable[Shape] | None, fill: FillValue) -> Array:
        """Put a block of the next stage together, from those `stored` or else from all that it meets."""
        region, dtype = block_region(block, self.read_block_shape, self.shape), fill.value.dtype
        values, pipeline = empty_block(list(map(len, region)), dtype), self._pipeline(dtype)
        if stored is not None:
            values[...] = fill.value

        def place_some(sources: list[Shape]) -> None:
            for source, data in zip(sources, self._fetch(block, sources), strict=True):
                part = values[
                    overlap_slices(block_region(source, self.write_block_shape, self.shape), region)
                ]
                with add_key_to_errors(f"{self.place}/{self._key(source)}"):
                    part[...] = (
                        pipeline.decode(data, ArraySpec(part.shape, dtype)) if len(data) else fill.value
                    )

        sources = list(positions_overlapping(region, self.write_block_shape) if stored is None else stored)
        each = values.nbytes // max(len(sources), 1) + 1
        count = max(1, min(_FETCHED_PIECES, min(_FETCHED_BYTES, values.nbytes // 8) // each))
        run_in_parallel(place_some, batched(sources, count if self.place.is_remote else 1))
        return values

    def _fetch(self, block: Shape, sources: list[Shape]) -> list[BytesLike]:
        def wanted(source: Shape) -> tuple[str, int, Any]:
            axes = list(
                zip(
                    block_region(source, self.write_block_shape, self.shape),
                    self.read_block_shape,
                    block,
                    strict=True,
                )
            )
            counts = [-(-axis.stop // edge) - axis.start // edge for axis, edge, _ in axes]
            number = int(np.ravel_multi_index([at - axis.start // edge for axis, edge, at in axes], counts))

            def locate(index: BytesLike) -> list[tuple[int, int]]:
                start, stop = np.frombuffer(index, _OFFSET)[number : number + 2].tolist()
                return [(start, stop)] * (stop > start)

            return self._key(source), (int(np.prod(counts)) + 1) * _OFFSET.itemsize, locate

        found = self.place.read_indexed_ranges(list(map(wanted, sources)))
        if None in found:  # taking it for empty would lose its values
            raise FileNotFoundError(f"a block has gone from {self.place}: run the conversion again")
        return [pieces[0] if pieces else b"" for pieces in found]


def temp_store_location(
    given: Any, job: str | None, storage_options: Mapping[str, Any] | None
) -> StoreLocation:
    """Return a job's own part of `temp_store`. Its name recurs, so a rerun clears up after a kill."""
    name = f"codecjar-{job or os.urandom(8).hex()}"
    if given is None:
        return StoreLocation(os.path.join(tempfile.gettempdir(), name), writable=True)
    place = StoreLocation(given, writable=True, storage_options=storage_options)
    if place.store.read_only or not place.store.supports_deletes:
        raise ConfigError(f"temp_store must be able to write and delete, and {place} cannot")
    return StoreLocation(place.store_path / name, writable=True)


@contextmanager
def clear_on_exit(place: StoreLocation) -> Iterator[None]:
    if (folder := place.local_path()) is None:
        try:
            yield
        finally:
            place.clear()
        return
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.is_symlink() or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
        raise ConfigError(f"{folder} is someone else's: give another temp_store")
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for parent in new_parents:
            with suppress(OSError):  # another job may be using it
                parent.rmdir()
