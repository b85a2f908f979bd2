"""Writes and reads every codec from one kind of worker. It is a script, so that it has a `__main__`.

PYTHONPATH=tests python -m helpers.worker_run ENGINE FOLDER [S3_ENDPOINT]
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import zarr

import codecjar as cj

from helpers.error_bounds import assert_within_bound
from helpers.stores import fsspec_store
from helpers.support import CODECS, SHARED, field, zarr_arguments


class Negate(cj.ArrayArrayCodec, codec_name="main.negate"):
    """A codec defined in `__main__`, which workers cannot import by its module's name."""

    def encode_chunk(self, data, spec):
        return -data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return -data


def write(jobs):
    for array, rows, values in jobs:
        assert isinstance(array.async_array.codec_pipeline, cj.ZarrPipeline)
        array[rows] = values


def read(arrays):
    return [array[...] for array in arrays]


def dask_tokens(values):
    from dask.base import tokenize

    return [tokenize(value) for value in values]


@contextmanager
def workers(engine):
    """Yield a function like `map`."""
    if engine == "dask":
        from distributed import Client

        with Client(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as client:
            yield lambda function, items: client.gather(
                [client.submit(function, tuple(item), pure=False) for item in items]
            )
    elif engine == "lithops":
        import lithops

        config = {
            "lithops": {"backend": "localhost", "storage": "localhost"},
            "localhost": {"runtime": sys.executable},
        }
        with lithops.FunctionExecutor(config=config, log_level="ERROR") as executor:

            def run(function, items):
                # lithops starts no workers for a job that comes before the last one's thread has ended.
                if last := executor.compute_handler.job_manager:
                    last.join()
                calls = executor.map(function, [(item,) for item in items])
                return executor.get_result(calls, show_progressbar=False)

            yield run
    elif engine.endswith("pool"):
        with multiprocessing.get_context(engine.split()[0]).Pool(2) as pool:
            yield pool.map
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context(engine)) as pool:
            yield lambda function, items: list(pool.map(function, items))


def cases(store_for):
    """Yield each codec, an empty array that has it, and values for it."""
    real = SHARED / "data" / "temperature.npy"
    data = np.load(real)[:12, :20, 0] if real.exists() else field((12, 20))
    for codec in [*CODECS, Negate()]:
        values = {cj.PackBits: data > data.mean(), cj.Delta: data.astype("i4"), cj.JpegXL: data.astype("u2")}
        values = values.get(type(codec), data)
        for shards in None, (6, 20):
            options = {"shape": data.shape, "dtype": values.dtype, "chunks": (3, 20), "shards": shards}
            yield (
                codec,
                cj.create_array(
                    store_for(f"{codec.codec_name}{bool(shards)}"), **options, **zarr_arguments(codec)
                ),
                values,
            )
    with cj.enable():
        yield (
            cj.Zlib(),
            zarr.create_array(
                store_for("stock"), shape=data.shape, dtype="f4", chunks=(6, 20), compressors=cj.Zlib()
            ),
            data,
        )


def check_dask_arrays(all_cases):
    """Write each array through dask, with `to_zarr` or `store`, and read it back with `from_zarr`."""
    import dask.array as da

    writes = []
    for number, (_, array, values) in enumerate(all_cases):
        source = da.from_array(values[::-1], chunks=array.shards or array.chunks)
        write = source.to_zarr if number % 4 < 2 else partial(da.store, source, lock=False)
        writes.append(write(array, compute=False))
    da.compute(*writes)
    results = da.compute(*(da.from_zarr(array) for _, array, _ in all_cases))
    for (codec, _, values), result in zip(all_cases, results, strict=True):
        assert_within_bound(codec, values[::-1], result)


def main(engine, folder, endpoint=None):
    def store_for(name):
        return fsspec_store(endpoint, f"{Path(folder).name}/{name}") if endpoint else Path(folder, name)

    if engine == "lithops":  # keep its jobs out of the temporary folder that other tests use
        tempfile.tempdir = os.environ["TMPDIR"] = folder
    all_cases = list(cases(store_for))
    with workers(engine) as run:
        run(
            write,
            [
                [(array, rows, values[rows]) for _, array, values in all_cases]
                for rows in (slice(6), slice(6, 12))
            ],
        )
        for results in (
            *run(read, [[case[1] for case in all_cases]] * 2),
            read([case[1] for case in all_cases]),
        ):
            for (codec, _, values), result in zip(all_cases, results, strict=True):
                assert_within_bound(codec, values, result)
        if engine == "dask":
            check_dask_arrays(all_cases)
            values = [
                *CODECS,
                Negate(),
                cj.Pipeline([cj.Delta(), zarr.codecs.BytesCodec(), cj.Zlib()]),
                cj.ArraySpec(3, "f4", np.nan),
            ]
            assert run(dask_tokens, [values]) == [dask_tokens(values)]
            assert len(set(dask_tokens(values))) == len(values)
        # A worker's DataLossError must reach the caller with its fields: 1e9 overflows the packing.
        packed = next(
            array for codec, array, _ in all_cases if isinstance(codec, cj.FixedScaleOffset) and array.shards
        )
        try:
            run(write, [[(packed, 7, 1e9)]] * 2)
        except cj.DataLossError as error:
            print(len(all_cases), error.codec, error.key, error.value)


if __name__ == "__main__":
    main(*sys.argv[1:])
