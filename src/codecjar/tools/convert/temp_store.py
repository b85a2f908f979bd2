"""The intermediate store, which carries values from one stage of a rechunking to the next.

A *stage* is one pass over an array, and a *block* is a box of values that it holds in memory at once.

A stage writes each of its blocks as one object. The block is cut into *parts*, one for each block of the next
stage that it overlaps. The object holds the encoded parts in C order, followed by an index: a zero and then
the offset at which each part ends. A part that holds only the fill value has no bytes.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import zarr.codecs

from codecjar._backports import batched, ceil_div
from codecjar._threads import run_in_parallel
from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core.coerce import AnyCodec
from codecjar.engine.grid import positions_overlapping
from codecjar.errors import ConfigError, add_key_to_errors
from codecjar.handles.arguments import StoreLike
from codecjar.pipeline.empty_chunks import FillValue
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec, BytesLike, Shape
from codecjar.stores.location import Locate, StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.blocks import block_region, overlap_slices
from codecjar.tools.memory_budget import empty_block

_OFFSET_DTYPE = np.dtype("<u8")
# These limit how much one thread fetches at once from a remote store.
_MAX_FETCH_BYTES = 16 << 20
_MAX_FETCH_PARTS = 32


def temp_store_location(
    temp_store: StoreLike | os.PathLike[str] | None,
    job_name: str | None,
    storage_options: Mapping[str, object] | None,
) -> StoreLocation:
    """Return one conversion's own folder within `temp_store`, or within the system's temporary folder.

    Every run of a conversion has the same `job_name`, so a rerun clears up what a killed run left behind.
    Without a `job_name`, the folder gets a random name.
    """
    name = f"codecjar-{job_name or os.urandom(8).hex()}"
    if temp_store is None:
        return StoreLocation(os.path.join(tempfile.gettempdir(), name), writable=True)
    location = StoreLocation(temp_store, writable=True, storage_options=storage_options)
    if location.store.read_only or not location.store.supports_deletes:
        raise ConfigError(f"temp_store must be able to write and delete, and {location} cannot")
    return StoreLocation(location.store_path / name, writable=True)


@contextmanager
def clear_on_exit(location: StoreLocation) -> Iterator[None]:
    """Delete everything under `location` on exit. A local folder is first created, for this user only."""
    folder = location.local_path()
    if folder is None:
        try:
            yield
        finally:
            location.clear()
        return
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    # The name is predictable, so another user of a shared temporary folder could have created it beforehand.
    if folder.is_symlink() or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
        raise ConfigError(f"{folder} is a symbolic link or belongs to another user: give another temp_store")
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for parent in new_parents:
            with suppress(OSError):  # Another conversion may be using this folder.
                parent.rmdir()


@dataclass(frozen=True)
class IntermediateArray:
    """The values that one stage leaves for the next, written in blocks of one shape and read in another.

    Attributes:
        location: The conversion's folder in `temp_store`.
        stage_number: The number of the stage that writes the values, which also names their subfolder.
        shape: The shape of the array.
        write_block_shape: The shape of the writing stage's blocks.
        read_block_shape: The shape of the next stage's blocks.
    """

    location: StoreLocation
    stage_number: int
    shape: Shape
    write_block_shape: Shape
    read_block_shape: Shape

    def put(self, position: Shape, values: Array, fill: FillValue) -> None:
        """Store the values of the writing stage's block at `position`."""
        region = block_region(position, self.write_block_shape, self.shape)
        pipeline = self._pipeline(values.dtype)

        def iter_bytes() -> Iterator[BytesLike]:
            offsets = [0]
            for read_position in positions_overlapping(region, self.read_block_shape):
                read_region = block_region(read_position, self.read_block_shape, self.shape)
                part = values[overlap_slices(read_region, region)]
                data = b"" if fill.matches_all(part) else pipeline.encode(part)
                yield data
                offsets.append(offsets[-1] + len(data))
            yield np.array(offsets, _OFFSET_DTYPE).tobytes()

        self.location.put({self._key(position): ByteStream(iter_bytes)})

    def get(self, position: Shape, sparse_positions: Iterable[Shape] | None, fill: FillValue) -> Array:
        """Assemble the values of the next stage's block at `position`.

        Args:
            position: The position of the block to read.
            sparse_positions: The positions of the written blocks that overlap it, if the array is sparse.
                `None` means that all the blocks that overlap it were written.
            fill: The fill value, for the elements that no part covers.
        """
        region = block_region(position, self.read_block_shape, self.shape)
        dtype = fill.value.dtype
        values = empty_block(list(map(len, region)), dtype)
        pipeline = self._pipeline(dtype)
        if sparse_positions is None:
            write_positions = list(positions_overlapping(region, self.write_block_shape))
        else:
            write_positions = list(sparse_positions)
            values[...] = fill.value

        def copy_parts(batch: list[Shape]) -> None:
            for write_position, data in zip(batch, self._fetch_parts(position, batch), strict=True):
                write_region = block_region(write_position, self.write_block_shape, self.shape)
                part = values[overlap_slices(write_region, region)]
                with add_key_to_errors(f"{self.location}/{self._key(write_position)}"):
                    if len(data):
                        part[...] = pipeline.decode(data, ArraySpec(part.shape, dtype))
                    else:
                        part[...] = fill.value

        batch_length = 1
        if self.location.is_remote:  # Several requests at once hide the latency.
            part_bytes = values.nbytes // max(len(write_positions), 1) + 1
            # Fetched parts take memory on top of the block, so limit a batch to an eighth of its size.
            fetch_bytes = min(_MAX_FETCH_BYTES, values.nbytes // 8)
            batch_length = max(1, min(_MAX_FETCH_PARTS, fetch_bytes // part_bytes))
        run_in_parallel(copy_parts, batched(write_positions, batch_length))
        return values

    def _key(self, position: Shape) -> str:
        return f"{self.stage_number}/{'.'.join(map(str, position))}"

    def _pipeline(self, dtype: np.dtype) -> Pipeline:
        codecs: list[AnyCodec] = []
        if dtype.kind == "O":
            codecs.append(zarr.codecs.VLenBytesCodec())
        if self.location.is_remote:  # A local disk is faster than any compressor.
            codecs.append(Zstd(1))
        return Pipeline([*codecs, CRC32C()])

    def _fetch_parts(self, position: Shape, write_positions: list[Shape]) -> list[BytesLike]:
        """From each of these written blocks, fetch the encoded part for the read block at `position`."""
        results = self.location.read_indexed_ranges(
            [self._part_request(position, each) for each in write_positions]
        )
        if None in results:  # Treating a missing block as empty would silently lose its values.
            raise FileNotFoundError(
                f"an intermediate block has disappeared from {self.location}: run the conversion again"
            )
        return [parts[0] if parts else b"" for parts in results]

    def _part_request(self, position: Shape, write_position: Shape) -> tuple[str, int, Locate]:
        """Return a written block's key, the size of its index, and a function that finds the part in it."""
        write_region = block_region(write_position, self.write_block_shape, self.shape)
        part_counts = []
        part_position = []
        for axis, length, index in zip(write_region, self.read_block_shape, position, strict=True):
            first_index = axis.start // length
            part_counts.append(ceil_div(axis.stop, length) - first_index)
            part_position.append(index - first_index)
        part_number = int(np.ravel_multi_index(part_position, part_counts))

        def locate(index: BytesLike) -> list[tuple[int, int]]:
            start, stop = np.frombuffer(index, _OFFSET_DTYPE)[part_number : part_number + 2].tolist()
            return [(start, stop)] if stop > start else []

        index_bytes = (int(np.prod(part_counts)) + 1) * _OFFSET_DTYPE.itemsize
        return self._key(write_position), index_bytes, locate
