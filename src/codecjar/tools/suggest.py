"""`suggest`: try pipelines on a sample of an array."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.base import Codec
from codecjar.codecs.formats import for_format_3
from codecjar.codecs.traits import ANY_ZARR, ZARR_PYTHON, Goal
from codecjar.codecs.values import distance
from codecjar.engine.grid import tiles
from codecjar.errors import CodecError, ConfigError, CorruptDataError
from codecjar.handles.opening import open_array
from codecjar.pipeline.value import Pipeline
from codecjar.spec import Array, ArraySpec
from codecjar.stores.place import Place
from codecjar.tools.candidates import candidates
from codecjar.tools.nodes import walk
from codecjar.tools.stored import StoredArray

_SAMPLE_BYTES = 3 << 20
_LARGEST_SAMPLE = 1 << 20
_MOST_SAMPLES = 48
_SLAB_BYTES = 32 << 20
_WIDEST_READERS = [ANY_ZARR, ZARR_PYTHON]


@dataclass(frozen=True)
class Suggestion:
    """A pipeline, and how it did on the sample.

    Attributes:
        pipeline: The codecs.
        ratio: The size in memory divided by the stored size.
        encode_speed: Megabytes of the array a second, on one thread.
        decode_speed: The same for decoding.
        error: The largest change to a value of the sample.
        readers: Who can read the result without codecjar.
    """

    __module__ = "codecjar"

    pipeline: Pipeline
    ratio: float
    encode_speed: float
    decode_speed: float
    error: float
    readers: str


def suggest(array: Any, *, max_error: float | None = None) -> list[Suggestion]:
    """Try pipelines that suit the dtype on a spread of chunks, and return the good ones, smallest first.

    One that another beats on size, both speeds, error and readers is left out.

    Args:
        array: A NumPy or zarr array, or the path of a `.npy` file or a zarr array.
        max_error: Allow lossy codecs, with this absolute bound on every value of the whole array. NaN and
            infinities stay exact. It takes one pass over the array. By default all are lossless.

    Raises:
        ConfigError: The array is empty or holds objects, or the file is no array.
    """
    if max_error is not None and not (
        isinstance(max_error, int | float | np.number) and 0 <= max_error < math.inf
    ):
        raise ConfigError(f"max_error must be a finite number of 0 or more, not {max_error!r}")
    array = _opened(array)
    spec = ArraySpec.of(array)
    if spec.size == 0:
        raise ConfigError("this array is empty, so there is nothing to try codecs on")
    samples = list(_samples(array, spec))
    goal, extremes = Goal(ArraySpec(samples[0].shape, spec.dtype)), np.empty(0, spec.dtype)
    if max_error and spec.dtype.kind in "iuf" and spec.dtype.itemsize <= 8:
        low, high, finite = _range(array, spec)
        goal = replace(goal, max_error=float(max_error), low=low, high=high, finite=finite)
        extremes = np.array([low, high], spec.dtype)
    lists = list(candidates(goal))
    if spec.dtype.kind == "O":
        is_text = all(isinstance(item, str) for sample in samples for item in sample.flat)
        lists = [
            [zarr.codecs.VLenUTF8Codec() if is_text else zarr.codecs.VLenBytesCodec(), *codecs]
            for codecs in lists
        ]
    found = [entry for codecs in lists if (entry := _measure(codecs, samples, extremes, spec.fill_value))]
    found = [entry for entry in found if entry.error <= (max_error or 0)]
    if not found:
        raise ConfigError(f"no codec can store an array of {spec.dtype}: convert it to numbers or strings")
    kept = [entry for entry in found if not any(_beats(other, entry) for other in found)]
    return sorted(kept, key=lambda entry: -entry.ratio)


def _opened(array: Any) -> Any:
    if (
        isinstance(array, str | os.PathLike)
        and os.path.isfile(array)
        and not os.fspath(array).endswith(".zip")
    ):
        try:
            return np.lib.format.open_memmap(array, mode="r")
        except (ValueError, EOFError) as error:
            raise ConfigError(
                f"{os.fspath(array)} is not a whole .npy file of numbers or text: {error}"
            ) from error
    if isinstance(array, str | os.PathLike | zarr.Group):
        node = next(walk(place := Place(array, writable=False)))
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            raise ConfigError(f"{place.store_path} is not an array: give the path of one of the arrays in it")
        return StoredArray(place, node).array
    return open_array(array) if isinstance(array, zarr.Array) else np.asarray(array)


def _edges(array: Any, spec: ArraySpec) -> tuple[int, ...]:
    """Return the array's chunk shape, or the one that zarr would give it."""
    if isinstance(array, zarr.Array) and compat.stored_chunk_shape(array.metadata) is not None:
        return tuple(array.chunks)
    return tuple(
        zarr.create_array(
            {}, shape=spec.shape, dtype=f"u{min(8, 1 << spec.dtype.itemsize.bit_length() >> 1) or 1}"
        ).chunks
    )


def _samples(array: Any, spec: ArraySpec) -> Iterator[Array]:
    """Yield chunks from all over the array, cut down if they are large."""
    edges, itemsize = _edges(array, spec), max(spec.dtype.itemsize, 1)
    grid, size = [-(-length // edge) for length, edge in zip(spec.shape, edges, strict=True)], list(edges)
    while math.prod(size) * itemsize > _LARGEST_SAMPLE and max(size) > 1:
        axis = next(axis for axis, length in enumerate(size) if length > 1)
        size[axis] = (size[axis] + 1) // 2
    count = min(_MOST_SAMPLES, max(1, _SAMPLE_BYTES // (math.prod(size) * itemsize)))
    rng, total = np.random.default_rng(0), math.prod(grid)
    # One from each equal stretch of the grid, at random within it so as not to fall in step with an axis.
    for number in sorted({min(int((i + rng.random()) * total / count), total - 1) for i in range(count)}):
        region = []
        for cells, edge, length, limit in reversed(list(zip(grid, edges, size, spec.shape, strict=True))):
            number, index = divmod(number, cells)
            start = index * edge + int(rng.integers(max(min(edge, limit - index * edge) - length, 0) + 1))
            region.append(slice(start, start + length))
        yield np.array(array[(*region[::-1], ...)], spec.dtype)


def _range(array: Any, spec: ArraySpec) -> tuple[float, float, bool]:
    """Return the least and the greatest finite value, zero included, and whether all values are finite."""
    edges = list(_edges(array, spec)) if isinstance(array, zarr.Array) else [1] * len(spec.shape)
    for axis in range(len(edges))[:: 1 if isinstance(array, np.ndarray) and np.isfortran(array) else -1]:
        room = _SLAB_BYTES // (math.prod(edges) * spec.dtype.itemsize)
        edges[axis] *= max(1, min(room, -(-spec.shape[axis] // edges[axis])))
    low = high = 0
    finite = True
    for region in tiles(spec.shape, edges):
        slab = np.asarray(array[(*region, ...)])
        if not np.isfinite([slab.min(), slab.max()]).all():
            slab, finite = slab[np.isfinite(slab)], False
        low, high = min(low, slab.min(initial=0).item()), max(high, slab.max(initial=0).item())
    return low, high, finite


def _measure(codecs: list[Any], samples: list[Array], extremes: Array, fill_value: Any) -> Suggestion | None:
    """Return how the codecs do, or `None` if they cannot take the array or aren't installed."""
    pipeline, error = Pipeline(codecs), 0.0
    raw = stored = 0
    encoding = decoding = 1e-9
    try:
        for_format_3(codecs, ArraySpec(samples[0].shape, samples[0].dtype, fill_value), sets_byte_order=False)
        pipeline.encode(extremes)  # it also loads the libraries before the clock runs
        for sample in samples:
            spec, start = ArraySpec(sample.shape, sample.dtype, fill_value), time.perf_counter()
            data = pipeline.encode(sample, spec)
            middle = time.perf_counter()
            result = pipeline.decode(data, spec)
            encoding, decoding = encoding + middle - start, decoding + time.perf_counter() - middle
            raw += sum(len(item) + 4 for item in sample.flat) if sample.dtype.hasobject else sample.nbytes
            stored += len(data)
            if extremes.size:
                finite = np.isfinite(sample)
                error = max(error, float(distance(sample[finite], result[finite]).max(initial=0)))
    except CodecError:
        return None
    return Suggestion(
        pipeline, raw / stored, raw / encoding / 1e6, raw / decoding / 1e6, error, _readers(pipeline)
    )


def _readers(pipeline: Pipeline) -> str:
    named = {codec._traits.readers for codec in pipeline if isinstance(codec, Codec)}
    fewest = min(map(_reach, named))
    return " and ".join(sorted(readers for readers in named if _reach(readers) == fewest))


def _reach(readers: str) -> int:
    return -_WIDEST_READERS.index(readers) if readers in _WIDEST_READERS else -len(_WIDEST_READERS)


def _beats(one: Suggestion, other: Suggestion) -> bool:
    def merits(entry: Suggestion) -> tuple[float, ...]:
        return entry.ratio, entry.encode_speed, entry.decode_speed, -entry.error, _reach(entry.readers)

    return merits(one) != merits(other) and all(
        a >= b for a, b in zip(merits(one), merits(other), strict=True)
    )
