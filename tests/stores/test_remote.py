"""Remote stores: faulty range replies, shards that change during a read, and limits on concurrency."""

import numpy as np
import pytest
import zarr
from zarr.storage import MemoryStore

import codecjar as cj

from helpers.http_server import Server, through_fsspec, through_obstore
from helpers.stores import Watched, obstore_store

DATA = np.arange(1, 1601, dtype="i4").reshape(40, 40)
clients = pytest.mark.parametrize("client", [through_fsspec, through_obstore])


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running


def create_sharded(store, data=DATA, location="end", **options):
    shards = {"shape": (40, 20), "index_location": location}
    options.setdefault("compressors", [cj.CRC32C()])
    return cj.create_array(store, data=data, chunks=(5, 5), shards=shards, **options)


@clients
@pytest.mark.parametrize("ranges", ["kept", "ignored", "short"])
@pytest.mark.parametrize("location", ["start", "end"])
def test_range_replies_of_the_wrong_length_still_give_the_right_values(
    engine, client, ranges, location, server
):
    create_sharded(server.folder, location=location)
    server.ranges = ranges
    array = engine.open_array(client(server.url), mode="r")
    for selection in np.s_[12, 7], np.s_[31:38, 16:24], np.s_[::9, 3], np.s_[...]:
        np.testing.assert_array_equal(array[selection], DATA[selection])


@clients
def test_a_server_may_begin_to_ignore_ranges_after_the_index(client, server):
    create_sharded(server.folder)
    server.before = lambda count: setattr(server, "ranges", "kept" if count == 1 else "ignored")
    assert cj.open_array(client(server.url), mode="r")[12, 7] == DATA[12, 7]


@clients
@pytest.mark.parametrize("kept", [0, 100, -40])
def test_a_truncated_shard_is_reported_as_corrupt(client, kept, server):
    create_sharded(server.folder, location="start")
    path = server.folder / "c/0/0"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(cj.CorruptDataError, match="c/0/0"):
        cj.open_array(client(server.url), mode="r")[39, 19]


@pytest.mark.parametrize("heeds_if_match", [True, False])
@pytest.mark.parametrize("rewrites", [1, 100])
def test_a_shard_that_is_rewritten_during_a_read_gives_the_right_values(
    engine, heeds_if_match, rewrites, server
):
    writer = create_sharded(server.folder)

    def move_every_chunk(count):
        """On every second request, add or remove the first chunk, which shifts all the others."""
        if count % 2 == 0 and count <= 2 * rewrites:
            writer[:5, :5] = count // 2 % 2 == 0

    server.before = move_every_chunk
    server.heeds_if_match = heeds_if_match
    array = engine.open_array(through_obstore(server.url), mode="r")
    np.testing.assert_array_equal(array[10:15, 5:10], DATA[10:15, 5:10])
    assert 2 < len(server.requests) < 12


def test_a_shard_index_with_an_etag_is_cached_until_the_shard_changes(server):
    writer = create_sharded(server.folder)
    writer[35:, :5] = 0
    array = cj.open_array(through_obstore(server.url), mode="r")
    assert [array[12, 7], array[22, 7], array[3, 3]] == [DATA[12, 7], DATA[22, 7], DATA[3, 3]]
    assert len(server.requests) == 1 + 3  # the index once, and three chunks
    writer[35:, :5] = 9
    assert array[36, 1] == 9
    writer[:5, :5] = 0
    assert [array[12, 7], array[3, 3]] == [DATA[12, 7], 0]
    writer[...] = 0
    assert array[12, 7] == 0


def test_a_cached_shard_index_is_refreshed_after_another_writer_on_s3(s3, tmp_path):
    writer = create_sharded(obstore_store(s3, tmp_path.name))
    reader = cj.open_array(obstore_store(s3, tmp_path.name))
    assert reader[12, 7] == DATA[12, 7]
    writer[:5, :5] = 0
    assert [reader[12, 7], reader[0, 0]] == [DATA[12, 7], 0]


def test_a_shard_index_without_an_etag_is_not_cached(server):
    writer = create_sharded(server.folder)
    array = cj.open_array(through_fsspec(server.url), mode="r")
    assert array[12, 7] == DATA[12, 7]
    writer[:5, :5] = 0
    assert array[12, 7] == DATA[12, 7]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"chunks": (2, 4)}, {"chunks": (1, 4), "shards": (2, 4)}])
@pytest.mark.parametrize(("setting", "expected"), [({}, 64), ({"async.concurrency": 100}, 100)])
def test_the_number_of_concurrent_requests_is_64_unless_configured(engine, layout, setting, expected):
    store = Watched(MemoryStore(), delay=0.25)
    array = engine.create_array(store, data=DATA, **layout)
    with zarr.config.set(setting):
        np.testing.assert_array_equal(array[::2], DATA[::2])
    assert store.most_active == expected


def test_concurrent_requests_for_large_chunks_are_limited_to_128_mib():
    store = Watched(MemoryStore(), delay=0.05)
    array = cj.create_array(store, shape=(40, 16 << 20), chunks=(1, 16 << 20), dtype="u1", fill_value=3)
    assert array[:, 0].tolist() == [3] * 40
    assert store.most_active == 128 // 16
