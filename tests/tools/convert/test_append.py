"""`convert(sources, target, append_dim=)`, checked with xarray and zarr."""

import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import codecjar as cj
from codecjar.errors import CodecWarning
from codecjar.stores.location import StoreLocation

from helpers.archives import assert_holds, decode_store, edit_file, temperatures, write_month, write_months
from helpers.support import bytes_of, contents, field, needs_posix

PACKING = 0.001, 280.0
NAN_CODE = {"encode": [["NaN", -32768]], "decode": [[-32768, "NaN"]]}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "archive.zarr"


def append(sources, target, **options):
    return cj.convert(sources, target, append_dim="time", **options)


def assert_refused(sources, target, error, message, **options):
    before = contents(target)
    with pytest.raises(error, match=message) as caught:
        append(sources, target, **options)
    assert contents(target) == before
    return caught.value


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": {"time": 4, "lat": 4}},
        {"chunks": {"time": 5}},
        {"chunks": {"time": 100}, "zarr_format": 2},
        {"chunks": {"time": 2, "lon": 3}, "shards": {"time": 8, "lon": 6}},
        {
            "chunks": {"time": 3},
            "shards": {"time": 30},
            "codecs": [cj.AxisDelta(0), cj.PCodec(), cj.CRC32C()],
        },
        {"chunks": {"time": 4}, "codecs": []},
    ],
    ids=["part-filled", "full", "format 2", "shards", "one shard", "uncompressed"],
)
def test_an_append_extends_the_store_and_changes_only_its_shapes(tmp_path, target, layout):
    paths = write_months(tmp_path, [5, 1, 8, 6], packing=PACKING)
    cj.convert(paths[0], target, concat_dim="time", **layout)
    before = cj.open_group(target)["t2m"].metadata.to_dict()
    assert append(paths[1], target).appended_steps == 1
    assert append(paths[:1:-1], target).appended_steps == 14
    with cj.enable():
        assert_holds(target, paths)
        assert_holds(target, paths, consolidated=False)
    assert cj.open_group(target)["t2m"].metadata.to_dict() == before | {"shape": (20, 6, 8)}
    report = cj.verify(target)
    assert (report.ok, report.stray_keys, report.warnings) == (True, {}, ())


@pytest.mark.slow
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 7), min_size=2, max_size=4),
    chunk=st.integers(1, 5),
    chunks_per_shard=st.integers(0, 3),
    axis=st.integers(0, 1),
)
def test_any_appends_give_the_concatenation(lengths, chunk, chunks_per_shard, axis):
    values = np.arange(1.0, 3 * sum(lengths) + 1).reshape(-1, 3)
    values[1::4] = 0  # The fill value, so that some chunks are not stored.
    whole = xr.Dataset({"u": (("time", "x"), values)}, {"time": np.arange(sum(lengths))})
    whole = whole.transpose(*(("x", "time") if axis else ("time", "x")))
    first, *later = (whole.isel(time=steps) for steps in np.split(whole.time.values, np.cumsum(lengths)[:-1]))
    encoding = {"chunks": (chunk, chunk), "fill_value": 0}
    if chunks_per_shard:
        encoding["shards"] = (chunk * chunks_per_shard,) * 2
    first.to_zarr(store := {}, encoding={"u": encoding, "time": {"chunks": (3,)}}, consolidated=False)
    for part in later:
        append(part, store)
    xr.testing.assert_identical(xr.open_zarr(store, consolidated=False), whole)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_store_that_xarray_wrote_keeps_its_packing_and_units(tmp_path, target, zarr_format, consolidated):
    first = write_month(tmp_path / "first.nc", 0, 5, packing=PACKING)
    xr.load_dataset(first).to_zarr(target, zarr_format=zarr_format, consolidated=consolidated)
    keys = set(contents(target))
    second = write_month(
        tmp_path / "second.nc", 5, 4, packing=(0.002, 279.0), fill_value=-32768, own_epoch=True
    )
    append(second, target)
    assert_holds(target, [first, second], 1e-12, consolidated=consolidated)
    assert zarr.open_array(target / "t2m").dtype == "i2"
    assert {key for key in contents(target) if "." in key and not key[-1].isdigit()} <= keys
    assert (zarr.open_group(target).metadata.consolidated_metadata is not None) == consolidated
    assert cj.compare([first, second], target, concat_dim="time").ok


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_the_consolidated_metadata_of_the_groups_above_stays_current(tmp_path, target, zarr_format):
    paths = write_months(tmp_path, [3, 2, 2])
    xr.load_dataset(paths[0]).to_zarr(target, group="runs/a", zarr_format=zarr_format, consolidated=True)
    append(paths[1], target / "runs" / "a")
    append(paths[2], zarr.open_group(target, path="runs/a", use_consolidated=False))
    assert_holds(target, paths, group="runs/a", consolidated=True)
    assert cj.verify(target).ok


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "codecs",
    [
        [cj.BitRound(12), cj.Zstd()],
        [cj.ScaleOffset(scale=50), cj.CastValue("int16", scalar_map=NAN_CODE)],
        [cj.ZFPY(mode=4, tolerance=0.05)],
        [cj.SPERR(0.05), cj.CRC32C()],
    ],
    ids=["BitRound", "CastValue", "ZFPY", "SPERR"],
)
def test_lossy_codecs_never_change_the_old_values(target, codecs, sharded):
    whole = xr.Dataset(
        {"t": (("time", "y", "x"), field((21, 12, 10))), "height": ("x", field(10))}, {"time": range(21)}
    )
    shards = {"time": 16} if sharded else None
    named = {"t": codecs, "height": cj.BitRound(5)}
    cj.convert(whole.isel(time=slice(11)), target, codecs=named, chunks={"time": 8}, shards=shards)
    for start, stop in (11, 13), (13, 21):
        before = cj.open_group(target)["t"][...]
        part = whole.isel(time=slice(start, stop))
        report = append(part, target)
        after = cj.open_group(target)["t"][...]
        np.testing.assert_array_equal(after[:start], before)
        assert report.changes["t"].max_error == np.abs(after[start:] - part.t.values).max() <= 0.05
    assert not np.array_equal(after, whole.t)
    unchanged = contents(target)
    assert append(part, target).appended_steps == 0
    assert contents(target) == unchanged
    assert_refused(part.assign(t=part.t + 0.5), target, cj.ConfigError, "in the target already")


@pytest.mark.slow
def test_new_values_are_rounded_only_if_max_error_asks_for_it(tmp_path, target):
    paths = write_months(tmp_path, [3] * 4, dtype="f8")
    cj.convert(paths[0], target, concat_dim="time", max_error={"t2m": 0.01}, chunks={"time": 50})
    for path, max_error, record in zip(paths[1:], [None, "recorded", 0.5], [0.01, 0.01, 0.5], strict=True):
        before = decode_store(target).t2m.values
        append(path, target, max_error=max_error)
        after = decode_store(target).t2m
        np.testing.assert_array_equal(after[:-3], before)
        error = np.nanmax(np.abs(after[-3:] - temperatures(len(before), 3)))
        assert error == 0 if max_error is None else record / 4 < error <= record
        assert after.attrs["codecjar_max_error"] == record
    assert_holds(target, paths, 0.5)
    assert cj.compare(paths, target, concat_dim="time", max_error="recorded").ok


def test_rounding_leaves_classes_and_missing_values_alone():
    def month(start):
        classes = np.arange(start, start + 3, dtype="i2")
        flux = xr.Variable("time", [-999.0, -999.4, 7.3], {"missing_value": -999.0})
        return xr.Dataset({"classes": ("time", classes), "flux": flux}, {"time": classes + 0.1})

    cj.convert(month(0), store := {})
    append(month(3), store, max_error=2)
    group = zarr.open_group(store)
    assert (group["classes"][3:].tolist(), group["time"][3:].tolist()) == ([3, 4, 5], [3.1, 4.1, 5.1])
    assert group["flux"][3:].tolist() == [-999, -1000, 8]


@pytest.mark.slow
def test_the_record_includes_what_the_sources_have_lost(tmp_path, target):
    paths = write_months(tmp_path, [3, 3, 3])
    cj.convert(paths[0], target, max_error={"t2m": 0.5})
    for path in paths[1:]:
        cj.convert(path, path.with_suffix(".zarr"), max_error={"t2m": 0.25})
    append(paths[1].with_suffix(".zarr"), target, max_error="recorded")
    assert cj.info(target)["t2m"].max_error == 0.5
    append(paths[2].with_suffix(".zarr"), target, max_error={"t2m": 1})
    assert cj.info(target)["t2m"].max_error == 1.25
    assert_holds(target, paths, 1.25)


def test_values_off_the_targets_packing_need_a_bound(tmp_path, target):
    first = write_month(tmp_path / "first.nc", 0, 5, packing=PACKING)
    second = write_month(tmp_path / "second.nc", 5, 4, packing=(0.00123, 279.5))
    cj.convert(first, target, chunks={"time": 3})
    for max_error in None, "recorded", 0.0001:
        assert_refused(
            second, target, cj.DataLossError, r"second\.nc has 28.*give a max_error", max_error=max_error
        )
    append(second, target, max_error={"t2m": 0.005})
    assert_holds(target, [first, second], 0.005)
    assert cj.compare([first, second], target, concat_dim="time", max_error="recorded").ok


@pytest.mark.parametrize(
    ("options", "codecs", "value", "message"),
    [
        (
            {"packing": PACKING},
            None,
            331.5,
            "outside the range of the target's int16, from 247.232 to 312.767",
        ),
        ({"packing": PACKING}, None, 270.001, "would take for a missing value"),
        ({"packing": PACKING}, None, np.inf, "outside the range"),
        ({"dtype": "f4"}, None, 280.1, "float32 would change by"),
        ({"dtype": "i2", "fill_value": None}, None, np.nan, "no _FillValue"),
        (
            {"fill_value": np.nan},
            [cj.ScaleOffset(scale=100), cj.CastValue("int16", scalar_map=NAN_CODE)],
            331.5,
            "codecs",
        ),
        ({"packing": (0.5, 280.0), "fill_value": -100}, [cj.AsType("i1")], 400.0, "codecs cannot hold"),
    ],
)
def test_a_value_that_the_target_cannot_hold_is_quoted_and_nothing_changes(
    tmp_path, target, options, codecs, value, message
):
    values = np.full((9, 6, 8), 281.0)
    first = write_month(tmp_path / "first.nc", 0, 5, values=values[:5], **options)
    cj.convert(first, target, chunks={"time": 3, "lat": 4}, codecs={"t2m": codecs})
    values[7, 5, 2] = value
    second = write_month(tmp_path / "second.nc", 5, 9, values=values, dtype="f8")
    error = assert_refused(second, target, cj.DataLossError, message)
    assert f"t2m in {second} has {'a missing value' if np.isnan(value) else value} at [7, 5, 2]" in str(error)


def test_stored_codecs_must_keep_a_given_bound(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    cj.convert(paths[0], target, codecs={"t2m": cj.BitRound(8)})
    assert_refused(paths[1], target, cj.DataLossError, "more than max_error", max_error=0.01)


def test_what_is_there_already_is_skipped(tmp_path, target):
    paths = write_months(tmp_path, [3, 4, 2], dtype="f8")
    cj.convert(paths[:2], target, concat_dim="time", max_error=0.1)
    before = contents(target)
    for sources in paths[0], paths[:2], write_month(tmp_path / "within.nc4", 2, 3, dtype="f8"):
        assert append(sources, target).appended_steps == 0
    assert contents(target) == before
    assert append(tmp_path / "*.nc", target).appended_steps == 2
    np.testing.assert_allclose(decode_store(target).t2m, temperatures(0, 9), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        (14, None, r"overlaps .*: its time is 2000-01-01 14:00:00 \(14 hours since 2000-01-01\) to"),
        (2, None, "does not follow .*: its time is 2000-01-01 02:00:00"),
        (
            12,
            lambda file: file["t2m"].__setitem__((1, 0, 0), 300),
            r"has 300.0 at \[1, 0, 0\], where the target has 28",
        ),
        (15, lambda file: file["lat"].__setitem__(0, 49), "has 49.0 at .* must be equal"),
        (15, lambda file: file["t2m"].setncattr("units", "degC"), "the units 'degC'"),
        (15, lambda file: file["time"].setncattr("calendar", "360_day"), "the calendar"),
        (15, lambda file: file.createVariable("extra", "f4", ["time"]), "lacks the variable extra"),
    ],
)
def test_a_source_that_does_not_continue_the_target_is_refused(tmp_path, target, start, change, message):
    cj.convert(write_month(tmp_path / "first.nc", 10, 5), target)
    second = write_month(tmp_path / "second.nc", start, 3)
    if change:
        edit_file(second, change)
    assert str(second) in str(assert_refused(second, target, cj.ConfigError, message))


def test_every_growing_variable_and_coordinate_must_be_given(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    cj.convert(paths[0], target)
    second = xr.load_dataset(paths[1])
    for name in "t2m", "lat":
        assert_refused(second.drop_vars(name), target, cj.ConfigError, f"lacks the variable {name}")
    assert_refused(second, target, cj.ConfigError, "t2m cannot be left out", exclude="t2m")
    append(second.drop_vars("mask"), target)
    assert_holds(target, paths)
    zarr.open_array(target / "t2m").resize((7, 6, 8))
    assert_refused(second, target, cj.ConfigError, "resize them to the same length")


def test_options_that_would_change_the_target_are_refused(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    with pytest.raises(cj.ConfigError, match=r"no zarr array or group .* concat_dim"):
        append(paths[0], target)
    assert not target.exists()
    cj.convert(paths[0], target)
    for option, value in {
        "chunks": 2,
        "codecs": cj.Zlib(),
        "relative_error": 0.1,
        "concat_dim": "lat",
    }.items():
        assert_refused(
            paths[1], target, cj.ConfigError, f"{option} cannot be used with append_dim", **{option: value}
        )
    before = contents(target)
    assert append(paths[1], target, dry_run=True).changes["t2m"].stages
    assert contents(target) == before


def test_a_decreasing_coordinate_and_labels_can_be_continued():
    def levels(*values):
        return xr.Dataset({"u": ("time", np.arange(len(values)))}, {"time": list(values)})

    cj.convert(levels(1000, 850), store := {})
    append([levels(500), levels(700)], store)
    assert xr.open_zarr(store).time.values.tolist() == [1000, 850, 700, 500]
    with pytest.raises(cj.ConfigError, match="overlaps"):
        append(levels(600), store)
    cj.convert(levels("oslo", "rome"), store := {})
    append(levels("bern", "wien"), store)
    assert xr.open_zarr(store).time.values.tolist() == ["oslo", "rome", "bern", "wien"]
    with pytest.raises(cj.ConfigError, match="both have time 'rome'"):
        append(levels("riga", "rome"), store)
    with pytest.raises(cj.DataLossError, match="'helsinki'"):
        append(levels("helsinki"), store)


def test_without_a_coordinate_a_repeat_is_skipped_with_a_warning():
    array = zarr.create_array(store := {}, data=np.arange(5), chunks=(3,))
    cj.convert(np.arange(5, 7), array, append_dim=0)
    before = bytes_of(store)
    with pytest.warns(CodecWarning, match="already ends with these values"):
        cj.convert(np.arange(5, 7), store, append_dim=0)
    assert bytes_of(store) == before
    assert zarr.open_array(store)[:].tolist() == list(range(7))


def test_without_a_coordinate_a_pattern_may_match_all_the_old_files_too(tmp_path, target):
    for number in range(4):
        xr.Dataset({"u": ("time", [number, number])}).to_netcdf(tmp_path / f"{number}.nc")
    cj.convert(tmp_path / "[01].nc", target, concat_dim="time")
    with pytest.warns(CodecWarning, match=r"sources before \S*2\.nc were skipped"):
        assert append(tmp_path / "*.nc", target).appended_steps == 4
    assert xr.open_zarr(target).u.values.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("sources", [[[1, 3], [4]], [[2], [4]]], ids=["same length", "same last step"])
def test_without_a_coordinate_a_partial_likeness_skips_nothing(sources):
    zarr.create_array(store := {}, data=np.array([1, 2]))
    cj.convert(list(map(np.array, sources)), store, append_dim=0)
    assert zarr.open_array(store)[:].tolist() == [1, 2, *sources[0], *sources[1]]


@pytest.mark.slow
def test_an_append_is_rechunked_in_stages_within_max_memory(target):
    whole = xr.Dataset({"t": (("time", "y", "x"), field((150, 60, 80)))}, {"time": range(150)})
    cj.convert(whole.isel(time=slice(30)), target, concat_dim="time", chunks={"time": 100, "y": 10, "x": 10})
    report = append(whole.isel(time=slice(30, None)).chunk(time=1), target, max_memory="500kB")
    assert len(report.changes["t"].stages) == 2
    xr.testing.assert_equal(xr.open_zarr(target), whole)


def test_an_icechunk_session_can_be_appended_to(tmp_path):
    paths = write_months(tmp_path, [3, 4])
    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    for path, option in zip(paths, ["concat_dim", "append_dim"], strict=True):
        session = repository.writable_session("main")
        cj.convert(path, session.store, **{option: "time"})
        session.commit(path.name)
    assert_holds(repository.readonly_session("main").store, paths, consolidated=False)


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(("zarr_format", "consolidated"), [(2, False), (2, True), (3, False), (3, True)])
@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Failed to open Zarr", "ignore:Object at")
def test_a_stop_after_any_write_leaves_a_store_that_opens_and_the_same_call_finishes(
    tmp_path, target, monkeypatch, zarr_format, consolidated
):
    paths = write_months(tmp_path, [5, 4])
    encoding = {"t2m": {"chunks": (4, 6, 8)}}
    xr.load_dataset(paths[0]).to_zarr(
        tmp_path / "old", zarr_format=zarr_format, consolidated=consolidated, encoding=encoding
    )
    append(paths[1], shutil.copytree(tmp_path / "old", tmp_path / "new"), max_error={"t2m": 0.01})
    put = StoreLocation.put
    lengths = []
    for allowed_writes in range(100):
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(tmp_path / "old", target)
        remaining = iter(range(allowed_writes))

        def put_until_killed(location, items, remaining=remaining):
            for key, data in items.items():
                if location.local_path() == target and next(remaining, None) is None:
                    raise Killed
                put(location, {key: data})

        with monkeypatch.context() as patch:
            patch.setattr(StoreLocation, "put", put_until_killed)
            try:
                append(paths[1], target, max_error={"t2m": 0.01})
                break
            except Killed:
                pass
        lengths.append(decode_store(target).sizes["time"])
        assert_holds(target, paths if lengths[-1] == 9 else paths[:1], 0.01)
        append(paths[1], target, max_error={"t2m": 0.01})
        assert contents(target) == contents(tmp_path / "new")
    assert (set(lengths), lengths) == ({5, 9}, sorted(lengths))


KILL_AT_RENAME = """
import os, signal, sys
import codecjar as cj
source, target, count = sys.argv[1:]
renames = iter(range(int(count)))

def kill_at_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).startswith(target) and next(renames, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_rename)
cj.convert(source, target, append_dim="time")
"""


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("count", [1, 5])
def test_the_same_call_tidies_up_after_a_real_kill(tmp_path, target, count):
    paths = write_months(tmp_path, [5, 4])
    cj.convert(paths[0], target, chunks={"time": 4})
    append(paths[1], shutil.copytree(target, tmp_path / "new"))
    killed = subprocess.run([sys.executable, "-c", KILL_AT_RENAME, paths[1], target, str(count)], check=False)
    assert killed.returncode == -9
    assert any(key.endswith(".partial") for key in contents(target))
    assert_holds(target, paths[: 1 if count == 1 else 2])
    append(paths[1], target)
    assert contents(target) == contents(tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["threads", pytest.param("processes", marks=[pytest.mark.slow, needs_posix])]
)
def test_two_appenders_at_once_take_turns(tmp_path, target, kind):
    paths = write_months(tmp_path, [3] * 7)
    cj.convert(paths[0], target, concat_dim="time", chunks={"time": 10})
    spawn = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    with (ThreadPoolExecutor if kind == "threads" else spawn)(2) as executor:
        for stop in 3, 5, 7:  # One appends a file, and the other appends the same file and the next.
            sources = paths[stop - 2], paths[stop - 2 : stop]
            reports = executor.map(partial(cj.convert, target=target, append_dim="time"), sources)
            assert sum(report.appended_steps for report in reports) == 6
    assert_holds(target, paths)


def test_an_append_stops_if_another_writer_has_resized_the_target(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    cj.convert(paths[0], target)

    def resize(path, done, total):
        if path == "t2m":
            zarr.open_array(target / "time").resize((4,))

    with pytest.raises(OSError, match="has changed meanwhile"):
        append(paths[1], target, progress=resize)
    assert zarr.open_array(target / "t2m").shape == (3, 6, 8)


def test_a_coordinate_that_is_packed_with_float32_is_found_in_the_target(target):
    packing = {"scale_factor": np.float32(5.6e-5), "add_offset": np.float32(0.151844)}
    sources = [
        xr.Dataset({"u": ("y", rows * 2.0)}, {"y": ("y", rows, packing)})
        for rows in np.arange(9, dtype="i2").reshape(3, 3)
    ]
    cj.convert(sources[:2], target, concat_dim="y")
    assert cj.convert(sources, target, append_dim="y").appended_steps == 3
    assert zarr.open_array(target / "y")[:].tolist() == list(range(9))
    assert cj.compare(sources, target, concat_dim="y").ok


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("dtype", "keeps_encoding"), [("S19", True), (object, True), (object, False)])
def test_characters_are_appended_to_the_strings_that_xarray_made_of_them(
    tmp_path, target, dtype, keeps_encoding, zarr_format
):
    paths = [tmp_path / f"wrfout_{day}.nc" for day in (1, 2)]
    for day, path in enumerate(paths, start=1):
        times = np.array([f"2000-01-0{day}_00:00:00", f"2000-01-0{day}_12"], dtype)
        variables = {"Times": ("time", times), "model": ((), np.array("WRF", dtype))}
        xr.Dataset(variables).to_netcdf(path, format="NETCDF3_64BIT")
    first = xr.load_dataset(paths[0])
    first = first if keeps_encoding else first.drop_encoding()
    first.to_zarr(target, zarr_format=zarr_format, consolidated=zarr_format == 2)
    assert append(paths[1], target).appended_steps == 2
    expected = np.concatenate([xr.load_dataset(path).Times for path in paths])
    assert xr.open_zarr(target, consolidated=False).Times.values.tolist() == expected.tolist()
    assert cj.compare(paths, target, concat_dim="time").ok
    assert not cj.compare(paths[::-1], target, concat_dim="time").ok


def test_an_empty_source_without_a_coordinate_is_not_taken_for_a_repeat(target):
    cj.convert([xr.Dataset({"u": ("time", [1.0, 2.0])})], target, concat_dim="time")
    report = append(xr.Dataset({"u": ("time", np.zeros(0))}), target)
    assert (report.appended_steps, report.warnings) == (0, ())
