"""Archives of NetCDF files, written with netCDF4, and their values as xarray decodes them."""

import netCDF4
import numpy as np
import xarray as xr

LATITUDES = np.linspace(50, 55, 6)
LONGITUDES = np.linspace(-3, 4, 8)


def temperatures(start, steps):
    """Return values that depend only on the step, so that overlapping files agree. Some are NaN."""
    hours, rows, columns = np.ogrid[start : start + steps, : len(LATITUDES), : len(LONGITUDES)]
    values = 280 + 9 * np.sin(hours / 7 + rows / 3) * np.cos(columns / 2 + hours / 50) + hours / 100
    return np.where((hours + rows + columns) % 11 == 0, np.nan, values)


def write_month(
    path,
    start,
    steps,
    *,
    packing=None,
    dtype="f4",
    fill_value=-9999,
    values=None,
    own_epoch=False,
    calendar="standard",
    file_format="NETCDF4",
    **attributes,
):
    """Write `steps` hours of "t2m" from hour `start` of 2000, with time bounds and a fixed mask.

    `packing` is a scale and an offset, for int16. With `own_epoch`, times are days since the first step.
    """
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.setncatts({"title": "weather", **attributes})
        for name, length in ("time", None), ("lat", len(LATITUDES)), ("lon", len(LONGITUDES)), ("nv", 2):
            file.createDimension(name, length)
        file.createVariable("lat", "f8", ["lat"])[:] = LATITUDES
        file.createVariable("lon", "f8", ["lon"])[:] = LONGITUDES
        file.createVariable("mask", "f4", ["lat", "lon"])[:] = np.outer(LATITUDES, LONGITUDES) / 7

        units, numbers = "hours since 2000-01-01", np.arange(start, start + steps + 1)
        if own_epoch:
            units = f"days since {netCDF4.num2date(start, units, calendar)}"
            numbers = (numbers - start) / 24
        time = file.createVariable("time", "f8" if own_epoch else "i4", ["time"])
        time.setncatts({"units": units, "calendar": calendar, "bounds": "time_bnds"})
        time[:] = numbers[:-1]
        file.createVariable("time_bnds", time.dtype, ["time", "nv"])[:] = np.stack(
            [numbers[:-1], numbers[1:]], 1
        )

        t2m = file.createVariable(
            "t2m", dtype if packing is None else "i2", ["time", "lat", "lon"], fill_value=fill_value
        )
        t2m.units = "K"
        if packing is not None:
            t2m.scale_factor, t2m.add_offset = packing
        values = temperatures(start, steps) if values is None else values
        t2m[:] = np.ma.array(np.nan_to_num(values, nan=280, posinf=np.inf), mask=np.isnan(values))
    return path


def write_months(folder, lengths, start=0, each=lambda _number: {}, **options):
    """Write consecutive files of these lengths. `each` gives further options for a file, by its number."""
    paths = []
    for number, steps in enumerate(lengths):
        paths.append(write_month(folder / f"{start}.nc", start, steps, **options, **each(number)))
        start += steps
    return paths


def edit_file(path, change):
    with netCDF4.Dataset(path, "a") as file:
        change(file)


def decode_files(paths):
    """Return the files joined by xarray. Dates are cftime's, which are exact to the microsecond."""
    coder = xr.coders.CFDatetimeCoder(use_cftime=True)
    datasets = [xr.load_dataset(path, decode_times=coder) for path in paths]
    return xr.concat(datasets, "time", data_vars="minimal", coords="minimal", compat="equals", join="exact")


def decode_store(store, **options):
    return xr.open_zarr(
        store, decode_times=xr.coders.CFDatetimeCoder(use_cftime=True), chunks=None, **options
    ).load()


def assert_holds(store, paths, max_error=0, **options):
    """Check with xarray that a store has the files' values. Only "t2m" may differ, by `max_error`."""
    stored, expected = decode_store(store, **options), decode_files(paths)
    xr.testing.assert_equal(stored.drop_vars("t2m"), expected.drop_vars("t2m"))
    np.testing.assert_allclose(stored.t2m.astype("f8"), expected.t2m.astype("f8"), rtol=0, atol=max_error)
