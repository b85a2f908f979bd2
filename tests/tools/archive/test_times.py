"""Times with different units are joined exactly. cftime and xarray are the reference."""

import datetime

import cftime
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import codecjar as cj

from helpers.archives import assert_holds, write_months

CALENDARS = "standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"


def encoded(numbers, units, dtype="f8", **attributes):
    """Return a dataset that has not been decoded, as a file holds it."""
    time = xr.Variable("time", np.array(numbers, dtype), {"units": units, **attributes})
    return xr.Dataset({"u": ("time", np.zeros(len(numbers)))}, {"time": time})


def dates(store, name="time"):
    array = zarr.open_group(store)[name]
    return cftime.num2date(array[...], array.attrs["units"], array.attrs.get("calendar", "standard")).tolist()


@pytest.mark.parametrize("calendar", CALENDARS)
def test_times_and_bounds_with_an_epoch_in_each_file_are_exact(tmp_path, calendar):
    paths = write_months(tmp_path, [30, 25, 7], start=58 * 24, own_epoch=True, calendar=calendar)
    cj.convert(paths[1::-1], store := {}, concat_dim="time")
    cj.convert(paths[2], store, append_dim="time")
    assert_holds(store, paths)
    assert cj.compare(paths, store, concat_dim="time").ok
    assert zarr.open_group(store)["time"].attrs["units"].startswith("hours since")


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (encoded([0, 12], "hours since 2000-01-03"), ("days", "f4", [0, 1, 2, 2.5])),
        (encoded([0, 1], "hours since 2000-01-03"), ("hours", "i8", [0, 24, 48, 49])),
        (encoded([0.5], "seconds since 2000-01-03"), ("milliseconds", "i8", [0, 86_400_000, 172_800_500])),
        (encoded([2**24 + 1], "days since 2000-1-1", "i4"), ("days", "i8", [0, 1, 2**24 + 1])),
        (encoded([6], "Hours since 2000-01-03T00:00:00+06:00"), ("days", "f4", [0, 1, 2])),
        (encoded([0], "seconds since 2000-01-03 00:00:00 0:00"), ("days", "f4", [0, 1, 2])),
        (encoded([0], "d since 2000-01-03 6 -6"), ("days", "f4", [0, 1, 2.5])),
        (
            encoded([0], "s since 2000-01-03 00:00:0.0 UTC", calendar="proleptic_gregorian"),
            ("days", "f4", [0, 1, 2]),
        ),
    ],
)
def test_the_first_units_are_kept_if_they_hold_every_time(second, expected):
    cj.convert([encoded([0, 1], "days since 2000-01-01", "f4"), second], store := {}, concat_dim="time")
    time = zarr.open_group(store)["time"]
    unit, dtype, numbers = expected
    assert (time.attrs["units"], time.dtype, time[:].tolist()) == (f"{unit} since 2000-01-01", dtype, numbers)


@settings(max_examples=25)
@given(
    calendar=st.sampled_from(CALENDARS),
    years=st.lists(st.integers(1, 3000), min_size=2, max_size=2),
    units=st.lists(st.sampled_from(["days", "hours", "minutes", "seconds"]), min_size=2, max_size=2),
    seconds=st.lists(st.integers(0, 10**8), min_size=2, max_size=6, unique=True),
)
def test_any_dates_in_any_units_come_back(calendar, years, units, seconds):
    start = cftime.datetime(1999, 2, 27, calendar=calendar)
    expected = [start + datetime.timedelta(seconds=each) for each in sorted(seconds)]
    sources = []
    for part, unit, year in zip([expected[:1], expected[1:]], units, years, strict=True):
        text = f"{unit} since {year:04}-01-01"
        sources.append(encoded(cftime.date2num(part, text, calendar), text, calendar=calendar))
    if sources[0].time.units != sources[1].time.units:
        cj.convert(sources, store := {}, concat_dim="time")
        assert dates(store) == expected


def test_nanoseconds_missing_dates_and_durations_of_xarray_objects_survive():
    def dataset(time, seen, lead):
        variables = {"seen": ("time", np.array(seen, "M8[ns]")), "lead": ("time", np.array(lead, "m8[s]"))}
        return xr.Dataset(variables, {"time": np.array(time, "M8[ns]")})

    sources = [
        dataset(["2020-01-01", "2020-01-02"], ["NaT", "1990-05-05"], [86400, 0]),
        dataset(["2020-01-02T00:00:00.000000001"], ["2021-01-01T00:01"], [90]),
        dataset(["2021-01-01"], ["NaT"], ["NaT"]),
    ]
    cj.convert(sources, store := {}, concat_dim="time")
    xr.testing.assert_equal(xr.open_zarr(store, decode_timedelta=True), xr.concat(sources, "time"))
    assert cj.compare(sources, store, concat_dim="time").ok


def test_a_missing_time_stays_missing_in_new_units():
    first, second = encoded([0], "days since 2000-01-01"), encoded([1], "days since 2000-01-01")
    first["seen"] = "time", np.array([3], "i4"), {"units": "days since 2000-01-01"}
    second["seen"] = "time", np.array([-1], "i4"), {"units": "days since 2001-01-01", "_FillValue": -1}
    cj.convert([first, second], store := {}, concat_dim="time")
    np.testing.assert_array_equal(xr.open_zarr(store).seen, np.array(["2000-01-04", "NaT"], "M8[ns]"))


def test_months_are_joined_only_if_they_have_a_length_or_the_same_epoch():
    first = encoded([0, 1], "months since 2000-01-01")
    cj.convert([first, encoded([2], "months since 2000-01-01")], store := {}, concat_dim="time")
    assert zarr.open_group(store)["time"][:].tolist() == [0, 1, 2]
    with pytest.raises(cj.ConfigError, match="the units 'months since 2001-01-01'"):
        cj.convert([first, encoded([0], "months since 2001-01-01")], {}, concat_dim="time")
    years = [encoded([0.5], f"months since {year}-01-01", calendar="360_day") for year in (2000, 2001)]
    cj.convert(years, store := {}, concat_dim="time")
    assert zarr.open_group(store)["time"][:].tolist() == [0.5, 12.5]


def test_the_two_gregorian_calendars_differ_before_1582():
    sources = [
        encoded([0], "days since 1400-01-01", calendar="standard"),
        encoded([0], "days since 1500-01-01", calendar="proleptic_gregorian"),
    ]
    with pytest.raises(cj.ConfigError, match="the calendar"):
        cj.convert(sources, {}, concat_dim="time")


def test_an_append_takes_the_targets_units_or_is_refused():
    cj.convert(encoded([0, 1 / 24], "days since 1900-01-01"), floats := {})
    cj.convert(encoded([0, 1], "days since 1900-01-01", "i4"), integers := {})
    later = encoded([0, 1], "hours since 2020-01-01", "i4")
    cj.convert(later, floats, append_dim="time")
    assert [str(date) for date in dates(floats)[2:]] == ["2020-01-01 00:00:00", "2020-01-01 01:00:00"]
    assert cj.convert(later, floats, append_dim="time").appended_steps == 0
    with pytest.raises(cj.DataLossError, match=r"2020-01-01 01:00:00 \(1 hours since 2020-01-01\) at \[1\]"):
        cj.convert(later, integers, append_dim="time")


def test_times_in_no_order_must_still_follow_those_of_other_sources():
    units = "days since 2000-01-01"
    first, stray = encoded([0, 2, 1], units), encoded([5, 1.5, 7], units)
    with pytest.raises(cj.ConfigError, match=r"overlaps.*2000-01-02 12:00:00"):
        cj.convert([first, stray], {}, concat_dim="time")
    cj.convert([encoded([3, 4], units), first], store := {}, concat_dim="time")
    with pytest.raises(cj.ConfigError, match=r"overlaps.*2000-01-02 12:00:00"):
        cj.convert(stray, store, append_dim="time")
    cj.convert(encoded([6, 5, 7], units), store, append_dim="time")
    assert zarr.open_group(store)["time"][:].tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


@pytest.mark.parametrize("attributes", [{}, {"dtype": "timedelta64[s]"}], ids=["date", "duration"])
def test_an_absurd_time_is_quoted_in_the_refusal(attributes):
    epoch = "" if attributes else " since 2000-01-01"
    first, second = encoded([0], "days since 2000-01-01"), encoded([1], "days since 2000-01-01")
    first["seen"] = "time", np.array([3], "i4"), {"units": f"hours{epoch}", **attributes}
    second["seen"] = "time", [1e20], {"units": f"days{epoch}", **attributes}
    cj.convert([first], store := {}, concat_dim="time")
    with pytest.raises(cj.DataLossError, match=r"1e\+20 days"):
        cj.convert(second, store, append_dim="time")


def write_datetimes(path, dates, dtype):
    """Write a zarr group whose coordinate has one of NumPy's time dtypes. "seen" also has a NaT."""
    group = zarr.create_group(path)
    group.create_array("time", data=np.array(dates, dtype), dimension_names=["time"])
    group.create_array("seen", data=np.array([*dates[:-1], "NaT"], dtype), dimension_names=["time"])
    return path


@pytest.mark.parametrize(
    ("dates", "dtype", "expected"),
    [
        (["2100-01", "2100-03"], "M8[M]", "M8[ns]"),
        (["2300-01", "2300-03"], "M8[M]", "M8[us]"),
        (["2300-01-01", "2300-01-02"], "M8[s]", "M8[us]"),
        (["400000-01-01", "400000-01-02"], "M8[D]", "M8[ms]"),
    ],
)
def test_datetime_dtypes_get_the_finest_unit_that_reaches_every_date(tmp_path, dates, dtype, expected):
    early = ["2000-01-01T00:00:00.25", "2000-01-02"]
    sources = [
        write_datetimes(tmp_path / "b", dates, dtype),
        write_datetimes(tmp_path / "a", early, "M8[ns]"),
    ]
    cj.convert(sources, store := {}, concat_dim="time")
    joined = zarr.open_group(store)
    assert joined["time"].dtype == expected
    np.testing.assert_array_equal(joined["time"][:], np.array(early + dates, expected))
    np.testing.assert_array_equal(joined["seen"][:], np.array([early[0], "NaT", dates[0], "NaT"], expected))
    assert cj.compare(sources, store, concat_dim="time").ok
    assert cj.convert(sources[1], store, append_dim="time").appended_steps == 0


def test_dates_beyond_the_range_of_nanoseconds_are_refused_by_name(tmp_path):
    early = write_datetimes(tmp_path / "early", ["2000-01-01T00:00:00.000000001", "2000-01-02"], "M8[ns]")
    late = write_datetimes(tmp_path / "late", ["2300-01-01", "2300-01-02"], "M8[s]")
    with pytest.raises(cj.ConfigError, match=r"earliest in \S*early to the latest in \S*late"):
        cj.convert([early, late], store := {}, concat_dim="time")
    assert not store
    with pytest.raises(cj.DataLossError, match=r"late has 2300-01-01T00:00:00 .* datetime64\[ns\] cannot"):
        cj.convert(late, early, append_dim="time")
    assert zarr.open_array(early / "time").shape == (2,)
    assert not cj.compare([early, late], early, concat_dim="time").ok


@pytest.mark.parametrize("kind", ["M", "m"])
def test_a_time_differs_from_what_it_becomes_when_nanoseconds_overflow(kind):
    seconds = 10**10
    overflowed = np.array([seconds * 10**9 - 2**64], f"{kind}8[ns]")
    comparison = cj.compare(np.array([seconds], f"{kind}8[s]"), overflowed)
    assert comparison.arrays[""].max_error == 2.0**64
