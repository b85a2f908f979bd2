"""`convert` at any size: stages, memory, and sparse arrays."""

import json
import math
import tempfile
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.storage import LocalStore, MemoryStore

import codecjar as cj
from codecjar.cli.main import main
from codecjar.tools.convert.rechunk import plan_rechunk

from helpers.stores import Watched
from helpers.support import ROOT, bytes_of, contents, field

# A stack of maps (time, y, x), and options that rechunk it into time series in two stages.
MAPS = field((240, 40, 50))
SERIES = {"chunks": (-1, 5, 5), "max_memory": "400kB"}


def stages(report):
    return [stage.action for stage in report.changes[""].stages]


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    """Give each test its own temporary folder, and check that `convert` leaves nothing in it."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    yield folder
    assert not list(folder.iterdir())


@pytest.mark.slow
@settings(max_examples=150)
@given(
    data=st.data(), ndim=st.integers(1, 3), is_sparse=st.booleans(), dtype=st.sampled_from(["i4", "f8", "T"])
)
def test_any_grid_to_any_other_in_any_memory(data, ndim, is_sparse, dtype):
    def lengths(max_length):
        return tuple(data.draw(st.integers(1, max_length)) for _ in range(ndim))

    def grid(chunks):
        return {
            "chunks": chunks,
            "shards": data.draw(st.sampled_from([None, tuple(np.multiply(chunks, lengths(3)).tolist())])),
        }

    shape = lengths([200, 30, 12][ndim - 1])
    old = grid(lengths(7))
    new = grid(data.draw(st.sampled_from([old["chunks"], lengths(7)])))
    values = (np.arange(math.prod(shape)).reshape(shape) + 1).astype(dtype)
    if is_sparse:
        values[np.random.default_rng(0).random(shape) > 2 / values.size] = "" if dtype == "T" else 0
    source = cj.create_array({}, data=values, **old)
    # Estimate the largest chunk and the shard, so that max_memory is always enough for the job.
    chunk_bytes = max(math.prod(old["chunks"]), math.prod(new["chunks"])) * (
        128 if dtype == "T" else values.itemsize
    )
    shard_bytes = math.prod(new["shards"] or (0,)) * (256 if dtype == "T" else 16)
    if new["shards"]:
        shard_bytes += 2000
    options = new | {
        "shards": new["shards"] or False,
        "max_memory": max(shard_bytes, chunk_bytes * data.draw(st.sampled_from([4, 9, 40, 9999]))),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("codecjar.tools.dataset.listing._MANY_CHUNKS", 1)
        patch.setattr("codecjar.tools.convert.rechunk._MAX_SMALL_PARTS", data.draw(st.sampled_from([3, 256])))
        first = cj.convert(source, target := {}, temp_store=(temp_store := {}), **options)
        np.testing.assert_array_equal(zarr.open_array(target)[...], values)
        assert first.chunks == len(target) - 1 == cj.convert(source, target, **options).resumed
    assert not temp_store


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count"),
    [
        (SERIES, 2),
        (SERIES | {"max_memory": "1GB"}, 1),
        ({"chunks": (7, 39, 49), "max_memory": 500_000}, 1),
        ({"chunks": (7, 39, 49), "max_memory": 300_000}, 2),
        (SERIES | {"shards": (-1, 20, 25)}, 2),
    ],
    ids=str,
)
def test_each_chunk_is_read_once(options, count, tmp_path):
    cj.create_array(tmp_path / "a", data=MAPS, chunks=(2, 40, 50))
    source = Watched(LocalStore(tmp_path / "a"))
    temp_store = Watched(MemoryStore())
    report = cj.convert(source, tmp_path / "b", temp_store=temp_store, **options)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b")[...], MAPS)
    reads = Counter(key for key, _ in source.gets if key.startswith("c/"))
    assert (len(reads), set(reads.values()), len(stages(report))) == (120, {1}, count)
    assert len(temp_store.sets) == (report.changes[""].stages[0].tasks if count > 1 else 0) < 120
    assert not temp_store._store._store_dict


def test_the_intermediate_store_is_always_removed_and_other_files_are_kept(tmp_path):
    def fail(path, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    source = cj.create_array(tmp_path / "a", data=MAPS, chunks=(2, 40, 50))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("kept")
    for temp_store in None, tmp_path / "mine", tmp_path / "new/deep":
        with pytest.raises(KeyboardInterrupt):
            cj.convert(source, tmp_path / "b", temp_store=temp_store, progress=fail, **SERIES)
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes"]
    assert not (tmp_path / "new").exists()
    assert cj.convert(source, tmp_path / "b", **SERIES).resumed
    assert cj.compare(source, tmp_path / "b").ok
    with pytest.raises(cj.ConfigError, match="overlaps"):
        cj.convert(source, tmp_path / "c", temp_store=tmp_path / "a/temp", **SERIES)


def test_a_lossy_codec_is_applied_once():
    source = cj.create_array({}, data=MAPS, chunks=(2, 40, 50))
    results = [{}, {}]
    for target, memory in zip(results, ("400kB", "1GB"), strict=True):
        cj.convert(source, target, codecs=cj.ZFPY(tolerance=0.1), **SERIES | {"max_memory": memory})
    assert bytes_of(results[0]) == bytes_of(results[1])


def test_a_huge_archive_takes_three_stages():
    shape = (24_000_000, 721, 1440)
    elements = 300_000_000
    found = plan_rechunk(shape, (1, 721, 1440), (shape[0], 1, 1), (shape[0], 1, 1), elements, 4, grow=True)
    assert len(found.blocks) == 3
    assert all(math.prod(block) <= elements for block in found.blocks)


def test_the_100_tb_table_in_the_manual_matches_a_dry_run(monkeypatch):
    monkeypatch.setattr(
        "codecjar.tools.convert.plan.find_stored_boxes", lambda _: None
    )  # as if it were all stored
    monkeypatch.setattr("codecjar.tools.memory_budget._physical_memory", lambda: 2**40)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)  # zstd's threads take memory
    layout = {"shape": (38_400, 18_000, 36_000), "chunks": (1, 1800, 3600), "dtype": "f4"}
    source = zarr.create_array(Watched(MemoryStore()), **layout)
    rows = [
        f"| {memory} | {each.action} | {each.tasks:,} | {each.memory / 1e9:.1f} | {each.requests:,} |"
        for memory in ("4GB", "16GB")
        for each in cj.convert(source, {}, chunks=(-1, 20, 20), max_memory=memory, dry_run=True)
        .changes[""]
        .stages
    ]
    assert "\n".join(rows) in (ROOT / "docs/scaling.md").read_text("utf-8")


def peak_memory(function):
    """Return the peak of traced allocations, in bytes, while `function` runs with two threads."""
    tracemalloc.start()
    try:
        with zarr.config.set({"threading.max_workers": 2}):
            function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"chunks": (-1, 10, 10)}),
        ({}, {"shards": (-1, -1, -1)}),
        ({}, {"chunks": (8, 50, 50), "shards": (-1, -1, -1)}),
        ({"shards": (400, 200, 200)}, {"zarr_format": 3}),
        ({"shards": (400, 200, 200)}, {"shards": False}),
        ({"shards": (400, 200, 200)}, {"codecs": cj.LZ4()}),
    ],
    ids=str,
)
def test_memory_follows_max_memory_and_not_the_array_or_the_shard(old, new, tmp_path):
    data = np.random.default_rng(0).integers(0, 2**32, (400, 200, 200), "u4")
    cj.create_array(tmp_path / "a", data=data, chunks=(1, 200, 200), compressors=cj.CRC32C(), **old)
    assert peak_memory(lambda: cj.convert(tmp_path / "a", tmp_path / "b", max_memory="16MB", **new)) < 24e6
    np.testing.assert_array_equal(cj.open_array(tmp_path / "b")[...], data)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"codecs": cj.Zlib()},
        {"chunks": 100},
        {"shards": False},
        {"chunks": (999, 1), "shards": False},
        {"zarr_format": 2},
        {"shards": 2**15},
    ],
    ids=str,
)
def test_one_value_in_huge_shards_converts_in_little_memory(changes, tmp_path):
    options = {"shape": (2**20, 2**20), "chunks": (128, 128), "shards": (2**13, 2**14), "dtype": "f4"}
    cj.create_array(tmp_path / "a", **options)[-1, 77_777] = 4
    assert (
        peak_memory(lambda: cj.convert(tmp_path / "a", tmp_path / "b", max_memory="64MB", **changes)) < 40e6
    )
    assert cj.open_array(tmp_path / "b")[-1, 77_776:77_778].tolist() == [0, 4]
    assert cj.verify(tmp_path / "b").chunks == 1
    assert cj.compare(tmp_path / "a", tmp_path / "b").ok


@pytest.mark.slow
def test_many_scattered_chunks_convert():
    source = cj.create_array({}, shape=2**40, chunks=(4,), dtype="u1", compressors=None)
    indices = np.arange(50_100) * 9_999_991
    source[indices] = 1
    assert cj.convert(source, target := {}, chunks=6).chunks == len(indices)
    assert cj.open_array(target)[indices].all()


@pytest.mark.parametrize(
    "changes", [{}, {"chunks": 70}, {"shards": 200}, {"chunks": 70, "shards": 140}], ids=str
)
def test_resuming_removes_what_the_sparse_source_no_longer_has(changes, tmp_path):
    def fail(*_):
        raise KeyboardInterrupt

    source = cj.create_array(tmp_path / "a", shape=(10**6, 10**6), chunks=(100, 100), dtype="u1")
    source[5, 5] = source[900_000, 5] = 1
    with pytest.raises(KeyboardInterrupt):
        cj.convert(source, tmp_path / "b", progress=fail, **changes)
    source[5, 5] = 0
    assert cj.convert(source, tmp_path / "b", **changes).chunks == 1
    assert cj.compare(source, tmp_path / "b").ok


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunks": 100_000}, "choose smaller"),
        ({"max_memory": "20kB"}, "raise max_memory"),
        ({"max_memory": "lots"}, "text such as"),
        ({"max_memory": 0}, "text such as"),
        ({"executor": 4}, "concurrent.futures"),
        ({"temp_store": MemoryStore(read_only=True)}, "temp_store"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_job_that_cannot_work_leaves_nothing(changes, message, tmp_path):
    source = cj.create_array({}, data=MAPS, chunks=(2, 40, 50))
    with pytest.raises(cj.ConfigError, match=message):
        cj.convert(source, tmp_path / "b", **changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failed_job_does_not_block_the_corrected_one(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(cj.ConfigError, match="set another"):
        cj.convert(np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=3), target := tmp_path / "b")
    source = cj.create_array(tmp_path / "a", data=np.arange(3000), chunks=(1,))
    with pytest.raises(KeyboardInterrupt):
        cj.convert(source, target, codecs=cj.AsType("i2"), progress=interrupt)
    source[-1] = 10**6
    with pytest.raises(cj.DataLossError):
        cj.convert(source, target, codecs=cj.AsType("i2"))
    (tmp_path / "a/c/5").write_text("junk")
    with pytest.raises(cj.CorruptDataError):
        cj.convert(source, target, chunks=-1)
    assert not list(target.iterdir())


@pytest.mark.slow
def test_long_text_keeps_to_max_memory(tmp_path):
    source = cj.create_array(tmp_path / "a", shape=(100, 200), chunks=(1, 200), dtype=str)
    source[...] = "é" + "x" * 2000
    assert peak_memory(lambda: cj.convert(source, tmp_path / "b", chunks=(-1, 2), max_memory="12MB")) < 18e6
    assert cj.compare(source, tmp_path / "b").ok


def test_only_a_folder_takes_a_shard_that_memory_cannot_hold():
    with pytest.raises(cj.ConfigError, match="only a folder"):
        cj.convert(cj.create_array({}, data=MAPS, chunks=(2, 40, 50)), {}, shards=-1, max_memory="1MB")


def test_a_dry_run_tells_the_stages_and_writes_nothing(tmp_path, capsys):
    cj.create_array(tmp_path / "a", data=MAPS, chunks=(2, 40, 50))
    before = contents(tmp_path)
    command = [
        "convert",
        str(tmp_path / "a"),
        str(tmp_path / "b"),
        "--chunks=-1,5,5",
        "--max-memory",
        "400kB",
    ]
    assert main([*command, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("2: encode", "tasks", "memory", "1.92 MB"))
    assert main([*command, "--dry-run", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["changes"][""]["stages"]
    assert [(stage["action"], stage["nbytes"]) for stage in planned] == [
        ("to the intermediate store", MAPS.nbytes),
        ("encode", MAPS.nbytes),
    ]
    assert all(stage["memory"] <= 400_000 and stage["tasks"] > 4 for stage in planned)
    assert (contents(tmp_path), (tmp_path / "b").exists()) == (before, False)
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changes"][""]["stages"] == planned
