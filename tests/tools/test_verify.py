"""`verify`: damaged chunks and metadata, missing chunks, and stale consolidated metadata."""

import json
import pickle

import numpy as np
import pytest
import zarr
import zarr.buffer

import codecjar as cj
from codecjar.cli.main import main

from helpers.stores import fsspec_store
from helpers.support import contents, field

DATA = field((8, 6))


def flip_one_bit(path):
    data = bytearray(path.read_bytes())
    data[14] ^= 1
    path.write_bytes(data)


def test_reports_each_damaged_key_and_goes_on(tmp_path):
    group = cj.open_group(tmp_path)
    for name, shards in ("plain", None), ("deep/sharded", (4, 6)):
        group.create_array(
            name, data=DATA, chunks=(2, 6), shards=shards, compressors=[cj.Zstd(), cj.CRC32C()]
        )
    for name in "bare", "exotic", "broken":
        group.create_array(name, data=DATA, chunks=(4, 6))
    assert cj.verify(tmp_path) == cj.Report(5, 12, unprotected=("bare", "broken", "exotic"))

    flip_one_bit(tmp_path / "plain/c/1/0")
    flip_one_bit(tmp_path / "deep/sharded/c/0/0")
    (tmp_path / "deep/sharded/c/1/0").write_bytes(b"")
    (tmp_path / "plain/c/2/0").unlink()
    (tmp_path / "broken/zarr.json").write_text("{")
    document = json.loads((tmp_path / "exotic/zarr.json").read_text())
    (tmp_path / "exotic/zarr.json").write_text(
        json.dumps({**document, "codecs": [*document["codecs"], {"name": "rare"}]})
    )
    before = contents(tmp_path)
    report = cj.verify(tmp_path)
    assert list(report.damaged) == [
        "broken/zarr.json",
        "deep/sharded/c/0/0",
        "deep/sharded/c/1/0",
        "plain/c/1/0",
    ]
    assert report.unreadable == {"exotic": "the codec 'rare' is not installed"}
    assert (report.ok, report.chunks, report.missing, report.unprotected) == (False, 7, 1, ("bare",))
    assert pickle.loads(pickle.dumps(report)) == report
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "values", [DATA, np.array(2.5), np.array(["a", "b"], "T"), np.empty((0, 3))], ids=str
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_intact_array_of_any_dtype_and_shape_passes(values, zarr_format):
    array = zarr.open_group({}, zarr_format=zarr_format).create_array("a/b", data=values)
    for given in array, array.store:
        report = cj.verify(given)
        assert (report.ok, report.arrays, report.chunks) == (True, 1, min(values.size, 1))


def test_a_huge_sparse_array_is_verified_by_listing_its_keys(tmp_path):
    array = cj.create_array(tmp_path, shape=(10**6, 10**6), chunks=(2, 2), dtype="f4", compressors=cj.Zlib())
    array[0, 0] = array[-1, 8] = 1
    (tmp_path / "c/0/0.abc.partial").write_text("left over")
    (tmp_path / "c/499999/4").write_text("damaged")
    report = cj.verify(tmp_path)
    assert (report.chunks, report.missing, list(report.damaged)) == (2, 25 * 10**10 - 2, ["c/499999/4"])


def test_a_damaged_chunk_on_s3_is_reported(s3, tmp_path):
    store = fsspec_store(s3, tmp_path.name)
    cj.open_group(store).create_array("a", data=DATA, chunks=(2, 6))
    zarr.core.sync.sync(store.set("a/c/3/0", zarr.buffer.cpu.Buffer.from_bytes(b"junk")))
    assert list(cj.verify(store).damaged) == ["a/c/3/0"]


def test_a_missing_store_is_an_error_and_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError):
        cj.verify(tmp_path / "nothing")
    with pytest.raises(cj.ConfigError, match="no zarr array or group"):
        cj.verify(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("zarr_format", "key", "change", "expected"),
    [
        (3, "s/a/zarr.json", lambda text: text.replace('"shape"', '"shapf"'), "s/a/zarr.json"),
        (
            3,
            "s/a/zarr.json",
            lambda text: text.replace('"fill_value": 0', '"fill_value": 1' + "0" * 30),
            "s/a/zarr.json",
        ),
        (3, "s/zarr.json", lambda text: "{}", "s/zarr.json"),
        (3, "s/a/zarr.json", None, "s/a"),
        (2, "s/.zgroup", None, "s"),
        (2, ".zmetadata", lambda text: text[:9], ".zmetadata"),
    ],
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_damaged_or_lost_metadata_is_reported(zarr_format, key, change, expected, tmp_path):
    zarr.open_group(tmp_path, zarr_format=zarr_format).create_array("s/a", data=DATA.astype("i8"))
    zarr.consolidate_metadata(tmp_path)
    assert cj.verify(tmp_path).ok
    if change:
        (tmp_path / key).write_text(change((tmp_path / key).read_text()))
    else:
        (tmp_path / key).unlink()
    assert list(cj.verify(tmp_path).damaged) == [expected]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_what_zarr_does_not_consolidate_is_not_stale(zarr_format, tmp_path):
    zarr.open_group(tmp_path, zarr_format=zarr_format).create_array("a", data=DATA)
    zarr.open_group(tmp_path / "folder/deep", zarr_format=zarr_format).create_array("a", data=DATA)
    zarr.open_group(tmp_path / "other", zarr_format=3 if zarr_format == 2 else 2).create_array("a", data=DATA)
    zarr.consolidate_metadata(tmp_path)
    assert not [why for why in cj.verify(tmp_path).damaged.values() if "stale" in why]


def test_a_damaged_member_of_a_zip_file_is_reported(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=DATA, chunks=(2, 6), compressors=None)
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(DATA[3].tobytes(), bytes(24)))
    report = cj.verify(tmp_path / "a.zip")
    assert (report.chunks, list(report.damaged)) == (4, ["c/1/0"])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_store_whose_listing_is_empty_is_not_taken_for_an_empty_group():
    class Unlisted(zarr.storage.MemoryStore):  # as a web server without an index is
        async def list_dir(self, prefix):
            for name in ():
                yield name

    zarr.open_group(items := {}).create_array("s/a", data=DATA)
    with pytest.raises(cj.ConfigError, match="cannot be listed"):
        cj.verify(Unlisted(items))
    zarr.consolidate_metadata(items)
    assert cj.verify(Unlisted(items)).chunks == 1


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda root: root.create_array("g/a", data=np.arange(4), overwrite=True),
        lambda root: root["g/a"].resize((9,)),
        lambda root: root["g/a"].attrs.update(scale_factor=2),
        lambda root: root["g"].attrs.update(title="new"),
        lambda root: root.create_array("g/new", shape=1, dtype="i1"),
    ],
    ids=["dtype", "shape", "attribute", "group attribute", "new array"],
)
def test_stale_consolidated_metadata_is_reported(change, zarr_format):
    zarr.create_group(store := {}, zarr_format=zarr_format).create_array("g/a", data=np.arange(4.0))
    zarr.consolidate_metadata(store)
    assert cj.verify(store).ok
    change(zarr.open_group(store, use_consolidated=False))
    ((key, problem),) = cj.verify(store).damaged.items()
    assert (key, "stale for g" in problem) == ("zarr.json" if zarr_format == 3 else ".zmetadata", True)
    zarr.consolidate_metadata(store)
    assert cj.verify(store).ok


INNER = zarr.codecs.ShardingCodec(chunk_shape=(2, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (2, 1), "shards": (8, 2)},
        {"chunks": (4, 2), "shards": (8, 2), "serializer": INNER, "compressors": None},
        {"chunks": (8, 2), "serializer": INNER, "compressors": [cj.Zstd()]},
        {
            "chunks": (8, 2),
            "filters": [zarr.codecs.TransposeCodec(order=(1, 0))],
            "serializer": zarr.codecs.ShardingCodec(chunk_shape=(1, 2)),
        },
    ],
    ids=["plain", "nested", "wrapped", "transposed"],
)
def test_a_chunk_that_any_kind_of_shard_lacks_is_counted(options):
    array = cj.create_array({}, data=np.ones((11, 2), "i4"), **options)
    assert cj.verify(array, complete=True).ok
    array[6:8, 1] = 0
    report = cj.verify(array, complete=True)
    assert (report.ok, report.missing, report.missing_keys) == (False, 1, {"": ("c/0/0",)})


def test_arrays_that_disagree_on_a_dimension_give_a_warning(tmp_path, capsys):
    root = zarr.create_group(tmp_path)
    for name, length in ("time", 3), ("t", 4), ("other/time", 5):
        root.create_array(name, data=np.ones(length), dimension_names=["time"])
    report = cj.verify(tmp_path)
    (warning,) = report.warnings
    assert report.ok
    assert "'time' has the length 4 in t and 3 in time" in warning
    assert main(["verify", str(tmp_path)]) == 0
    assert warning in capsys.readouterr().err
