"""Per-array settings, `suggest_all`, and the `convert`, `compare` and `info` commands on whole datasets."""

import json
import pickle

import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj
from codecjar.cli.main import main

from helpers.climate_dataset import climate, reopened, written
from helpers.peers import imagecodecs_registered
from helpers.support import SHARED, contents, field, needs_shared

# Coordinates, bounds, flags and labels, which a bound for the whole dataset must not change.
EXACT_ARRAYS = "time", "lat", "lon", "lat_bnds", "altitude", "quality", "region", "station", "is_land"


@pytest.fixture(scope="module", params=[2, 3])
def old(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("old"), request.param)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return written(
        tmp_path_factory.mktemp("small"),
        3,
        climate(3)[["t2m", "u10", "u100", "lat_bnds"]].drop_vars("altitude"),
    )


@pytest.mark.slow
def test_a_global_bound_is_in_physical_units_and_leaves_coordinates_exact(old):
    choices = cj.suggest_all(old, max_error=0.05, readers="plugins")
    assert pickle.loads(pickle.dumps(choices)) == choices
    report = cj.convert(old, new := {}, codecs=choices)
    before = reopened(old)
    after = reopened(new)
    comparison = cj.compare(old, new, max_error=0.05)
    assert comparison.ok
    assert not cj.compare(old, new).ok
    assert not report.unprotected
    for name in EXACT_ARRAYS:
        xr.testing.assert_identical(after[name], before[name])
    for name in "t2m", "sst", "u10", "u100":
        error = np.abs(after[name].astype("f8") - before[name])
        found = comparison.arrays[name]
        np.testing.assert_array_equal(after[name].isnull(), before[name].isnull())
        assert 0.01 < found.max_error == report.changes[name].max_error <= 0.05
        assert (found.max_error, found.rms_error) == pytest.approx(
            (float(error.max()), float((error**2).mean()) ** 0.5)
        )
        assert error.values[found.worst] == pytest.approx(found.max_error)
        assert found.changed == (error > 0).sum()
        assert 0.01 < choices[name].error <= 0.05
        assert report.changes[name].bytes_after < report.changes[name].bytes_before / 2


@pytest.mark.slow
def test_convert_compare_and_info_commands_agree(old, tmp_path, capsys):
    new = str(tmp_path / "new")
    bounds = ["--max-error", "t2m=0.01", "--max-error", "u*=0.05"]
    command = ["convert", str(old), new, *bounds, "--chunks", "time=-1,lat=20,lon=20", "--readers", "plugins"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("t2m", "u100", "CRC32C", "largest change"))
    assert main(["compare", str(old), new, *bounds, "--plot", str(tmp_path / "errors.png")]) == 0
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    assert main(["compare", str(old), new, "--max-error", "t2m=0.01", "--json"]) == 1
    arrays = json.loads(capsys.readouterr().out)["arrays"]
    assert {name for name, each in arrays.items() if not each["ok"]} == {"u10", "u100"}
    assert main(["info", new, "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [listed["arrays"][name]["chunks"] for name in ("t2m", "lat_bnds", "time")] == [
        [12, 20, 20],
        [20, 2],
        [12],
    ]
    chunks = [
        data
        for key, data in contents(tmp_path / "new").items()
        if not key.rpartition("/")[2].startswith((".z", "zarr."))
    ]
    assert (listed["total"]["stored_bytes"], listed["total"]["stored_chunks"]) == (
        sum(map(len, chunks)),
        len(chunks),
    )
    assert main(["info", new]) == 0
    assert "total" in capsys.readouterr().out


@pytest.mark.slow
def test_resuming_chooses_the_same_codecs_whatever_the_timings(small, tmp_path, monkeypatch):
    def interrupt(path, done, total):
        if path == "u10":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cj.convert(small, tmp_path, max_error=0.01, progress=interrupt)
    monkeypatch.setattr("time.perf_counter", np.random.default_rng(0).random)
    report = cj.convert(small, tmp_path, max_error=0.01)
    assert report.resumed > 3
    assert report.changes["t2m"].max_error == cj.compare(small, tmp_path).arrays["t2m"].max_error > 0


def test_an_exact_path_overrides_patterns_and_is_needed_to_change_a_coordinate(small):
    choices = cj.suggest_all(small, max_error={"*": 0.5, "u1*": 0.1, "u10": 0, "l*": 1, "/lon": 5})
    errors = {path: entry.error for path, entry in choices.items()}
    assert errors["u10"] == errors["lat"] == errors["lat_bnds"] == 0
    assert 0.01 < errors["u100"] <= 0.1 < errors["t2m"] <= 0.5 < errors["lon"] <= 5


def test_integers_that_may_be_labels_change_only_if_selected_by_name():
    image = (field((200, 200)) * 9).astype("u2")
    root = zarr.create_group({})
    root.create_array("counts", data=image)
    root.create_group("image", attributes={"multiscales": []}).create_array("0", data=image)
    root.create_group(
        "image/labels/cells", attributes={"ome": {"multiscales": [], "image-label": {}}}
    ).create_array("0", data=image)
    for bound, changed in (9, {"image/0"}), ({"*/0": 9, "c*": 9}, {"image/0", "counts"}):
        assert {
            path for path, entry in cj.suggest_all(root, max_error=bound).items() if entry.error
        } == changed


@pytest.mark.slow
def test_readers_and_speed_limit_the_choice(small):
    for zarr_format in 2, 3:
        choices = cj.suggest_all(small, max_error=0.01, readers="any", zarr_format=zarr_format)
        assert {entry.readers for entry in choices.values()} == {"any zarr library"}
        assert not cj.convert(small, {}, codecs=choices, zarr_format=zarr_format).unprotected
    fast = cj.suggest_all(small, relative_error=0.001, prefer="speed")
    assert not any(
        isinstance(codec, cj.SPERR | cj.BZ2 | cj.LZMA) for entry in fast.values() for codec in entry.pipeline
    )
    assert fast["t2m"].error > 0


def test_codecs_by_name(small):
    codecs = {"u*": [cj.BitRound(5), cj.Zstd(9)], "l*": [cj.BitRound(5), cj.GZip()], "lon": cj.Quantize(0)}
    changes = cj.convert(small, {}, codecs=codecs).changes
    assert changes["u100"].codecs == ("BitRound(keepbits=5)", "Zstd(level=9)")
    assert (changes["u10"].codecs, changes["lat"].codecs, changes["t2m"].codecs) == (
        ("Zstd(level=9)",),
        ("GZip()",),
        ("Zstd()",),
    )
    assert changes["lat"].max_error == 0 < changes["lon"].max_error
    with pytest.raises(cj.ConfigError, match="u10: BitRound"):
        cj.convert(small, {}, codecs={"u10": cj.BitRound(5)})
    with pytest.raises(cj.DataLossError, match="more than max_error"):
        cj.convert(small, target := {}, codecs=cj.BitRound(2), max_error=0.01)
    assert not target


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {"chunks": {"lat": 7, "lon": 99}},
            {"t2m": ((1, 7, 40), None), "lat": ((7,), None), "time": ((3,), None)},
        ),
        (
            {"chunks": {"lat": 7, "u*": (-1, 5, 5), "u100": [1, 2, 3]}},
            {"u10": ((3, 5, 5), None), "u100": ((1, 2, 3), None)},
        ),
        (
            {"chunks": {"lat": 7}, "shards": {"time": -1, "lat": -1}},
            {"t2m": ((1, 7, 40), (3, 35, 40)), "lon": ((40,), None)},
        ),
        (
            {"chunks": {"lat": 7}, "shards": {"lat": 14, "t2m": "auto", "u10": False}},
            {"t2m": ((1, 7, 40), (3, 35, 40)), "u10": ((1, 7, 40), None)},
        ),
        ({"shards": "auto"}, {"t2m": ((1, 30, 40), (3, 30, 40)), "lat": ((30,), None)}),
    ],
)
def test_chunks_and_shards_by_name(small, arguments, expected):
    cj.convert(small, new := {}, **arguments)
    assert {
        path: (each.chunks, each.shards) for path, each in cj.info(new).items() if path in expected
    } == expected
    assert cj.compare(small, new).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_error": {"t2": 1}}, "did you mean 't2m'"),
        ({"max_error": {"U100*": 1}}, "did you mean 'u100'"),
        ({"codecs": {"lat_bounds": cj.Zstd()}}, "did you mean 'lat_bnds'"),
        ({"chunks": {"tme": 1}}, "no dimension: did you mean 'time'"),
        ({"shards": {"t3m": (1, 1, 1)}}, "did you mean 't2m'"),
        ({"chunks": {"t2m": 5}}, "give that array a shape"),
        ({"chunks": {"t2m": (5, 5)}}, "whose shape is"),
        ({"chunks": {"time": 0}}, "1 or more"),
        ({"max_error": {"t2m": -1}}, "0 or more"),
        ({"prefer": "both"}, "'size' or 'speed'"),
    ],
)
def test_a_wrong_name_or_value_is_refused_before_anything_is_written(small, arguments, message):
    with pytest.raises(cj.ConfigError, match=message):
        cj.convert(small, target := {}, **arguments)
    assert not target


@pytest.mark.parametrize(
    ("options", "path", "expected"),
    [
        (
            ["--chunks", "t2m=1,10,20,lat=5", "--shards", "auto"],
            "t2m",
            {"chunks": [1, 10, 20], "shards": [3, 30, 40]},
        ),
        (["--chunks", "u*=-1x5x5", "--chunks", "lon=8"], "u10", {"chunks": [3, 5, 5]}),
        (
            ["--codecs", "GZip()", "--codecs", "u*=Zstd(level=7), CRC32C()"],
            "u10",
            {"codecs": ["Zstd(level=7)", "CRC32C(location='end')"]},
        ),
        (["--codecs", "codecs=[GZip()]"], "u10", {"codecs": ["GZip()"]}),
    ],
)
def test_the_command_line_takes_per_array_settings(small, options, path, expected, tmp_path, capsys):
    assert main(["convert", str(small), str(tmp_path), *options]) == 0
    assert capsys.readouterr().out.count("no checksum protects") == ("--chunks" in options)
    main(["info", str(tmp_path), "--json"])
    assert expected.items() <= json.loads(capsys.readouterr().out)["arrays"][path].items()


@pytest.mark.slow
def test_the_suggest_commands_plot_and_take_a_dataset(small, tmp_path, capsys):
    for number, source in enumerate([small, small / "t2m"]):
        picture = tmp_path / f"{number}.svg"
        assert main(["suggest", str(source), "--max-error", "0.1", "--plot", str(picture)]) == 0
        assert "Decoding speed" in picture.read_text()
    capsys.readouterr()
    assert main(["suggest-all", str(small), "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)) == set(cj.info(small))


def test_re_encoding_with_the_sources_lossy_codec_warns(tmp_path, capsys):
    image = ((field((64, 64)) - 270) * 12).astype("u1")
    with imagecodecs_registered(2) as module:
        zarr.create_array(
            tmp_path / "a", data=image, chunks=(32, 32), zarr_format=2, compressors=module.Jpeg(level=70)
        )
        with pytest.warns(UserWarning, match="changed by up to"):
            report = cj.convert(tmp_path / "a", tmp_path / "b", chunks=(20, 20))
        assert (
            report.changes[""].max_error
            == cj.compare(tmp_path / "a", tmp_path / "b").arrays[""].max_error
            > 0
        )
        assert not cj.convert(tmp_path / "a", {}, chunks=(20, 20), codecs=cj.Zstd()).warnings
        assert main(["convert", str(tmp_path / "a"), str(tmp_path / "c"), "--chunks", "20"]) == 0
    assert "warning: the array changed" in capsys.readouterr().err


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("name", "bounds", "chunks"),
    [
        ("eraint_uvz.nc", ["z=20", "[uv]=0.05"], "month=-1,latitude=121,longitude=120"),
        ("nemo_sst.nc", ["0.01"], "y=165,x=100"),
        ("hybrid_height.nc", ["*=0.01"], "model_level_number=-1,grid_latitude=60"),
    ],
)
@pytest.mark.filterwarnings("ignore:variable .* has non-conforming")
def test_convert_compare_and_info_commands_on_real_files(name, bounds, chunks, tmp_path):
    source = str(SHARED / "datasets" / name)
    bounds = [f"--max-error={bound}" for bound in bounds]
    assert main(["convert", source, str(tmp_path), *bounds, "--chunks", chunks]) == 0
    assert main(["compare", source, str(tmp_path), *bounds]) == main(["info", str(tmp_path)]) == 0
    assert main(["compare", source, str(tmp_path)]) == 1
    with xr.open_dataset(source) as before:
        after = reopened(tmp_path)
        for each in before.variables:
            is_field = each in ("z", "u", "v", "tos", "air_potential_temperature")
            if is_field:
                np.testing.assert_allclose(
                    after[each], before[each], rtol=0, atol=20 if each == "z" else 0.05
                )
            else:
                xr.testing.assert_equal(after[each].variable, before[each].variable)
