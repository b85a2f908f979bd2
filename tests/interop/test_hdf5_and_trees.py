"""`hdf5_kwargs`, and `write_tree` into HDF5 and zarr groups."""

import h5py
import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.support import field, run_python

DATA = field((40, 50))
# HDF5's registered filter ids. In the tests below, 2 is shuffle and 3 is Fletcher32.
FILTER_IDS = {
    cj.Zlib(5): 1,
    cj.GZip(): 1,
    cj.Zstd(): 32015,
    cj.Zstd(-3): 32015,
    cj.Blosc(shuffle=-1): 32001,
    cj.LZ4(): 32004,
    cj.BZ2(): 307,
}
CODECS = [cj.Shuffle(), cj.Zstd(), cj.Fletcher32()]
TREE = {
    "field": DATA,
    "deep": {"er": {"loss": np.array(0.25), "step": 7, "name": "é", "done": True, "z": 1j}, "empty": {}},
    "deep/list": [[1, 2], [3, 4]],
    "labels": np.array(["a", "bcé"]),
    "objects": np.array(["a", "b"], object),
    "raw": b"a\0b",
    "nothing": np.empty((0, 3)),
    "records": np.ones(3, "i2,f4"),
}


def filter_ids(dataset):
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as opened:
        yield opened


@pytest.fixture(params=["hdf5", 2, 3])
def group(request, tmp_path):
    root = (
        request.getfixturevalue("file")
        if request.param == "hdf5"
        else zarr.open_group(tmp_path, zarr_format=request.param)
    )
    return root.create_group("inside")


@pytest.mark.parametrize(("codec", "number"), FILTER_IDS.items(), ids=repr)
def test_hdf5_kwargs_keeps_only_the_filters_that_suit_the_data(codec, number, file):
    words = np.array(["a", "é"] * 50, h5py.string_dtype())
    filters_for_text = [2] if isinstance(codec, cj.Blosc) else [2, number]
    cases = [
        (DATA, [2, number, 3]),
        (np.empty((0, 2)), [2, number, 3]),
        (np.array(42), []),
        (1.5, []),
        (words, filters_for_text),
    ]
    for index, (data, expected) in enumerate(cases):
        dataset = file.create_dataset(
            str(index), data=data, **cj.hdf5_kwargs([cj.Shuffle(), codec, cj.Fletcher32()], data)
        )
        file.flush()
        assert filter_ids(dataset) == expected
        np.testing.assert_array_equal((dataset.asstr() if data is words else dataset)[()], data)


@pytest.mark.parametrize(
    "codecs",
    [
        [cj.Delta()],
        [cj.LZMA()],
        [cj.CRC32C()],
        [cj.Zstd(checksum=True)],
        [cj.Shuffle(8)],
        [cj.Zlib(), cj.Shuffle()],
        [cj.Fletcher32(), cj.Zlib()],
        [cj.Zlib(), cj.LZ4()],
    ],
    ids=str,
)
def test_codecs_that_hdf5_cannot_express_are_refused(codecs):
    with pytest.raises(cj.ConfigError, match="HDF5"):
        cj.hdf5_kwargs(codecs, DATA)


def read(group, path):
    """Return an HDF5 dataset or a zarr array as Python values."""
    node = group[path]
    return np.asarray(
        (node.asstr() if isinstance(node, h5py.Dataset) and node.dtype == object else node)[()]
    ).tolist()


def test_a_tree_round_trips(group):
    cj.write_tree(group, TREE, CODECS)
    for name, value in TREE["deep"]["er"].items():
        assert read(group, f"deep/er/{name}") == value
    for name in TREE.keys() - {"deep"}:
        assert read(group, name) == np.asarray(TREE[name]).tolist()
    assert list(group["deep/empty"]) == []
    if isinstance(group, h5py.Group):
        assert [filter_ids(group[name]) for name in ("field", "labels")] == [[2, 32015, 3], [2, 32015]]
    else:
        assert [type(cj.as_codec(c)) for c in (*group["field"].filters, *group["field"].compressors)] == list(
            map(type, CODECS)
        )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_inapplicable_filters_are_skipped_and_data_loss_is_raised_before_writing(zarr_format):
    store = {}
    group = zarr.open_group(store, zarr_format=zarr_format)
    packing = [cj.FixedScaleOffset(200, 100, astype="u2"), cj.Zstd()]
    before = set(store)
    with pytest.raises(cj.DataLossError, match="'b/c'"):
        cj.write_tree(group, {"a": DATA, "b": {"c": -DATA}}, packing)
    assert set(store) == before
    cj.write_tree(group, {"a": DATA, "flags": DATA > 280, "rate": 0.001, "text": ["x"]}, packing)
    assert 0 < np.abs(group["a"][...] - DATA).max() < 0.0051
    assert (read(group, "flags"), read(group, "rate"), read(group, "text")) == (
        (DATA > 280).tolist(),
        0.001,
        ["x"],
    )


@pytest.mark.parametrize(
    "bad",
    [
        *(
            {"x": value}
            for value in (
                None,
                object(),
                [[1], [2, 3]],
                [1, "a"],
                2**70,
                {1},
                b"a\0",
                "\udc80",
                np.ma.masked_equal([1], 1),
            )
        ),
        *({key: 1} for key in ("..", "../x", "/x", "a//b", ".", "", "..\\x", "zarr.json", 3)),
        {"x": 1, "x/y": 2},
    ],
)
def test_a_bad_leaf_or_key_is_named_and_nothing_is_written(group, bad):
    with pytest.raises(cj.ConfigError, match="'outer/"):
        cj.write_tree(group, {"good": DATA, "outer": bad}, CODECS)
    assert list(group) == []


def test_a_mapping_that_holds_itself_is_refused(group):
    loop = {}
    loop["again"] = loop
    with pytest.raises(cj.ConfigError, match="hold itself"):
        cj.write_tree(group, loop, CODECS)


def test_groups_are_added_to_and_nothing_is_overwritten(group):
    cj.write_tree(group, {"a": {"b": 1}}, CODECS)
    cj.write_tree(group, {"a": {"c": 2}}, CODECS)
    for clash in {"a": {"b": 3}}, {"a": 3}, {"a/b/c": 3}:
        with pytest.raises(cj.ConfigError, match="already"):
            cj.write_tree(group, {"new": 1, **clash}, CODECS)
    assert (list(group), read(group, "a/b"), read(group, "a/c")) == (["a"], 1, 2)


def test_a_link_and_a_date_are_refused_in_hdf5(file):
    group = file.create_group("inside")
    group["out"] = h5py.SoftLink("/")
    for tree in {"out/x": 1}, {"when": np.datetime64("2020")}:
        with pytest.raises(cj.ConfigError):
            cj.write_tree(group, {"good": 1, **tree}, CODECS)
    assert (list(file), list(group)) == (["inside"], ["out"])


def test_a_failure_while_writing_removes_what_was_written():
    class Full(zarr.storage.MemoryStore):
        async def set(self, key, value):
            if key.startswith("b/y/c"):
                raise OSError("full")
            await super().set(key, value)

    group = zarr.open_group(Full(store := {}))
    with pytest.raises(OSError, match="full"):
        cj.write_tree(group, {"a": DATA, "b": {"x": DATA, "y": DATA}}, CODECS)
    assert list(store) == ["zarr.json"]


def test_a_list_of_bytes_counts_as_variable_length_and_a_dtype_as_an_array():
    assert cj.hdf5_kwargs([cj.Blosc(), cj.Fletcher32()], [b"a", b"bc"]) == {}
    assert cj.hdf5_kwargs(cj.Zlib(), np.dtype("f4")) == {"compression": "gzip", "compression_opts": 1}


def test_lossy_lists_are_refused_and_any_integer_type_or_shuffle_size_works(group):
    for leaf in [np.ma.masked_equal([1, 2], 2)], [2**53 + 1, 0.5], [2**63 + 1, -1]:
        with pytest.raises(cj.ConfigError, match="'a'"):
            cj.write_tree(group, {"a": leaf}, CODECS)
    tree = {
        "seed": 2**63,
        "long": np.arange(3, dtype="q"),
        "flags": [True] * 3,
        "mixed": [1, 0.5],
        "text": ["abc"],
    }
    cj.write_tree(group, tree, [cj.Shuffle(4), cj.Zlib()])
    assert {name: read(group, name) for name in tree} == {**tree, "long": [0, 1, 2]}


@pytest.mark.slow
def test_hdf5_plugins_work_after_netcdf4_has_loaded_its_own_hdf5(tmp_path):
    pytest.importorskip("netCDF4")
    source = """
        import netCDF4, h5py, numpy as np, codecjar as cj
        with h5py.File("a.h5", "w") as file:
            for codec in cj.Blosc(), cj.Zstd(), cj.BZ2(), cj.LZ4():
                data = np.arange(9999)
                print(file.create_dataset(codec.codec_name, data=data, **cj.hdf5_kwargs(codec, data))[-1])
        """
    assert run_python(source, cwd=tmp_path).split() == ["9998"] * 4
