"""`check_codec`: tests that a codec you have written behaves as every codec must."""

import copy
import dataclasses
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import zarr
from numpy.typing import ArrayLike

from codecjar.codecs.serializers.round import Round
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


def check_codec(codec: Codec, *arrays: ArrayLike, max_error: float | None = None) -> None:
    """Test a codec against the contract that every codec must keep.

    - The codec must come back as an equal value from pickling, copying, JSON and `repr`.
    - Each array must come back exactly, or within the error bound, from a `Pipeline` and from a zarr array.
    - Encoding must give the same bytes each time and for every memory layout, and must not modify its input.
    - A truncated chunk must either raise `CorruptDataError` or decode to the right shape.

    Args:
        codec: The codec to check.
        *arrays: Arrays that the codec must accept. By default, a few small arrays of integers, floats and
            booleans are tried, and those that the codec refuses are skipped.
        max_error: The largest absolute change that is allowed in a value, for a lossy codec that does not
            define `error_bound`. A codec that defines it must keep both that bound and `max_error`.

    Raises:
        AssertionError: The codec breaks the contract. The message says how.
        ConfigError: The codec refuses the dtype or the shape of one of `arrays`.
        DataLossError: The codec refuses a value in one of `arrays`.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> cj.testing.check_codec(cj.Zlib(level=5))
        >>> cj.testing.check_codec(cj.Delta(), np.arange(100).reshape(10, 10))
    """
    _check_value_semantics(codec)
    pickle_before_use = pickle.dumps(codec)
    samples = [np.asarray(array) for array in arrays] or list(_accepted_samples(codec))
    _require(bool(samples), codec, "accepts none of the sample arrays: pass some of your own")
    for array in samples:
        _check_unguarded(codec, array, max_error)
        _check_pipeline(codec, array, max_error)
        if array.size:
            _check_in_zarr(codec, array, max_error)
    _require(pickle.dumps(codec) == pickle_before_use, codec, "pickles differently after it has been used")


def _require(condition: bool, codec: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"{codec!r} {problem}")


def _check_value_semantics(codec: Codec) -> None:
    """Check that every way of copying or serialising the codec gives an equal codec with the same hash."""
    _require(
        isinstance(codec, Codec),
        codec,
        "is not a subclass of codecjar's ArrayArrayCodec, ArrayBytesCodec or BytesBytesCodec",
    )

    def through_pickle(protocol: int) -> object:
        return pickle.loads(pickle.dumps(codec, protocol))

    rebuilders: dict[str, Callable[[], object]] = {
        **{f"pickle protocol {protocol}": partial(through_pickle, protocol) for protocol in range(6)},
        "copy": lambda: copy.copy(codec),
        "deepcopy": lambda: copy.deepcopy(codec),
        "dataclasses.replace": lambda: dataclasses.replace(codec),
        "JSON": lambda: type(codec).from_dict(json.loads(json.dumps(codec.to_dict()))),
        "repr": lambda: eval(repr(codec), {type(codec).__name__: type(codec), "nan": np.nan, "inf": np.inf}),
    }
    if isinstance(codec, Round):  # Its metadata leaves no trace of it, on purpose.
        del rebuilders["JSON"]
    for name, rebuild in rebuilders.items():
        try:
            rebuilt = rebuild()
            is_equal = rebuilt == codec and hash(rebuilt) == hash(codec)
        except Exception as error:
            raise AssertionError(f"{codec!r} does not survive {name}: {error}") from error
        _require(is_equal, codec, f"is another value after {name}")


def _accepted_samples(codec: Codec) -> Iterator[Array]:
    """Yield those of the default sample arrays that the codec can encode."""
    ramp = np.arange(96).reshape(8, 12) // 2
    numbers = [ramp.astype(dtype) for dtype in ("u1", "i2", "i4", "i8", "f4", "f8")]
    booleans = ramp % 3 == 0
    for array in (*numbers, booleans):
        try:
            _unguarded_round_trip(codec, array)
        except (ConfigError, DataLossError, TypeError):
            continue
        yield array


def _unguarded_round_trip(codec: Codec, array: Array) -> Array | None:
    """Encode and decode with a lossy codec directly, because a pipeline's guards would hide its faults.

    For a codec that declares no error bound, this only encodes the array, and returns `None`.
    """
    plan = validate_codecs([codec], ArraySpec.of(array)).require(NEW_DATA)
    stage = plan.stages[0]
    if stage.effect is not Effect.BOUNDED:
        Pipeline(codec).encode(array)
        return None
    step = wrap_without_guards(stage)
    spec = stage.input_context.spec
    encoded = step.encode_chunk(array.astype(spec.dtype), spec)
    decoded: Array = step.decode_chunk(encoded, spec, limit=spec.nbytes)
    return decoded.astype(array.dtype)


def _check_unguarded(codec: Codec, array: Array, max_error: float | None) -> None:
    with _translate_write_errors(codec):
        if (result := _unguarded_round_trip(codec, array)) is not None:
            _check_result(codec, array, result, max_error)


@contextmanager
def _translate_write_errors(codec: Codec) -> Iterator[None]:
    """Report a codec's attempt to write to its input, which it receives as a read-only array."""
    try:
        yield
    except ValueError as error:
        # NumPy has no special exception for this, so only the message tells.
        _require("read-only" not in str(error), codec, "modifies its input")
        raise


def _check_pipeline(codec: Codec, array: Array, max_error: float | None) -> None:
    """Check round trips through a `Pipeline` from several memory layouts, and then truncated chunks."""
    pipeline = Pipeline(codec)
    spec = ArraySpec.of(array)
    strided = np.stack([array, array], axis=-1, dtype=array.dtype)[..., 0]
    encodings = set()
    # C order comes twice, to show that encoding the same input again gives the same bytes.
    for layout in (array.copy("C"), array.copy("F"), strided, array.copy("C")):
        with _translate_write_errors(codec):
            data = bytes(pipeline.encode(layout))
        encodings.add(data)
        _require(not np.any(difference_mask(layout, array)), codec, "modifies its input")
        try:
            results = pipeline.decode(data, spec), pipeline.decode(data, spec, out=np.empty_like(layout))
        except CorruptDataError as error:
            raise AssertionError(f"{codec!r} cannot decode what it encoded: {error}") from error
        for result in results:
            _check_result(codec, array, result, max_error)
    _require(len(encodings) == 1, codec, "gives different bytes for the same values")
    for length in (0, len(data) // 2):
        try:
            result = pipeline.decode(data[:length], spec)
        except CorruptDataError:
            continue
        _require(result.shape == spec.shape, codec, "decodes a truncated chunk to the wrong shape")


def _check_in_zarr(codec: Codec, array: Array, max_error: float | None) -> None:
    """Check a round trip through a zarr array that uses zarr's own pipeline, and is pickled in between."""
    filters, serializer, compressors = split_by_role([codec])
    try:
        stored = zarr.create_array(
            {},
            shape=array.shape,
            chunks=array.shape,
            dtype=array.dtype,
            fill_value=None if np.any(_allowed_error(codec, array, max_error)) else array.flat[0],
            filters=filters,
            serializer=serializer or "auto",
            compressors=compressors,
            config={"write_empty_chunks": True},
        )
        stored[...] = array
    except ConfigError:
        if not registry.is_built_in(type(codec)):
            raise
        return  # Some settings of the built-in codecs are allowed in a pipeline, but not in a stored array.
    result = np.asarray(pickle.loads(pickle.dumps(stored))[...], array.dtype)
    _check_result(codec, array, result, max_error)


def _check_result(codec: Codec, array: Array, result: Array, max_error: float | None) -> None:
    """Check that a decoded array equals the original array, or is within the error bound."""
    _require((result.shape, result.dtype) == (array.shape, array.dtype), codec, "changes the shape or dtype")
    changed = np.asarray(difference_mask(array, result))
    bound = np.broadcast_to(_allowed_error(codec, array, max_error), array.shape)[changed]
    if not bound.any():
        _require(not changed.any(), codec, "changes values. If it is lossy, define error_bound")
        return
    errors = absolute_difference(array[changed], result[changed])
    _require(bool(np.isfinite(errors).all()), codec, "changes values to or from NaN or infinity")
    worst = np.argmax(errors - bound)
    problem = f"changes a value by {errors[worst]}, more than {bound[worst]}"
    _require(bool((errors <= bound).all()), codec, problem)


def _allowed_error(codec: Codec, array: Array, max_error: float | None) -> float | Array:
    """Return the change that is allowed in the array's values: one number, or an array that broadcasts."""
    spec = ArraySpec.of(array)
    if type(codec).error_bound is Codec.error_bound:
        return max_error or 0
    with np.errstate(all="ignore"):
        bound = codec.resolve(spec).error_bound(array, spec)
    return bound if max_error is None else np.minimum(bound, max_error)
