"""Reading and writing through each kind of zarr store: S3, zip, memory, read-only and subclasses."""

import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, MemoryStore, ZipStore

import codecjar as cj

from helpers.stores import Watched, fsspec_store, obstore_store
from helpers.support import field

DATA = field((200, 300))


@pytest.mark.slow
@pytest.mark.parametrize("make", [fsspec_store, obstore_store])
@pytest.mark.parametrize(
    "layout", [{"chunks": (100, 200)}, {"chunks": (20, 50), "shards": (100, 200)}], ids=["plain", "sharded"]
)
def test_reads_writes_and_deletes_chunks_on_s3(engine, make, layout, s3, tmp_path):
    store = make(s3, tmp_path.name)
    model = DATA.copy()
    array = engine.create_array(store, data=DATA, compressors=[cj.Shuffle(), cj.Zlib()], **layout)
    array[90:110, ::7] = model[90:110, ::7] = 1
    array[100:, 200:] = model[100:, 200:] = 0
    np.testing.assert_array_equal(array[5:150:3, 120:], model[5:150:3, 120:])
    np.testing.assert_array_equal(array.vindex[[0, 199], [0, 3]], model[[0, 199], [0, 3]])
    np.testing.assert_array_equal(zarr.open_array(store)[...], model)
    assert not zarr.core.sync.sync(store.exists("c/1/1"))


def test_writes_and_reads_a_zip_store(engine, tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        engine.create_array(store, data=DATA, chunks=(20, 50), shards=(100, 100))
    with ZipStore(tmp_path / "a.zip") as store:
        np.testing.assert_array_equal(engine.open_array(store, mode="r")[30:170, 7], DATA[30:170, 7])


def test_requests_overlap_within_zarrs_limit(engine):
    store = Watched(MemoryStore())
    array = engine.create_array(store, data=DATA, chunks=(20, 50))
    with zarr.config.set({"async.concurrency": 7}):
        array[...]
    assert store.most_active == 7


def test_a_partial_shard_read_fetches_its_ranges_with_neighbours_merged(engine):
    store = Watched(MemoryStore())
    array = engine.create_array(
        store, data=np.arange(1, 10_001), chunks=(100,), shards=(10_000,), compressors=None
    )
    array.oindex[[150, 250, 350, 9000]]
    # One chunk alone, the index (16 bytes per chunk and a checksum), and three adjacent chunks.
    assert sorted(size for _, size in store.gets) == [800, 100 * 16 + 4, 3 * 800]


def test_many_scattered_chunks_take_few_requests():
    store = Watched(MemoryStore())
    array = cj.create_array(store, data=DATA, chunks=(10, 10), shards=(200, 300), compressors=None)
    np.testing.assert_array_equal(array[15:125, 35:145], DATA[15:125, 35:145])
    assert len(store.gets) <= 5
    # The selection touches 12 by 12 chunks of 400 bytes. At most twice as much may be fetched.
    assert sum(size for _, size in store.gets[1:]) <= 2 * 12 * 12 * 400


def test_a_subclass_of_a_local_store_keeps_its_methods(engine, tmp_path):
    class Renaming(LocalStore):
        async def get(self, key, prototype=None, byte_range=None):
            return await super().get(key + ".x", prototype, byte_range)

        async def set(self, key, value):
            await super().set(key + ".x", value)

    array = engine.create_array(Renaming(tmp_path), data=DATA, chunks=(200, 300))
    np.testing.assert_array_equal(array[...], DATA)
    assert (tmp_path / "c/0/0.x").exists()


@pytest.mark.parametrize("kind", ["local", "memory", "wrapped"])
def test_a_read_only_store_refuses_every_change(engine, kind, tmp_path):
    store = LocalStore(tmp_path) if kind == "local" else MemoryStore()
    writable = engine.create_array(store, data=DATA)
    arrays = [
        engine.open_array(Watched(store.with_read_only(True)) if kind == "wrapped" else store, mode="r")
    ]
    for array in [*arrays, cj.open_array(writable, mode="r")]:
        for selection, value in (..., 1), (..., 0), (([0], [0]), 1):
            with pytest.raises(ValueError, match="read-only"):
                array[selection] = value
        with pytest.raises(ValueError, match="read-only"):
            array.resize((1, 1))
    np.testing.assert_array_equal(writable[...], DATA)


def test_a_store_error_is_not_reported_as_corrupt_data(engine):
    class Failing(MemoryStore):
        async def get(self, key, prototype=None, byte_range=None):
            if key.startswith("c/"):
                raise ConnectionError("gone")
            return await super().get(key, prototype, byte_range)

    with pytest.raises(ConnectionError):
        engine.create_array(Failing(), data=DATA, chunks=(20, 50))[...]


@pytest.mark.parametrize("wrap", [lambda store: store, Watched])
def test_a_memory_store_holds_its_own_copy(engine, wrap):
    data = DATA.copy()
    array = engine.create_array(wrap(MemoryStore()), data=data, chunks=data.shape, compressors=None)
    data[...] = 0
    array[...].fill(0)
    np.testing.assert_array_equal(array[...], DATA)
