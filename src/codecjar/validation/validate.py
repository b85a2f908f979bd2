"""`validate_codecs`: the one function that decides what a list of codecs can do with an array."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import zarr.abc.codec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.buffers import VARIABLE_LENGTH_BYTES
from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, split_by_role
from codecjar.core.missing_values import MissingValues
from codecjar.core.traits import Validation
from codecjar.core.value_checks import integer_range
from codecjar.errors import CodecError, ConfigError
from codecjar.spec import ArraySpec, to_little_endian
from codecjar.validation.plan import (
    CodecContext,
    CodecPlan,
    Effect,
    Scope,
    Stage,
    ValidationFailure,
    encode_fill_value,
    find_changed_fills,
)

_STRINGS = {VLenUTF8Codec: ("vlen-utf8", "OTU"), VLenBytesCodec: ("vlen-bytes", "OSV")}
PLACEHOLDER_BYTES_SPEC = ArraySpec(0, "u1")


def validate_codecs(
    codecs: Sequence[Any],
    spec: ArraySpec,
    *,
    missing: MissingValues | None = None,
    in_format_2: bool = False,
    like: compat.ZarrSpec | None = None,
) -> CodecPlan:
    """Walk codecs of any flavour with a chunk's spec. The caller asks the plan for the refusals in its scope.

    Args:
        codecs: Filters, at most one serializer, and bytes codecs.
        spec: The chunk. A shape with a zero in it stands for an unknown one.
        missing: The values that mean missing data.
        in_format_2: Keep the array's byte order, where format 3 is little-endian.
        like: zarr's spec for the same chunk, if there is one.

    Raises:
        ConfigError: The codecs could not even read such a chunk.
    """
    if not in_format_2 and to_little_endian(spec.dtype) != spec.dtype:
        spec = ArraySpec(spec.shape, to_little_endian(spec.dtype), spec.fill_value)
    return _Walk(in_format_2, like).over(codecs, CodecContext.start(spec, missing))


def validate_one_codec(codec: Codec, source: CodecContext) -> CodecPlan:
    """Take one step of the same walk, for zarr's own pipeline, which shows us a codec at a time."""
    walk = _Walk(in_format_2=False, like=None, under_zarr=True)
    return CodecPlan(source, (walk.step(codec, source),), tuple(walk.failures), None)


def check_without_array(codecs: Sequence[Any], scope: Scope, *, keeps_chunks: bool = False) -> None:
    """Refuse what a format rules out whatever the array. Only bytes codecs can be judged without one."""
    _, serializer, on_bytes = split_by_role(codecs)
    on_bytes = [codec for codec in on_bytes if isinstance(codec, Codec)]
    validate_codecs(on_bytes, PLACEHOLDER_BYTES_SPEC).require(scope)
    if isinstance(serializer, Codec) and not keeps_chunks:
        validate_codecs([serializer, *on_bytes], PLACEHOLDER_BYTES_SPEC).require(Scope.NEW_CHUNKS)


def check_format_2_supports(codecs: Iterable[Any]) -> None:
    """Refuse the codecs of format 3 that have no counterpart in format 2."""
    for codec in codecs:
        if not isinstance(codec, Codec) or codec._traits.format_2_id is None:
            raise ConfigError(f"format 2 cannot express {type(codec).__name__}: use zarr_format=3")


class _Walk:
    def __init__(self, in_format_2: bool, like: compat.ZarrSpec | None, *, under_zarr: bool = False) -> None:
        self._in_format_2, self._like, self._under_zarr = in_format_2, like, under_zarr
        self._in_index = self._is_checked_later = False
        self._array: ArraySpec | None = None
        self.failures: list[ValidationFailure] = []

    def over(self, codecs: Sequence[Any], source: CodecContext) -> CodecPlan:
        filters, serializer, on_bytes = split_by_role([as_codec(codec) for codec in codecs])
        stages: list[Stage] = []
        self._array = self._array or source.spec
        self._is_checked_later |= any(isinstance(c, Codec) and c._traits.finds_damage for c in on_bytes)
        if isinstance(serializer, Codec) and serializer._traits.needs_checksum and not self._is_checked_later:
            message = (
                f"damaged bytes can crash the decoder of {serializer._display_name}, so a new array needs a "
                "checksum after it: give compressors=[cj.CRC32C()]"
            )
            self._refuse(Scope.NEW_CHUNKS, message, serializer)
        for codec in (*filters, serializer, *on_bytes):
            stages.append(self.step(codec, stages[-1].output_context if stages else source))
        self._check_zero(stages)
        return CodecPlan(source, tuple(stages), tuple(self.failures), self._like)

    def _check_zero(self, stages: list[Stage]) -> None:
        """Whenever it opens a sharded array, stock zarr passes a fill value of zero through the filters."""
        fill: Any = 0
        for stage in stages:
            if not (isinstance(stage.codec, Codec) and stage.codec._traits.passes_fill):
                continue
            if (fill := encode_fill_value(stage.codec, stage.input_context.spec, fill)) is None:
                message = (
                    f"stock zarr opens a sharded array only if {stage.codec._display_name} can store zero: "
                    "change the offset, widen the dtype, or use no shards"
                )
                return self._refuse(Scope.IN_SHARD, message, stage.codec)

    def step(self, codec: Any, source: CodecContext) -> Stage:
        if type(codec) is TransposeCodec:
            return self._transpose(codec, source)
        if type(codec) is ShardingCodec:
            return self._shard(codec, source)
        if codec is None or type(codec) in (BytesCodec, *_STRINGS):
            return self._plain_serializer(codec, source)
        codec = self._resolved(codec, source)
        if isinstance(codec, zarr.abc.codec.ArrayArrayCodec):
            source = self._as_filter_takes_it(codec, source)
        effect, lossy = self._check(codec, source)
        if isinstance(codec, zarr.abc.codec.ArrayArrayCodec):
            result = self._after_filter(codec, source)
        elif isinstance(codec, zarr.abc.codec.ArrayBytesCodec):
            result = self._after_serializer(codec, source)
        else:
            result = self._after_bytes_codec(codec, source)
        return Stage(codec, source, result, effect, lossy)

    @contextmanager
    def _scoped(self, scope: Scope) -> Iterator[None]:
        try:
            yield
        except CodecError as error:
            self.failures.append(ValidationFailure(scope, error.with_traceback(None)))

    def _refuse(self, scope: Scope, message: str, codec: object = None) -> None:
        title = None if codec is None else type(codec).__name__
        self.failures.append(ValidationFailure(scope, ConfigError(message, codec=title)))

    def _uses_zarrs_hook(self, codec: object, method: str) -> bool:
        """Say whether to call one of zarr's methods: on anyone else's codec, or where a user overrides it."""
        return not self._under_zarr and (not isinstance(codec, Codec) or _overrides(codec, method))

    def _resolved(self, codec: Any, source: CodecContext) -> Any:
        if self._uses_zarrs_hook(codec, "evolve_from_array_spec"):
            if isinstance(codec, Codec):  # its method may call ours, which would validate it a second time
                codec = codec._with_validation(Validation())
            codec = codec.evolve_from_array_spec(compat.to_zarr_spec(source.spec, self._like))
        return codec.resolve(source.bytes_spec or source.spec) if isinstance(codec, Codec) else codec

    def _check(self, codec: object, source: CodecContext) -> tuple[Effect, bool]:
        """Note what a codec refuses. Return its effect on values, and whether it is lossy here."""
        undeclared = Effect.UNDECLARED if source.bytes_spec is None else Effect.EXACT
        if not isinstance(codec, Codec):
            return undeclared, False
        reaching, refused = source.bytes_spec or source.spec, len(self.failures)
        with self._scoped(Scope.ENCODING):
            codec._traits.import_library()
            codec.check_spec(reaching)
            if source.is_size_known and source.bytes_spec is None:
                codec.check_shape(reaching.shape)
        usable = len(self.failures) == refused
        lossy = usable and _is_lossy(codec, source.spec)
        if lossy and source.entangled:
            message = (
                f"{codec._display_name} is lossy, and after Delta or a change of type its errors would have no "
                "bound: put it first"
            )
            self._refuse(Scope.ENCODING, message, codec)
        if usable:
            with self._scoped(Scope.NEW_ARRAY):
                codec.check_fill_value(reaching)
                _check_kept(codec, source)
        if codec._traits.zarrs_own_class == "checks_array_dtype" and usable and self._array is not None:
            try:
                codec.check_spec(self._array)
            except ConfigError as error:
                message = f"stock zarr would not open this, as it also tries the array's own dtype: {error}"
                self._refuse(Scope.FORMAT_3, message, codec)
        for zarr_format, scope in (2, Scope.FORMAT_2), (3, Scope.FORMAT_3):
            with self._scoped(scope):
                codec.check_stored(reaching, zarr_format)
        with self._scoped(Scope.FORMAT_3):
            codec.to_dict()
        if lossy or _overrides(codec, "error_bound"):
            return Effect.BOUNDED, lossy
        return Effect.EXACT if registry.is_built_in(type(codec)) else undeclared, False

    # Filters

    def _transpose(self, codec: TransposeCodec, source: CodecContext) -> Stage:
        shape, order = source.spec.shape, list(codec.order)
        if sorted(order) != list(range(len(shape))):
            raise ConfigError(f"transpose order {codec.order} does not suit a chunk of shape {shape}")
        if self._array is not None and len(order) != len(self._array.shape):
            message = "zarr opens no array whose transpose has other dimensions than itself: reshape after it"
            self._refuse(Scope.FORMAT_3, message, codec)
        if source.decodes_in_memory_order and order != sorted(order):
            self._refuse(Scope.FORMAT_3, compat.MISREAD_TRANSPOSE_MESSAGE)
        return Stage(codec, source, source.reshaped(tuple(shape[axis] for axis in order)))

    def _as_filter_takes_it(self, codec: object, source: CodecContext) -> CodecContext:
        """numcodecs views the data as a filter's stored dtype, so an existing array may rely on that."""
        dtype, spec = codec._traits.input_dtype if isinstance(codec, Codec) else None, source.spec
        if dtype is None or dtype == spec.dtype or spec.dtype.hasobject or self._under_zarr:
            return source
        assert isinstance(codec, Codec)
        if to_little_endian(dtype) == to_little_endian(spec.dtype):
            if not self._in_format_2:
                return source
            message = (
                f"{codec!r} differs in byte order from the data, {spec.dtype.str!r}: leave its dtype out"
            )
            self._refuse(Scope.FORMAT_2, message, codec)
        if spec.nbytes % dtype.itemsize:  # no view is possible
            codec.check_spec(spec)
        with self._scoped(Scope.NEW_ARRAY):
            codec.check_spec(spec)
        return source.viewed_as(dtype)

    def _after_filter(self, codec: Any, source: CodecContext) -> CodecContext:
        spec = source.spec
        if self._uses_zarrs_hook(codec, "resolve_metadata"):
            encoded = compat.from_zarr_spec(codec.resolve_metadata(compat.to_zarr_spec(spec, self._like)))
            return replace(source.after_filter(codec, encoded), zarr_fill=encoded.fill_value)
        try:
            encoded = codec.encoded_spec(spec)
        except ConfigError:  # it has replaced the dtype with one that cannot hold the fill value
            encoded = codec.encoded_spec(ArraySpec(spec.shape, spec.dtype))
        is_sure = codec._traits.input_dtype == spec.dtype or codec._traits.passes_fill
        takes_bytes = spec.dtype.byteorder == "|" and is_sure
        if takes_bytes and encoded.dtype.byteorder != "|":
            way_out = (
                "cj.create_array"
                if compat.evolve_gets_filtered_dtype()
                else "a newer zarr with cj.create_array"
            )
            message = (
                f"{codec._display_name} widens {spec.dtype}, for which zarr stores no byte order, so the array "
                f"could not be read back: use a wider array, or {way_out}"
            )
            self._refuse(Scope.ZARRS_BYTE_ORDER, message, codec)
        return source.after_filter(codec, encoded)

    # Serializers

    def _plain_serializer(self, codec: Any, source: CodecContext) -> Stage:
        dtype = source.spec.dtype
        if type(codec) in _STRINGS or (codec is None and dtype.kind == "T"):
            name, kinds = _STRINGS.get(type(codec), _STRINGS[VLenUTF8Codec])
            if dtype.kind not in kinds or dtype.names:
                raise ConfigError(f"{name} needs strings, not {dtype}: leave it out", codec=name)
            return Stage(codec, source, source.after_serializer(None))
        if dtype.hasobject:
            raise ConfigError(
                f"{dtype} has no plain bytes: add zarr.codecs.VLenUTF8Codec() or VLenBytesCodec()"
            )
        return Stage(codec, source, source.after_serializer(source.spec.nbytes, raw=True))

    def _after_serializer(self, codec: Any, source: CodecContext) -> CodecContext:
        spec, bound = source.spec, None
        if isinstance(codec, Codec):
            bound = codec.largest_encoded_size(spec)  # type: ignore[attr-defined]
            if not spec.dtype.isnative:
                message = (
                    f"stock zarr would misread {spec.dtype.str!r} through {codec._display_name} in format 2: "
                    "use format 3"
                )
                self._refuse(Scope.FORMAT_2, message, codec)
        if bound is None and not spec.dtype.hasobject:
            bound = 16 * spec.nbytes + (8 << 20)  # numbers as text still fit
        return source.after_serializer(bound)

    def _shard(self, codec: ShardingCodec, source: CodecContext) -> Stage:
        spec, edges = source.spec, tuple(codec.chunk_shape)
        if len(edges) != len(spec.shape) or any(n % edge for n, edge in zip(spec.shape, edges, strict=True)):
            raise ConfigError(f"chunks of shape {edges} do not tile a shard of shape {spec.shape}")
        # Every reader fills absent chunks with the value that zarr's wrappers pass on, not ours.
        with np.errstate(all="ignore"):
            fill = None if source.zarr_fill is None else np.array(source.zarr_fill).astype(spec.dtype)[()]
        chunk = ArraySpec(edges, spec.dtype, fill)
        inner_walk = _Walk(self._in_format_2, self._like)
        inner_walk._is_checked_later = self._is_checked_later
        inner = inner_walk.over(
            codec.codecs,
            replace(source, spec=chunk, is_size_known=True, decodes_in_memory_order=False, zarr_fill=fill),
        )
        self.failures += [
            ValidationFailure(Scope.FORMAT_3 if scope is Scope.IN_SHARD else scope, error)
            for scope, error in inner.failures
        ]
        grid = tuple(n // edge for n, edge in zip(spec.shape, edges, strict=True))
        index_walk = _Walk(in_format_2=False, like=None)
        index_walk._in_index = True
        index = index_walk.over(codec.index_codecs, CodecContext.start(ArraySpec((*grid, 2), "<u8")))
        index_bytes, chunk_bound = (
            index.stages[-1].output_context.bytes_spec,
            inner.stages[-1].output_context.max_encoded_bytes,
        )
        if index_bytes is None or index_bytes is VARIABLE_LENGTH_BYTES:
            raise ConfigError("a shard's index codecs must have a fixed size: use bytes and a checksum")
        bound = (
            None if chunk_bound is None else math.prod(grid) * chunk_bound + index_bytes.nbytes + (1 << 20)
        )
        return Stage(codec, source, source.after_serializer(bound), inner=inner, index=index)

    # Bytes codecs

    def _after_bytes_codec(self, codec: Any, source: CodecContext) -> CodecContext:
        stream, overhead = source.bytes_spec, None
        assert stream is not None
        if isinstance(codec, Codec):
            overhead = codec._traits.overhead
            if stream is not VARIABLE_LENGTH_BYTES and source.is_size_known:
                with self._scoped(Scope.ENCODING):
                    codec.check_size(stream.nbytes)  # type: ignore[attr-defined]
        if (
            overhead is None and self._in_index and stream is not VARIABLE_LENGTH_BYTES
        ):  # only here zarr relies on this
            with suppress(NotImplementedError):
                size = codec.compute_encoded_size(stream.nbytes, compat.to_zarr_spec(source.spec))
                overhead = size - stream.nbytes
        return source.after_bytes_codec(overhead, is_built_in=registry.is_built_in(type(codec)))


def _check_kept(codec: Codec, source: CodecContext) -> None:
    """Only the walk knows what the array's fill value has become on its way to a filter."""
    is_known = registry.is_built_in(type(codec)) and codec._traits.elementwise
    for value, back in find_changed_fills(codec, source) if is_known else ():
        raise ConfigError(
            f"the fill value reaches {codec._display_name} as {value!s}, and would come back as {back!s}: use "
            "fill_value=nan, or give it a code of its own in a CastValue's scalar_map",
            codec=codec._display_name,
        )


def _overrides(codec: Codec, method: str) -> bool:
    """Say whether a user's class has its own version of a method."""
    owner = next(cls for cls in type(codec).__mro__ if method in vars(cls))
    return owner.__module__.partition(".")[0] not in ("codecjar", "zarr")


def _is_lossy(codec: Codec, spec: ArraySpec) -> bool:
    """Ask a codec for its bound on a few ordinary values. One that cannot tell is taken as lossy."""
    if type(codec).error_bound is Codec.error_bound:
        return False
    try:
        values = np.array([100, 1, 0, 7]).astype(spec.dtype)
        if spec.dtype.kind in "iu" and registry.is_built_in(type(codec)):  # which may clamp
            values = np.append(values, np.array(integer_range(spec.dtype), spec.dtype))
        shape = (1,) * (len(spec.shape) - 1) + (len(values),) * bool(spec.shape)
        sample = values[: math.prod(shape)].reshape(shape)
        return bool(np.any(codec.error_bound(sample, ArraySpec(shape, spec.dtype, spec.fill_value))))
    except Exception:
        return True
