"""`convert` between zarr stores: what it preserves, when it copies bytes, resuming, and invalid targets."""

import subprocess
import sys

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, WrapperStore

import codecjar as cj

from helpers.stores import fsspec_store
from helpers.support import contents, field, needs_posix, run_python

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DATA = field((13, 10)).astype("i4")
# The tests use 7 as the fill value, so the first row of chunks is not stored.
DATA[:4] = 7
SOURCES = {
    "format 2": {"zarr_format": 2, "filters": [numcodecs.Delta("i4")], "compressors": numcodecs.Blosc()},
    "format 2, F order": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
    "format 3": {"compressors": [cj.Shuffle(), cj.Zstd()], "dimension_names": ["y", "x"]},
    "sharded": {"shards": (8, 10), "serializer": cj.PCodec(), "compressors": None},
}
# Arguments of `convert`, and whether chunks are copied without decoding (None: not checked).
CHANGES = [
    ({}, True),
    ({"zarr_format": 2}, True),
    ({"zarr_format": 3}, True),
    ({"zarr_format": 3, "shards": (16, 5)}, None),
    ({"shards": False}, True),
    ({"chunks": (3, 4)}, False),
    ({"chunks": 20}, False),
    ({"codecs": [cj.Delta(), cj.LZ4(), cj.CRC32C()]}, False),
]


@pytest.mark.parametrize("options", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(("changes", "verbatim"), CHANGES, ids=str)
def test_keeps_what_is_not_changed(options, changes, verbatim, tmp_path):
    old = cj.create_array(
        tmp_path / "a", data=DATA, chunks=(4, 5), fill_value=7, attributes={"k": ["é"]}, **options
    )
    before = contents(tmp_path / "a")
    report = cj.convert(tmp_path / "a", tmp_path / "b", **changes)
    new = zarr.open_array(tmp_path / "b")
    np.testing.assert_array_equal(new[...], DATA, strict=True)
    assert (new.fill_value, new.attrs["k"]) == (7, ["é"])
    assert new.metadata.zarr_format == changes.get("zarr_format", old.metadata.zarr_format)
    assert "chunks" in changes or new.chunks == old.chunks
    if new.metadata.zarr_format == 3 and "chunks" not in changes:
        assert new.shards == (changes.get("shards", old.shards) or None)
    if "dimension_names" in options:
        assert list(getattr(new.metadata, "dimension_names", None) or new.attrs["_ARRAY_DIMENSIONS"]) == [
            "y",
            "x",
        ]
    assert report.chunks == new.nchunks_initialized or new.shards
    assert verbatim is None or report.copied == (report.chunks if verbatim else 0)
    assert contents(tmp_path / "a") == before
    assert cj.convert(tmp_path / "a", tmp_path / "b", **changes).resumed == report.chunks
    assert not [name for name in contents(tmp_path / "b") if "codecjar" in name]


@pytest.mark.parametrize("changes", [{"zarr_format": 3}, {"zarr_format": 3, "shards": (8, 10)}])
def test_bytes_that_need_no_change_are_not_decoded(changes, tmp_path):
    cj.create_array(tmp_path / "a", data=DATA, chunks=(4, 5), **SOURCES["format 2"])
    (tmp_path / "a/1.0").write_bytes(b"undecodable")
    cj.convert(tmp_path / "a", tmp_path / "b", **changes)
    assert any(b"undecodable" in data for data in contents(tmp_path / "b").values())
    with pytest.raises(cj.CorruptDataError, match=r"1\.0"):
        cj.convert(tmp_path / "a", tmp_path / "c", chunks=3)


@pytest.mark.parametrize(
    "values",
    [
        np.array(2.5),
        np.array(["a", "é"], "T"),
        np.empty((0, 3)),
        np.ones(3, "i2,f4"),
        np.arange(3, dtype=">f4"),
        np.array(["NaT", "2020"], "M8[s]"),
    ],
    ids=str,
)
@pytest.mark.parametrize(("source", "target"), [(2, 3), (3, 2)])
@pytest.mark.parametrize("codecs", [None, [cj.Shuffle(), cj.Zlib()]], ids=["kept", "new"])
def test_any_dtype_and_shape_converts_between_formats(values, source, target, codecs, tmp_path):
    zarr.create_array(tmp_path / "a", data=values, zarr_format=source)
    cj.convert(tmp_path / "a", tmp_path / "b", zarr_format=target, codecs=codecs)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b")[...], values)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [(2, 3), (3, 2), (3, 3)])
@pytest.mark.parametrize(
    "changes",
    [{}, {"codecs": [cj.BitRound(23), cj.Shuffle(), cj.Zstd()], "chunks": (2, 2)}],
    ids=["kept", "new"],
)
def test_xarray_opens_the_result(source, target, changes, tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9999, "chunks": (1, 3)}
    dataset = xr.Dataset(
        {
            "packed": (("time", "x"), [[0, 0, 0], [np.nan, 1.5, 0], [np.nan] * 3], {"units": "K"}, packing),
            "gaps": ("x", np.array([0, np.nan, 2], "f4"), {}, {"_FillValue": -1.0}),
            "zeros": ("x", np.zeros(3, "i4")),
            "scalar": ((), 0),
            "name": ("x", np.array(["", "a", "é"], object)),
        },
        coords={"time": pd.date_range("2020-01-01", periods=3), "x": [0, 1, 2]},
        attrs={"title": "test"},
    )
    xr.DataTree.from_dict({"/": dataset, "/child": dataset}).to_zarr(
        tmp_path / "a", zarr_format=source, consolidated=True
    )
    cj.convert(tmp_path / "a", tmp_path / "b", zarr_format=target, **changes)
    old, new = (xr.open_datatree(tmp_path / name, engine="zarr", consolidated=True) for name in "ab")
    xr.testing.assert_identical(new, old)


def test_a_store_whose_filter_cannot_hold_the_fill_value_converts(tmp_path):
    packing = numcodecs.FixedScaleOffset(200, 100, "f4", "u2")
    old = zarr.create_array(tmp_path / "a", data=field(8), zarr_format=2, filters=[packing])
    cj.convert(old, tmp_path / "b", zarr_format=3)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b")[...], old[...])


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("changes", ["zarr_format=2", "codecs=cj.Zlib()"])
def test_resumes_after_the_process_is_killed(changes, tmp_path):
    data = field((3000, 20))
    cj.create_array(tmp_path / "a", data=data, chunks=(1, 20))
    script = "import os, zarr, codecjar as cj\nzarr.config.set({'threading.max_workers': 2})\n"
    script += f"cj.convert('a', 'b', {changes}, progress=lambda *_: os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    with pytest.raises(FileNotFoundError):
        zarr.open_array(tmp_path / "b", mode="r")
    with pytest.raises(cj.ConfigError, match="another conversion"):
        cj.convert(tmp_path / "a", tmp_path / "b", chunks=7)
    assert 1 < (before := len(contents(tmp_path / "b")) - 1) < 3000
    (tmp_path / "b" / ("0.0" if "format" in changes else "c/0/0")).write_bytes(b"torn")
    (tmp_path / "b/5.0.abc.partial").touch()
    report = cj.convert(tmp_path / "a", tmp_path / "b", **eval(f"dict({changes})"))
    assert (report.chunks, report.resumed) == (3000, before - 1)
    np.testing.assert_array_equal(cj.open_array(tmp_path / "b")[...], data)
    metadata_files = 2 if "format" in changes else 1
    assert len(contents(tmp_path / "b")) == 3000 + metadata_files


def test_refuses_a_target_with_other_data_or_an_overlap(tmp_path):
    group = cj.open_group(tmp_path / "a")
    group.create_array("x", data=DATA)
    cj.open_group(tmp_path / "twin").create_array("x", data=DATA + 1)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    before = contents(tmp_path)
    targets = [
        tmp_path / name
        for name in ("twin", "notes", "notes/a.txt", "a", "a/new", ".", "link/new", "notes/../a")
    ]
    for target in *targets, f"file://{tmp_path}/a/new", WrapperStore(LocalStore(tmp_path / "a")), group:
        with pytest.raises(cj.ConfigError):
            cj.convert(tmp_path / "a", target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"zarr_format": 4},
        {"chunks": (1, 1, 1)},
        {"chunks": 0},
        {"shards": (5, 5)},
        {"zarr_format": 2, "shards": 20},
        {"codecs": cj.BitRound(3)},
    ],
    ids=str,
)
def test_impossible_changes_are_refused_before_the_target_exists(changes, tmp_path):
    with pytest.raises(cj.ConfigError):
        cj.convert(cj.create_array({}, data=DATA, chunks=(4, 5)), tmp_path / "b", **changes)
    assert list(tmp_path.iterdir()) == []


def test_a_chunk_that_the_target_truncates_is_detected():
    class TruncatingStore(zarr.storage.MemoryStore):
        async def set(self, key, value):
            await super().set(key, value[:-1] if key == "c/1/0" else value)

    with pytest.raises(cj.CorruptDataError, match="c/1/0"):
        cj.convert(cj.create_array({}, data=DATA, chunks=(4, 5)), TruncatingStore())


def test_to_s3_and_back(s3, tmp_path):
    cj.open_group(tmp_path / "a").create_array("x/y", data=DATA, chunks=(4, 5))
    cj.convert(tmp_path / "a", store := fsspec_store(s3, tmp_path.name), shards=(8, 10))
    cj.convert(store, tmp_path / "b", codecs=cj.GZip())
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b/x/y")[...], DATA)


@pytest.mark.skipif(
    not hasattr(zarr.errors, "ChunkNotFoundError"), reason="this zarr has no rectilinear grids"
)
@pytest.mark.parametrize("chunks", [None, 2])
def test_a_rectilinear_grid_converts(chunks, tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "a", shape=(6,), dtype="i8", chunks=[[2, 3, 1]])[:] = np.arange(1, 7)
        cj.convert(tmp_path / "a", tmp_path / "b", chunks=chunks)
        assert zarr.open_array(tmp_path / "b")[...].tolist() == [1, 2, 3, 4, 5, 6]
    assert cj.verify(tmp_path / "a").chunks == 3


def test_an_emptied_chunk_does_not_become_a_missing_one(tmp_path):
    cj.create_array(tmp_path / "a", data=DATA, chunks=(4, 5))
    (tmp_path / "a/c/1/0").write_bytes(b"")
    with pytest.raises(cj.CorruptDataError, match="c/1/0"):
        cj.convert(tmp_path / "a", tmp_path / "b", shards=(8, 10))


@pytest.mark.parametrize("changes", [{}, {"codecs": cj.Zlib(), "chunks": 70}, {"shards": 200}], ids=str)
def test_a_huge_sparse_array_converts_and_resumes(changes, tmp_path):
    cj.create_array(tmp_path / "a", shape=(10**7, 10**7), chunks=(100, 100), dtype="u1")[-1, 5000:5003] = 4
    for resumed in 0, 1:
        report = cj.convert(tmp_path / "a", tmp_path / "b", **changes)
        assert (report.chunks, report.resumed) == (1, resumed)
    assert cj.open_array(tmp_path / "b")[-1, 4999:5001].tolist() == [0, 4]


def test_a_job_that_can_never_finish_does_not_block_the_next(tmp_path):
    source = cj.create_array({}, data=DATA, chunks=(4, 5))
    with pytest.raises(cj.DataLossError):
        cj.convert(source, tmp_path, codecs=cj.AsType("u1"))
    assert cj.convert(source, tmp_path, codecs=cj.AsType("u2")).chunks == 8


def test_a_target_behind_a_link_in_the_source_overlaps_it(tmp_path):
    cj.open_group(tmp_path / "real").create_array("x", data=DATA)
    cj.open_group(tmp_path / "a")
    (tmp_path / "a/link").symlink_to(tmp_path / "real")
    with pytest.raises(cj.ConfigError, match="overlaps"):
        cj.convert(tmp_path / "a", tmp_path / "real/new")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "wrapped"])
def test_concurrent_conversions_do_not_deadlock(kind, tmp_path):
    run_python(
        """
        import faulthandler, sys, numpy as np, zarr, codecjar as cj
        from concurrent.futures import ThreadPoolExecutor
        from zarr.storage import LocalStore, WrapperStore, ZipStore
        faulthandler.dump_traceback_later(120, exit=True)
        zarr.config.set({"threading.max_workers": 2})
        kind, folder = sys.argv[1:]
        def store(mode):
            path = f"{folder}/a"
            return ZipStore(path, mode=mode) if kind == "zip" else WrapperStore(LocalStore(path))
        data = np.arange(1 << 21).reshape(64, -1)
        with store("w") as source:
            cj.create_array(source, data=data, chunks=(2, 1 << 15))
        def convert(number):
            cj.convert(store("r"), f"{folder}/{number}", codecs=[cj.LZ4()], chunks=(4, 1 << 14))
            assert (cj.open_array(f"{folder}/{number}")[...] == data).all()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(convert, range(4)))
        """,
        kind,
        tmp_path,
    )
