"""The contract that every codec keeps, as a check for your own."""

import copy
import dataclasses
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import zarr

from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import split_by_role
from codecjar.core.value_checks import absolute_difference, difference_mask
from codecjar.errors import ConfigError, CorruptDataError, DataLossError
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec
from codecjar.validation.guards import wrap_without_guards
from codecjar.validation.plan import NEW_DATA, Effect
from codecjar.validation.validate import validate_codecs

__all__ = ["check_codec"]


def check_codec(codec: Any, *arrays: Any, max_error: float | None = None) -> None:
    """Raise `AssertionError` unless `codec` keeps the contract.

    The codec must survive pickling, copying, JSON and `repr` as an equal value. Each array must come back
    from every memory layout, with the same bytes each time and the input untouched, both through a
    `Pipeline` and through a zarr array. A chunk that is cut short must not decode to a wrong shape, or
    raise anything but `CorruptDataError`.

    Args:
        codec: The codec to check.
        *arrays: Arrays that it must take. Without any, it is tried on those of a few samples that it takes.
        max_error: The most that a value may change, for a lossy codec that declares no `error_bound`. One
            that does is held to that bound, and to this one too if it is given.
    """
    _check_value(codec)
    before = pickle.dumps(codec)
    samples = [np.asarray(array) for array in arrays] or list(_samples_taken_by(codec))
    _require(bool(samples), codec, "takes none of the sample arrays: pass some of your own")
    for array in samples:
        _check_unguarded(codec, array, max_error)
        _check_pipeline(codec, array, max_error)
        if array.size:
            _check_in_zarr(codec, array, max_error)
    _require(pickle.dumps(codec) == before, codec, "has another pickle after use")


def _require(condition: bool, codec: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(f"{codec!r} {problem}")


def _check_value(codec: Any) -> None:
    _require(isinstance(codec, Codec), codec, "is not a subclass of one of codecjar's three roles")
    ways: dict[str, Any] = {
        **{f"pickle protocol {n}": lambda n=n: pickle.loads(pickle.dumps(codec, n)) for n in range(6)},
        "copy": lambda: copy.copy(codec),
        "deepcopy": lambda: copy.deepcopy(codec),
        "dataclasses.replace": lambda: dataclasses.replace(codec),
        "JSON": lambda: type(codec).from_dict(json.loads(json.dumps(codec.to_dict()))),
        "repr": lambda: eval(repr(codec), {type(codec).__name__: type(codec), "nan": np.nan, "inf": np.inf}),
    }
    for name, rebuild in ways.items():
        try:
            twin = rebuild()
            same = twin == codec and hash(twin) == hash(codec)
        except Exception as error:
            raise AssertionError(f"{codec!r} does not survive {name}: {error}") from error
        _require(same, codec, f"is another value after {name}")


def _samples_taken_by(codec: Codec) -> Iterator[Array]:
    ramp = np.arange(96).reshape(8, 12) // 2
    for array in (*(ramp.astype(dtype) for dtype in ("u1", "i2", "i4", "i8", "f4", "f8")), ramp % 3 == 0):
        try:
            _unguarded_round_trip(codec, array)
        except (ConfigError, DataLossError, TypeError):
            continue
        yield array


def _unguarded_round_trip(codec: Codec, array: Array) -> Array | None:
    """Run a lossy codec on arrays alone, as the guards would hide its faults. Otherwise just encode."""
    plan = validate_codecs([codec], ArraySpec.of(array)).require(NEW_DATA)
    stage = plan.stages[0]
    if stage.effect is not Effect.BOUNDED:
        Pipeline(codec).encode(array)
        return None
    step, spec = wrap_without_guards(stage), stage.input_context.spec
    decoded: Array = step.decode_chunk(
        step.encode_chunk(array.astype(spec.dtype), spec), spec, limit=spec.nbytes
    )
    return decoded.astype(array.dtype)


def _check_unguarded(codec: Codec, array: Array, max_error: float | None) -> None:
    with _translate_write_errors(codec):
        if (result := _unguarded_round_trip(codec, array)) is not None:
            _check_result(codec, array, result, max_error)


@contextmanager
def _translate_write_errors(codec: Codec) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        _require("read-only" not in str(error), codec, "modifies its input")
        raise


def _check_pipeline(codec: Codec, array: Array, max_error: float | None) -> None:
    pipeline, spec = Pipeline(codec), ArraySpec.of(array)
    strided = np.stack([array, array], axis=-1, dtype=array.dtype)[..., 0]
    encoded = set()
    for layout in (array.copy("C"), array.copy("F"), strided, array.copy("C")):
        with _translate_write_errors(codec):
            encoded.add(data := bytes(pipeline.encode(layout)))
        _require(not np.any(difference_mask(layout, array)), codec, "modifies its input")
        try:
            results = pipeline.decode(data, spec), pipeline.decode(data, spec, out=np.empty_like(layout))
        except CorruptDataError as error:
            raise AssertionError(f"{codec!r} cannot decode what it encoded: {error}") from error
        for result in results:
            _check_result(codec, array, result, max_error)
    _require(len(encoded) == 1, codec, "gives different bytes for the same values")
    for length in (0, len(data) // 2):
        try:
            result = pipeline.decode(data[:length], spec)
        except CorruptDataError:
            continue
        _require(result.shape == spec.shape, codec, "decodes a cut chunk to another shape")


def _check_in_zarr(codec: Codec, array: Array, max_error: float | None) -> None:
    filters, serializer, compressors = split_by_role([codec])
    try:
        stored = zarr.create_array(
            {},
            shape=array.shape,
            chunks=array.shape,
            dtype=array.dtype,
            fill_value=None if np.any(_bound(codec, array, max_error)) else array.flat[0],
            filters=filters,
            serializer=serializer or "auto",
            compressors=compressors,
            config={"write_empty_chunks": True},
        )
        stored[...] = array
    except ConfigError:
        if not registry.is_built_in(type(codec)):
            raise
        return  # some of our parameters suit a pipeline but not a store, which is their right
    result = np.asarray(pickle.loads(pickle.dumps(stored))[...], array.dtype)
    _check_result(codec, array, result, max_error)


def _check_result(codec: Codec, array: Array, result: Array, max_error: float | None) -> None:
    _require((result.shape, result.dtype) == (array.shape, array.dtype), codec, "changes the shape or dtype")
    changed = np.asarray(difference_mask(array, result))
    bound = np.broadcast_to(_bound(codec, array, max_error), array.shape)[changed]
    if not bound.any():
        _require(not changed.any(), codec, "changes values. If it is lossy, define error_bound")
        return
    errors = absolute_difference(array[changed], result[changed])
    _require(bool(np.isfinite(errors).all()), codec, "changes values to or from NaN or infinity")
    worst = np.argmax(errors - bound)
    problem = f"changes a value by {errors[worst]}, more than {bound[worst]}"
    _require(bool((errors <= bound).all()), codec, problem)


def _bound(codec: Codec, array: Array, max_error: float | None) -> float | Array:
    spec = ArraySpec.of(array)
    if type(codec).error_bound is Codec.error_bound:
        return max_error or 0
    with np.errstate(all="ignore"):
        bound = codec.resolve(spec).error_bound(array, spec)
    return bound if max_error is None else np.minimum(bound, max_error)
