"""Reading part of a large chunk fetches and decodes only that part, and is as safe as reading all of it."""

import os

import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
import zstandard
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from zarr.storage import LocalStore

import codecjar as cj
from codecjar.codecs.compressors import zstd as zstd_module

from helpers.http_server import Server, through_fsspec, through_obstore
from helpers.stores import Watched
from helpers.support import field

SHAPE = (128, 256, 128)  # 16 MiB, in planes of 128 KiB
PLANE_BYTES = 1 << 17
PARTS = [np.s_[0], np.s_[127], np.s_[30:34, 100:140, 5:60], np.s_[:, 7, 9], np.s_[3::50, ::9]]
BLOSC = BloscCodec(cname="lz4", shuffle="shuffle")
CODEC_LISTS = {
    "uncompressed": [],
    "blosc": [BLOSC],
    "blosc that only copies": [BloscCodec(clevel=0)],
    "blosc and checksum": [BLOSC, Crc32cCodec()],
    "zstd": [ZstdCodec(level=1)],
}


@pytest.fixture(scope="module")
def data():
    return field(SHAPE).round(1)


def write(folder, data, compressors, **options):
    """Store an array as one chunk with plain zarr, and return the chunk's file."""
    zarr.create_array(
        folder, data=data, chunks=data.shape, compressors=compressors, overwrite=True, **options
    )
    return folder / "c/0/0/0"


def flip_a_bit(path, position):
    stored = bytearray(path.read_bytes())
    stored[position] ^= 1
    path.write_bytes(stored)


@pytest.fixture
def blosc_output(monkeypatch):
    """The number of bytes that each call of Blosc's decoder has produced."""
    sizes = []
    decompress = numcodecs.blosc.decompress

    def record(source, target):
        sizes.append(int.from_bytes(bytes(source[4:8]), "little"))
        return decompress(source, target)

    monkeypatch.setattr(numcodecs.blosc, "decompress", record)
    return sizes


@pytest.mark.parametrize("codecs", CODEC_LISTS)
def test_parts_of_a_large_chunk_are_right(tmp_path, engine, data, codecs):
    write(tmp_path, data, CODEC_LISTS[codecs])
    array = engine.open_array(tmp_path)
    for part in [*PARTS, ...]:
        np.testing.assert_array_equal(array[part], data[part])
    for result, part in zip(cj.read_many(array, PARTS), PARTS, strict=True):
        np.testing.assert_array_equal(result, data[part])


@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz", "zlib"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_reads_parts_of_tensorstores_blosc_chunks_whose_last_block_is_short(tmp_path, cname, shuffle):
    values = field((301, 1003), "f8").round(0)
    compressor = {"id": "blosc", "cname": cname, "clevel": 1, "shuffle": shuffle}
    metadata = {"shape": values.shape, "chunks": values.shape, "dtype": ">f8", "compressor": compressor}
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(values).result()
    array = cj.open_array(tmp_path)
    for part in np.s_[0], np.s_[300], np.s_[300, -1], np.s_[::100, 5:9], np.s_[250:]:
        np.testing.assert_array_equal(array[part], values[part])


@pytest.mark.parametrize("shards", [None, (256, 256, 128)])
@pytest.mark.parametrize("checksums", [[], [Crc32cCodec()]])
def test_blosc_decodes_only_the_blocks_of_a_plane(tmp_path, engine, data, blosc_output, shards, checksums):
    write(tmp_path, data, [BLOSC, *checksums], shards=shards)
    array = engine.open_array(tmp_path)
    for read in lambda: array[50], lambda: cj.read_many(array, [50, 50])[0], lambda: array.oindex[[50]][0]:
        blosc_output.clear()
        np.testing.assert_array_equal(read(), data[50])
        assert 0 < sum(blosc_output) <= 1 << 20


def test_a_cache_that_can_hold_the_chunk_gets_all_of_it(tmp_path, data, blosc_output):
    write(tmp_path, data, [BLOSC])
    array = cj.open_array(tmp_path, cache_bytes=2 * data.nbytes)
    np.testing.assert_array_equal([array[3], array[90]], data[[3, 90]])
    assert blosc_output == [data.nbytes]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of the bytes read")
@pytest.mark.parametrize("codecs", ["uncompressed", "blosc"])
def test_a_plane_reads_little_of_the_file(tmp_path, engine, data, codecs):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    path = write(tmp_path, data, CODEC_LISTS[codecs])
    array = engine.open_array(tmp_path)
    array[1]
    before = bytes_read()
    array[50]
    assert bytes_read() - before < path.stat().st_size / 10


@pytest.mark.parametrize("missing", [["preadv"], ["preadv", "pread"]])
def test_works_without_the_system_calls_that_windows_lacks(tmp_path, data, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    for codecs in [], [BLOSC]:
        write(tmp_path, data, codecs)
        for part in PARTS:
            np.testing.assert_array_equal(cj.open_array(tmp_path)[part], data[part])


def test_a_series_along_the_axis_that_a_transpose_makes_contiguous_is_one_short_request(tmp_path, data):
    write(tmp_path, data, [], filters=[TransposeCodec(order=(1, 2, 0))], serializer=BytesCodec(endian="big"))
    store = Watched(LocalStore(tmp_path))
    np.testing.assert_array_equal(cj.open_array(store)[:, 7, 9], data[:, 7, 9])
    assert sorted(size for _, size in store.gets) == [1, 128 * 4]  # the single byte checks the length


# Damage


@pytest.mark.parametrize(
    "codecs",
    [[BLOSC, Crc32cCodec()], [ZstdCodec(level=1, checksum=True)], [GzipCodec(level=1)], [Crc32cCodec()]],
    ids=["blosc", "zstd", "gzip", "checksum alone"],
)
def test_a_checksum_covers_bytes_that_the_read_does_not_need(tmp_path, engine, data, codecs):
    flip_a_bit(write(tmp_path, data[:16], codecs), -100)
    with pytest.raises(cj.CorruptDataError, match="c/0/0/0"):
        engine.open_array(tmp_path)[0]


@pytest.mark.parametrize("codecs", CODEC_LISTS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_truncated_chunk_or_one_of_another_size_is_refused(tmp_path, data, codecs, is_remote):
    other_chunk = write(tmp_path, data[:127], CODEC_LISTS[codecs]).read_bytes()
    path = write(tmp_path, data, CODEC_LISTS[codecs])
    array = cj.open_array(Watched(LocalStore(tmp_path)) if is_remote else tmp_path)
    for stored in path.read_bytes()[:-1], b"", other_chunk:
        path.write_bytes(stored)
        with pytest.raises(cj.CorruptDataError, match="c/0/0/0"):
            array[0]


def test_verify_finds_damage_that_a_partial_read_never_reaches(tmp_path, data):
    path = write(tmp_path, data, [BLOSC])
    stored = bytearray(path.read_bytes())
    block_size = int.from_bytes(stored[8:12], "little")
    last_block = int(np.frombuffer(stored, "<u4", data.nbytes // block_size, offset=16)[-1])
    stored[last_block : last_block + 4] = b"\xff\xff\xff\x7f"
    path.write_bytes(stored)
    np.testing.assert_array_equal(cj.open_array(tmp_path)[0], data[0])
    assert not cj.verify(tmp_path).ok
    with pytest.raises(cj.CorruptDataError):
        cj.open_array(tmp_path)[-1]


def damage_the_last_blosc_block(path):
    """Damage a file that begins with a Blosc frame, which is a chunk or a shard with its index at the end."""
    stored = bytearray(path.read_bytes())
    size, block_size = np.frombuffer(stored, "<u4", 2, offset=4).tolist()
    last_block = int(np.frombuffer(stored, "<u4", size // block_size, offset=16)[-1])
    stored[last_block : last_block + 4] = b"\xff\xff\xff\x7f"
    path.write_bytes(stored)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("length", [4, 20], ids=["one chunk", "two chunks"])
def test_reading_all_of_an_edge_chunk_finds_damage_anywhere_in_it(tmp_path, engine, data, length, is_sharded):
    chunks = (16, 256, 128)
    shards = chunks if is_sharded else None
    zarr.create_array(tmp_path, data=data[:length], chunks=chunks, shards=shards, compressors=[BLOSC])
    key = f"c/{length // 16}/0/0"
    damage_the_last_blosc_block(tmp_path / key)
    array = engine.open_array(tmp_path)
    np.testing.assert_array_equal(array[length - 1], data[length - 1])
    with pytest.raises(cj.CorruptDataError, match=key):
        array[...]
    with pytest.raises(cj.CorruptDataError, match=key):
        cj.read_many(array, [...])


@pytest.mark.parametrize("target_length", [1, 16])
def test_convert_finds_damage_anywhere_in_an_edge_chunk(tmp_path, data, target_length):
    zarr.create_array(tmp_path / "source", data=data[:4], chunks=(16, 256, 128), compressors=[BLOSC])
    damage_the_last_blosc_block(tmp_path / "source/c/0/0/0")
    with pytest.raises(cj.CorruptDataError, match="c/0/0/0"):
        cj.convert(
            tmp_path / "source", tmp_path / "target", chunks=(target_length, 256, 128), codecs=[cj.LZ4()]
        )


@pytest.mark.parametrize("shape", [(8, 256, 127), (9, 256, 128)])
def test_a_zstd_frame_that_declares_no_size_is_refused_if_it_has_another(tmp_path, data, shape):
    path = write(tmp_path, data[:8], CODEC_LISTS["zstd"])
    compress = zstandard.ZstdCompressor(write_content_size=False).compress
    array = cj.open_array(tmp_path)
    path.write_bytes(compress(data[:8].tobytes()))
    np.testing.assert_array_equal(array[1], data[1])
    path.write_bytes(compress(field(shape).tobytes()))
    with pytest.raises(cj.CorruptDataError, match="c/0/0/0"):
        array[1]


@pytest.mark.parametrize("compressor", [cj.GZip(), cj.Zlib()], ids=repr)
@pytest.mark.parametrize("shape", [(8, 256, 127), (9, 256, 128)])
def test_a_deflated_chunk_of_another_size_is_refused_despite_its_checksum(tmp_path, data, compressor, shape):
    codecs = [compressor, cj.CRC32C()]
    array = cj.create_array(tmp_path, data=data[:8], chunks=(8, 256, 128), codecs=codecs)
    np.testing.assert_array_equal(array[1], data[1])
    (tmp_path / "c/0/0/0").write_bytes(cj.Pipeline(codecs).encode(field(shape)))
    with pytest.raises(cj.CorruptDataError, match="c/0/0/0"):
        array[1]


def test_a_store_that_fails_is_not_reported_as_damage(tmp_path, data, monkeypatch):
    write(tmp_path, data, [BLOSC])
    array = cj.open_array(tmp_path)
    pread = os.pread

    def fail_after_the_header(descriptor, length, start):
        if start:
            raise OSError(5, "Input/output error")
        return pread(descriptor, length, start)

    monkeypatch.setattr(os, "pread", fail_after_the_header)
    with pytest.raises(OSError, match="Input/output error"):
        array[0]


# Remote stores


@pytest.mark.parametrize("shards", [None, (256, 256, 128)])
@pytest.mark.parametrize("codecs", ["uncompressed", "blosc"])
def test_a_plane_fetches_little_from_a_remote_store(tmp_path, engine, data, codecs, shards):
    path = write(tmp_path, data, CODEC_LISTS[codecs], shards=shards)
    store = Watched(LocalStore(tmp_path))
    np.testing.assert_array_equal(engine.open_array(store)[50], data[50])
    assert len(store.gets) <= 4
    assert sum(size for _, size in store.gets) < path.stat().st_size / 10


@pytest.mark.parametrize(("codecs", "length"), [("blosc", 16), ("blosc and checksum", 128), ("zstd", 128)])
def test_a_remote_chunk_takes_one_request_where_ranges_would_not_pay(tmp_path, data, codecs, length):
    path = write(tmp_path, data[:length], CODEC_LISTS[codecs])
    store = Watched(LocalStore(tmp_path))
    np.testing.assert_array_equal(cj.open_array(store)[5], data[5])
    assert store.gets == [("c/0/0/0", path.stat().st_size)]


@pytest.mark.parametrize("client", [through_fsspec, through_obstore])
@pytest.mark.parametrize("codecs", ["uncompressed", "blosc"])
def test_a_server_may_ignore_ranges_or_lack_the_chunk(tmp_path, data, client, codecs):
    path = write(tmp_path, data, CODEC_LISTS[codecs], fill_value=7)
    with Server(tmp_path) as server:
        array = cj.open_array(client(server.url))
        for server.ranges in "kept", "ignored":
            for plane in 0, 50:
                np.testing.assert_array_equal(array[plane], data[plane])
        path.unlink()
        assert (array[50] == 7).all()


@pytest.mark.parametrize("client", [through_fsspec, through_obstore])
@pytest.mark.parametrize("codecs", ["uncompressed", "blosc"])
@pytest.mark.parametrize("request_number", [2, 3])
def test_a_chunk_that_is_replaced_between_requests_gives_old_or_new_values(
    tmp_path, data, client, codecs, request_number
):
    new_data = data[::-1] * 2
    new_file = write(tmp_path / "new", new_data, CODEC_LISTS[codecs])
    path = write(tmp_path / "old", data, CODEC_LISTS[codecs])
    part = np.s_[40:60:4, 3:9]
    with Server(tmp_path / "old") as server:
        server.before = lambda count: count == request_number and new_file.replace(path)
        result = cj.open_array(client(server.url))[part]
    assert np.array_equal(result, data[part]) or np.array_equal(result, new_data[part])


# The hook


class Inverted(cj.BytesBytesCodec, codec_name="test.inverted"):
    def encode_chunk(self, data, spec):
        return ~np.frombuffer(data, "u1")

    def decode_chunk(self, data, spec, *, limit, out=None):
        raise ValueError("all of the chunk was decoded")

    def decode_ranges(self, chunk, ranges, out):
        chunk.prefetch(ranges)
        for start, stop in ranges:
            out[start:stop] = ~np.frombuffer(chunk.read(start, stop), "u1")
        return True


class ReversedBlosc(cj.Blosc, codec_name="test.reversed_blosc"):
    def encode_chunk(self, data, spec):
        return super().encode_chunk(bytes(data)[::-1], spec)

    def decode_chunk(self, data, spec, *, limit, out=None):
        return bytes(super().decode_chunk(data, spec, limit=limit))[::-1]


def test_a_users_codec_can_decode_ranges(tmp_path, data):
    cj.create_array(tmp_path, data=data, chunks=SHAPE, codecs=[Inverted()])
    store = Watched(LocalStore(tmp_path))
    for array in cj.open_array(tmp_path), cj.open_array(store):
        np.testing.assert_array_equal(array[50], data[50])
    assert [size for _, size in store.gets] == [PLANE_BYTES]


def test_a_subclass_with_another_format_does_not_inherit_the_hook(tmp_path, data):
    array = cj.create_array(tmp_path, data=data[:8], chunks=(8, 256, 128), codecs=[ReversedBlosc()])
    np.testing.assert_array_equal(array[1], data[1])


# zstd


def test_zstd_stops_after_the_last_needed_byte(tmp_path, engine, data):
    path = write(tmp_path, data, [ZstdCodec(level=1)])
    stored = bytearray(path.read_bytes())
    stored[-64:] = bytes(64)  # the end of the last block, which no decoder accepts
    path.write_bytes(stored)
    array = engine.open_array(tmp_path)
    np.testing.assert_array_equal(array[60], data[60])
    with pytest.raises(cj.CorruptDataError):
        array[...]


@pytest.mark.parametrize("checksum", [False, True])
def test_a_large_zstd_chunk_has_the_same_bytes_on_any_number_of_threads(data, monkeypatch, checksum):
    pipeline = cj.Pipeline(cj.Zstd(1, checksum=checksum))
    results = set()
    for threads in 1, 2, 7:
        monkeypatch.setattr(zstd_module, "thread_count", lambda threads=threads: threads)
        results.add(bytes(pipeline.encode(data)))
    (encoded,) = results
    assert numcodecs.Zstd().decode(encoded) == data.tobytes()
