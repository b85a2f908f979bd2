"""`read_tree` gives back what `write_tree` wrote, and reads the groups of other libraries."""

import h5py
import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import codecjar as cj

from helpers.support import run_python

TREE = {
    "field": np.arange(12, dtype="f4").reshape(3, 4),
    "deep": {"er": {"loss": np.float32(0.25), "step": 7, "name": "é", "done": True, "z": 1j}, "empty": {}},
    "labels": np.array(["a", "bcé"], "T"),
    "nothing": np.zeros((0, 3)),
    "blank": "",
    "raw": b"a\0b",
}


def assert_same_tree(actual, expected):
    if isinstance(expected, dict):
        assert type(actual) is dict
        assert list(actual) == sorted(expected)
        for name in expected:
            assert_same_tree(actual[name], expected[name])
    elif isinstance(expected, str | bytes):
        assert (type(actual), actual) == (type(expected), expected)
    else:
        assert isinstance(actual, np.ndarray if np.ndim(expected) else np.generic)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(params=["format 2", "format 3", "hdf5"])
def group(request, tmp_path):
    if request.param == "hdf5":
        with h5py.File(tmp_path / "tree.h5", "w") as file:
            yield file.create_group("inner")
    else:
        yield zarr.open_group(tmp_path, path="inner", zarr_format=int(request.param[-1]))


def test_it_is_the_inverse_of_write_tree(group):
    cj.write_tree(group, TREE, [cj.Shuffle(), cj.Zstd()])
    assert_same_tree(cj.read_tree(group), TREE)
    assert_same_tree(cj.read_tree(group["deep"]), TREE["deep"])


NAMES = st.text("abc_.", min_size=1, max_size=3).filter(lambda name: name.strip(".") and name[:2] != "__")
LEAVES = numpy_strategies.arrays(st.sampled_from(["i2", "u8", "f8", "?"]), (2, 1)) | st.text(
    "aé ", max_size=3
)


@pytest.mark.slow
@given(st.dictionaries(NAMES, LEAVES | st.dictionaries(NAMES, LEAVES, max_size=2), max_size=3))
def test_random_trees_round_trip(tree):
    group = zarr.open_group({})
    cj.write_tree(group, tree, [cj.Zstd()])
    assert_same_tree(cj.read_tree(group), tree)


def test_weights_in_the_dtypes_of_ml_dtypes_round_trip(tmp_path):
    tree = {"w": np.linspace(-1, 1, 50).astype("bfloat16"), "scale": ml_dtypes.float8_e8m0fnu(4)}
    tree["q"] = {"codes": np.arange(-8, 8).astype("int4")}
    cj.write_tree(zarr.open_group(tmp_path), tree, [cj.BitRound(3), cj.Shuffle(), cj.Zstd()])
    assert_same_tree(cj.read_tree(zarr.open_group(tmp_path, mode="r")), tree)


def test_members_that_stale_consolidated_metadata_lacks_are_read(tmp_path):
    cj.write_tree(zarr.open_group(tmp_path, zarr_format=2), {"old": 1}, None)
    group = zarr.consolidate_metadata(tmp_path)
    cj.write_tree(zarr.open_group(tmp_path, use_consolidated=False), {"new": 2}, None)
    assert cj.read_tree(group) == {"new": 2, "old": 1}


def test_it_reads_what_h5py_wrote(tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file.update(text="é", raw=b"\xff", empty=h5py.Empty("f4"), alias=h5py.SoftLink("/text"))
        file["named_type"] = np.dtype("i2")
        assert cj.read_tree(file) == {"alias": "é", "empty": None, "raw": b"\xff", "text": "é"}


@pytest.mark.parametrize(
    ("target", "message"), [("/nowhere", "leads nowhere"), ("/a", "has no end"), ("/a/link", "link 'link'")]
)
def test_a_broken_or_circular_hdf5_link_is_refused(tmp_path, target, message):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file["a/link"] = h5py.SoftLink(target)
        with pytest.raises(cj.ConfigError, match=message):
            cj.read_tree(file)


@pytest.mark.slow
def test_a_new_process_reads_hdf5_filters_that_need_a_plugin(tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        cj.write_tree(file, {"x": np.ones(1000)}, [cj.Zstd()])
    source = "import sys, h5py, codecjar; print(codecjar.read_tree(h5py.File(sys.argv[1]))['x'].sum())"
    assert run_python(source, tmp_path / "file.h5") == "1000.0\n"


def test_anything_but_a_group_is_refused():
    with pytest.raises(cj.ConfigError, match="not Array"):
        cj.read_tree(zarr.create_array({}, shape=(1,), dtype="i1"))


def test_hdf5_names_and_text_that_are_not_utf_8_stay_bytes(tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file[b"\xff"] = 1
        file.create_dataset("text", data=b"\xe9", dtype=h5py.string_dtype())
        assert cj.read_tree(file) == {"text": b"\xe9", b"\xff": 1}


class StoreWithEmptyListings(zarr.storage.LocalStore):
    """Lists nothing, as zarr's store does for a web server without index pages."""

    async def list_dir(self, prefix):
        for key in ():
            yield key


class StoreWithoutListings(zarr.storage.LocalStore):
    supports_listing = False


class StoreThatForbidsListings(zarr.storage.LocalStore):
    def list_dir(self, prefix):
        raise PermissionError(prefix)


@pytest.mark.parametrize(
    "store_class", [StoreWithEmptyListings, StoreWithoutListings, StoreThatForbidsListings]
)
def test_a_store_that_cannot_be_listed_needs_consolidated_metadata(tmp_path, store_class):
    tree = {"a": {"b": 1}, "c": "text"}
    cj.write_tree(zarr.open_group(tmp_path, zarr_format=2), tree, None)
    store = store_class(tmp_path, read_only=True)
    with pytest.raises(cj.ConfigError, match="consolidated"):
        cj.read_tree(zarr.open_group(store, mode="r"))
    zarr.consolidate_metadata(tmp_path)
    assert cj.read_tree(zarr.open_group(store, mode="r")) == tree
    assert cj.read_tree(zarr.open_group(store, mode="r")["a"]) == tree["a"]
