"""Lossy codecs that are given for a whole group leave its coordinates, bounds and flags exact."""

import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.support import SHARED, field, needs_shared
from helpers.user_codecs import Keep, Snap

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:numpy.ndarray size changed")

LOSSY = [
    [cj.BitRound(3), cj.Zstd()],
    [cj.ZFPY(tolerance=4)],
    [cj.FixedScaleOffset(0, 0.5, astype="i4"), cj.Delta(), cj.Shuffle(), cj.Zstd()],
]


def tree():
    """Return a tree that uses each way in which CF identifies a coordinate.

    Only `data`, `child/t` and `child/spread` are data variables.
    """

    def variable(dims, **attributes):
        return dims, field((6,) * len(dims.split()), "f8"), attributes

    references = {
        "grid_mapping": "crs: lat lon",
        "cell_measures": "area: ../cell_area",
        "ancillary_variables": "spread",
    }
    root = {
        "time": (
            "time",
            1_044_552.0 + np.arange(744),
            {"units": "hours since 1900-01-01", "bounds": "edges"},
        ),
        "edges": (("time", "two"), 1_044_552.0 + np.arange(1488).reshape(744, 2)),
        "cell_area": variable("y"),
        "surface": variable("y"),
        "data": variable("y"),
    }
    child = {
        "t": (("y", "x"), field((6, 6)), references | {"coordinates": "lat lon"}),
        "spread": variable("x"),
        "x": variable("x"),
        "lat": variable("y"),
        "lon": variable("x"),
        "crs": ((), 281.3),
        "level": variable("z", formula_terms="a: level orog: surface"),
        "lonely": variable("z", units="degrees_east"),
        "observed": variable("z", units="days since 2000-01-01"),
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(root), "/child": xr.Dataset(child)})


def changed(first, second):
    """Return the paths of the arrays whose values differ between two stores."""
    old, new = (dict(zarr.open_group(path, mode="r").members(None)) for path in (first, second))
    arrays = [name for name, node in old.items() if isinstance(node, zarr.Array)]
    return {name for name in arrays if not np.array_equal(old[name][...], new[name][...], equal_nan=True)}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [(2, 2), (2, 3), (3, 3)])
@pytest.mark.parametrize("codecs", LOSSY, ids=str)
def test_only_the_data_changes(source, target, codecs, tmp_path):
    dataset = tree()
    for node in dataset.subtree:
        for variable in node.variables.values():
            variable.encoding = {"_FillValue": None} | ({"fill_value": 0} if source == 3 else {})
    dataset.to_zarr(tmp_path / "a", zarr_format=source)
    cj.convert(tmp_path / "a", tmp_path / "b", codecs=codecs, zarr_format=target)
    assert changed(tmp_path / "a", tmp_path / "b") == {"data", "child/t", "child/spread"}


def test_a_user_codec_counts_as_lossy_if_it_declares_an_error_bound(tmp_path):
    tree().to_zarr(tmp_path / "a", zarr_format=3)
    cj.convert(tmp_path / "a", tmp_path / "b", codecs=[Keep(), Snap()])
    assert changed(tmp_path / "a", tmp_path / "b") == {"data", "child/t", "child/spread"}
    assert zarr.open_array(tmp_path / "b/time").filters == (Keep(),)


class Hides(Keep, codec_name="tests.hides"):
    """A lossy codec that declares no error bound."""

    def encode_chunk(self, data, spec):
        return np.round(data)


def test_a_loss_that_a_codec_does_not_declare_never_reaches_a_coordinate(tmp_path):
    tree().to_zarr(tmp_path / "a", zarr_format=3)
    with pytest.raises(cj.DataLossError, match="error_bound"):
        cj.convert(tmp_path / "a", tmp_path / "b", codecs=Hides())


def test_a_coordinate_converted_on_its_own_gets_the_lossy_codec(tmp_path):
    tree().to_zarr(tmp_path / "a", zarr_format=3)
    cj.convert(tmp_path / "a/time", tmp_path / "b", codecs=cj.BitRound(14))
    assert len(set(zarr.open_array(tmp_path / "b")[...])) < 30


@needs_shared
@pytest.mark.parametrize(
    ("name", "data"), [("nemo_sst", "tos"), ("hybrid_height", "air_potential_temperature")]
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_only_the_data_variable_changes_in_real_datasets(name, data, zarr_format, tmp_path):
    with xr.open_dataset(SHARED / "datasets" / f"{name}.nc", decode_times=False) as dataset:
        dataset.to_zarr(tmp_path / "a", zarr_format=zarr_format)
        cj.convert(tmp_path / "a", tmp_path / "b", codecs=LOSSY[0])
        assert xr.open_zarr(tmp_path / "b", decode_times=False)[data].count() == dataset[data].count()
    assert changed(tmp_path / "a", tmp_path / "b") == {data}
