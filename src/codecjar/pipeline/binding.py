"""Works out what reaches each codec of a list, and builds the `Chain`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zarr.abc.codec
import zarr.codecs

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry, roles
from codecjar.codecs.base import Codec
from codecjar.codecs.chunks import BYTE, UNSIZED
from codecjar.codecs.flavours import as_codec
from codecjar.codecs.guards import TypedFilter
from codecjar.codecs.shuffle import Shuffle
from codecjar.errors import CodecError, ConfigError
from codecjar.pipeline import steps
from codecjar.pipeline.chain import Chain, Stage
from codecjar.pipeline.shard import Shard, index_spec
from codecjar.spec import ArraySpec, derive, little_endian

_ROLES = zarr.abc.codec.ArrayArrayCodec, zarr.abc.codec.ArrayBytesCodec, zarr.abc.codec.BytesBytesCodec
_ROLE_NAMES = "filter", "serializer", "bytes codec"


def by_role(codecs: Sequence[Any]) -> tuple[list[Any], Any, list[Any]]:
    """Split codecs into filters, a serializer or `None`, and bytes codecs, checking their order."""
    groups: tuple[list[Any], ...] = [], [], []
    for codec in codecs:
        role = next((role for role, base in enumerate(_ROLES) if isinstance(codec, base)), None)
        if role is None:
            raise ConfigError(
                f"{codec!r} has no role: subclass ArrayArrayCodec, ArrayBytesCodec or BytesBytesCodec"
            )
        for later in range(1 if role < 2 else 3, 3):
            if groups[later]:
                raise ConfigError(
                    f"the {_ROLE_NAMES[role]} {type(codec).__name__} cannot follow the {_ROLE_NAMES[later]} "
                    f"{type(groups[later][-1]).__name__}: give filters first, then at most one serializer, "
                    "then compressors and checksums"
                )
        groups[role].append(codec)
    return groups[0], next(iter(groups[1]), None), groups[2]


class Binder:
    """Binds a list of codecs to a spec, once.

    Args:
        strict: Raise whatever the codecs refuse. Otherwise the chain reads all the same, as an existing
            store must, and refuses only those writes that cannot work.
        as_in_memory: Keep the array's byte order, as format 2 does, where format 3 is little-endian.
        like: zarr's spec for the same chunk, if there is one.

    Attributes:
        resolved: After `bind`, each codec with its inferred fields filled in, and what reaches it.
    """

    def __init__(
        self, *, strict: bool, as_in_memory: bool = False, like: compat.ZarrSpec | None = None
    ) -> None:
        self._strict, self._as_in_memory, self._like = strict, as_in_memory, like
        self._refusal: CodecError | None = None
        self._rewriting = False
        self._drifts = False
        self._for_index = False
        self.resolved: list[tuple[Any, ArraySpec]] = []

    def bind(self, codecs: Sequence[Any], spec: ArraySpec) -> Chain:
        chain = self._bind(codecs, spec)
        if self._drifts and not self._rewriting:
            again = self._child()
            again._rewriting = True
            chain.for_rewrite = again._bind(codecs, spec)
        return chain

    def _child(self) -> "Binder":
        child = Binder(strict=self._strict, as_in_memory=self._as_in_memory, like=self._like)
        child._rewriting = self._rewriting
        return child

    def _bind(self, codecs: Sequence[Any], original: ArraySpec) -> Chain:
        filters, serializer, on_bytes = by_role([as_codec(codec) for codec in codecs])
        spec, self._has_size = original, original.size > 0  # an empty shape stands for an unknown one
        if not self._as_in_memory and little_endian(spec.dtype) != spec.dtype:
            spec = _like(spec, spec.shape, little_endian(spec.dtype))
        first, array_stages = spec, []
        self._zarr_fill = spec.fill_value
        for codec in filters:
            if (view := self._reinterpreted(codec, spec)) is not None:
                array_stages.append(Stage(steps.Reinterpret(view), spec, spec.nbytes))
                spec = view
            step, encoded = self._filter(codec, spec)
            array_stages.append(Stage(step, spec, _array_limit(spec)))
            spec = encoded
        step, bound = self._serializer(serializer, spec)
        last = Stage(step, spec, _array_limit(spec))
        stream = spec if isinstance(step, steps.RawBytes) else UNSIZED
        byte_stages = []
        for codec in on_bytes:
            step, encoded = self._on_bytes(codec, spec, stream)
            byte_stages.append(Stage(step, spec, bound, exact=stream is not UNSIZED))
            stream = encoded
            if stream is not UNSIZED:
                bound = stream.nbytes
            elif bound is not None:  # room for another writer's padding, or for a stranger's codec
                bound = 2 * bound + (1 << 20) if isinstance(step, Codec) else 8 * bound + (8 << 20)
        size = None if stream is UNSIZED else stream.nbytes
        return Chain(first, array_stages, last, byte_stages, size=size, bound=bound, refusal=self._refusal)

    def _reinterpreted(self, codec: Any, spec: ArraySpec) -> ArraySpec | None:
        if self._strict or not isinstance(codec, TypedFilter) or spec.dtype.hasobject:
            return None
        dtype = codec.input_dtype(spec)
        if dtype == spec.dtype or (not self._as_in_memory and codec._is_known_to_get(spec)):
            return None
        if spec.nbytes % dtype.itemsize:
            raise ConfigError(f"{codec!r} cannot take a chunk of {spec.nbytes} bytes", codec=codec._title)
        shape = spec.shape if dtype.itemsize == spec.dtype.itemsize else (spec.nbytes // dtype.itemsize,)
        return derive(spec, shape, dtype, None, exact=True)

    def _filter(self, codec: Any, spec: ArraySpec) -> tuple[steps.Step, ArraySpec]:
        if type(codec) is zarr.codecs.TransposeCodec:
            if sorted(codec.order) != list(range(len(spec.shape))):
                raise ConfigError(
                    f"transpose order {codec.order} does not suit a chunk of shape {spec.shape}"
                )
            self.resolved.append((codec, spec))
            return steps.Transpose(tuple(codec.order)), _like(spec, [spec.shape[i] for i in codec.order])
        codec = self._resolve(codec, spec, spec)
        if isinstance(codec, Codec) and not _overrides(codec, "resolve_metadata"):
            encoded = codec.encoded_spec(spec)  # type: ignore[attr-defined]
        else:
            encoded = compat.from_zarr_spec(codec.resolve_metadata(self._zarr_spec(spec)))
            self._zarr_fill = encoded.fill_value
        if not registry.is_built_in(type(codec)):
            encoded = derive(spec, encoded.shape, encoded.dtype, encoded.fill_value)
        return self._step(codec, spec, encoded), encoded

    def _serializer(self, codec: Any, spec: ArraySpec) -> tuple[steps.Step, int | None]:
        """Return the step, and a bound on the size of its output."""
        kind = type(codec)
        if kind is zarr.codecs.ShardingCodec:
            return self._shard(codec, spec)
        if codec is not None and kind not in (
            zarr.codecs.BytesCodec,
            zarr.codecs.VLenUTF8Codec,
            zarr.codecs.VLenBytesCodec,
        ):
            codec = self._resolve(codec, spec, spec)
            bound = codec._size_bound(spec) if isinstance(codec, roles.ArrayBytesCodec) else None
            if bound is None and not spec.dtype.hasobject:
                bound = 16 * spec.nbytes + (8 << 20)  # numbers as text still fit
            return self._step(codec, spec), bound
        if codec is not None:
            self.resolved.append((codec, spec))
        if kind is zarr.codecs.VLenUTF8Codec or (codec is None and spec.dtype.kind == "T"):
            return self._variable_length(spec, "OTU", text=True), None
        if kind is zarr.codecs.VLenBytesCodec:
            return self._variable_length(spec, "OS", text=False), None
        if spec.dtype.hasobject:
            raise ConfigError(
                f"{spec.dtype} has no plain bytes: add zarr.codecs.VLenUTF8Codec() or VLenBytesCodec()"
            )
        if codec is None:
            return steps.RawBytes(spec.dtype), spec.nbytes
        order = ">" if compat.enum_text(codec.endian) == "big" else "<"
        return steps.RawBytes(spec.dtype.newbyteorder(order)), spec.nbytes  # type: ignore[arg-type]

    def _variable_length(self, spec: ArraySpec, kinds: str, *, text: bool) -> steps.Step:
        step = steps.VariableLength(text=text)
        if spec.dtype.kind not in kinds:
            raise ConfigError(
                f"{step._title} needs strings, not {spec.dtype}: leave it out", codec=step._title
            )
        return step

    def _shard(self, codec: Any, spec: ArraySpec) -> tuple[steps.Step, int | None]:
        edges = tuple(codec.chunk_shape)
        if len(edges) != len(spec.shape) or any(n % edge for n, edge in zip(spec.shape, edges, strict=True)):
            raise ConfigError(f"chunks of shape {edges} do not tile a shard of shape {spec.shape}")
        # Every reader fills absent chunks with the value that zarr's wrappers pass on, not ours.
        with np.errstate(all="ignore"):
            fill = None if self._zarr_fill is None else np.array(self._zarr_fill).astype(spec.dtype)[()]
        binder = self._child()
        inner = binder.bind(
            codec.codecs,
            derive(spec, edges, spec.dtype, fill),
        )
        self._drifts |= binder._drifts
        grid = tuple(n // edge for n, edge in zip(spec.shape, edges, strict=True))
        index = Binder(strict=False)
        index._for_index = True
        shard = Shard(
            inner,
            index.bind(codec.index_codecs, index_spec(grid)),
            index_at_start=compat.enum_text(codec.index_location) == "start",
            write_order=compat.shard_write_order(codec),
            write_empty=self._like is not None and self._like.config.write_empty_chunks,
        )
        self.resolved.append((codec, spec))
        return shard, None if inner.bound is None else shard.count * inner.bound + shard.index_size + (
            1 << 20
        )

    def _on_bytes(self, codec: Any, spec: ArraySpec, stream: ArraySpec) -> tuple[steps.Step, ArraySpec]:
        codec = self._resolve(codec, spec, stream)
        encoded = UNSIZED
        if isinstance(codec, roles.BytesBytesCodec) and stream is not UNSIZED and self._has_size:
            self._check(codec._check_size, stream.nbytes)
        if registry.is_built_in(type(codec)):
            encoded = codec._encoded_stream(stream)
        elif stream is not UNSIZED and self._for_index:  # nowhere else does zarr rely on a stated size
            encoded = ArraySpec(codec.compute_encoded_size(stream.nbytes, self._zarr_spec(spec)), BYTE)
        return self._step(codec, spec), encoded

    def _resolve(self, codec: Any, spec: ArraySpec, reaching: ArraySpec) -> Any:
        if not isinstance(codec, Codec) or _overrides(codec, "evolve_from_array_spec"):
            with roles.existing_array():
                codec = codec.evolve_from_array_spec(self._zarr_spec(spec))
        if isinstance(codec, Codec):
            codec = codec.resolve(reaching)
            self._check(codec.check_spec, reaching)
            if self._strict:
                codec._check_fill(reaching)
            self._drifts |= codec._for_rewrite() != codec
            codec = codec._for_rewrite() if self._rewriting else codec
        self.resolved.append((codec, reaching))
        return codec

    def _check(self, check: Callable[[Any], None], argument: Any) -> None:
        try:
            check(argument)
        except CodecError as error:
            if self._strict:
                raise
            self._refusal = self._refusal or error

    def _step(self, codec: Any, spec: ArraySpec, encoded: ArraySpec | None = None) -> steps.Step:
        if not isinstance(codec, Codec):
            return steps.ForeignStep(codec, self._zarr_spec(spec))
        step: Any = codec
        return step if registry.is_built_in(type(codec)) else steps.UserStep(codec, encoded)

    def _zarr_spec(self, spec: ArraySpec) -> compat.ZarrSpec:
        return compat.to_zarr_spec(spec, self._like)


def _overrides(codec: Codec, method: str) -> bool:
    """Say whether a user's class has its own version of one of zarr's hooks."""
    owner = next(cls for cls in type(codec).__mro__ if method in vars(cls))
    return owner.__module__.partition(".")[0] not in ("codecjar", "zarr")


def _like(spec: ArraySpec, shape: Sequence[int], dtype: np.dtype[Any] | None = None) -> ArraySpec:
    dtype = spec.dtype if dtype is None else dtype
    return derive(spec, shape, dtype, spec.fill_value)


def _array_limit(spec: ArraySpec) -> int | None:
    return None if spec.dtype.hasobject else spec.nbytes


def fitting(codecs: Sequence[Any], spec: ArraySpec) -> list[Any]:
    """Return the codecs without the filters and serializers that refuse what would reach them."""
    filters, serializer, on_bytes = by_role(codecs)
    kept: list[Any] = []
    for codec in filters if serializer is None else [*filters, serializer]:
        with suppress(ConfigError):
            Binder(strict=True).bind([*kept, codec], spec)
            kept.append(codec)
    # An element size that was meant for other data would not divide this data's length.
    itemsize = 1 if spec.dtype.hasobject or kept else spec.dtype.itemsize
    return kept + [
        Shuffle() if type(c) is Shuffle and itemsize % (c.elementsize or 1) else c for c in on_bytes
    ]
