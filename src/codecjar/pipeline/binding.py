"""Turns a plan into the `Chain` that runs it."""

from dataclasses import replace

import zarr.codecs

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.buffers import UNSIZED
from codecjar.core.codec import Codec
from codecjar.pipeline import steps
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.shard import Shard
from codecjar.pipeline.steps import Link
from codecjar.validation.guards import Step, guarded
from codecjar.validation.plan import CodecContext, Effect, Plan, Stage


def bind(plan: Plan) -> Chain:
    chain = _chain(plan)
    if any(stage.effect is Effect.BOUNDED and stage.codec.lossless_twin() for stage in plan.all_stages()):
        twin = _least_lossy(plan)
        chain.for_rewrite = _chain(twin)
        # The old values came from the lossy codec, so whatever still rounds has not rounded them before.
        chain.for_rewrite.check.may_drift = not twin.is_exact
    return chain


def _least_lossy(plan: Plan) -> Plan:
    """Return the plan that changes values least for the same kind of bytes, by using exact twins."""
    stages = []
    for stage in plan.stages:
        if stage.inner is not None:
            stages.append(replace(stage, inner=_least_lossy(stage.inner)))
        elif stage.effect is not Effect.BOUNDED:
            stages.append(stage)
        elif (twin := stage.codec.lossless_twin()) is not None:
            stages.append(replace(stage, codec=twin, effect=Effect.EXACT, lossy=False))
        elif not (stage.codec._traits.decodes_as_is and stage.source.spec == stage.result.spec):
            stages.append(stage)  # a filter that only rounds can be skipped, as decoding doesn't need it
    return replace(plan, stages=tuple(stages))


def _chain(plan: Plan) -> Chain:
    links, before = [], plan.source
    for stage in plan.stages:
        if stage.source.spec != before.spec:  # a stored filter takes the memory as another dtype
            view = stage.source.spec
            links.append(Link(steps.Reinterpret(view), "view", before.spec, _limit(before), identity=view))
        links.append(_link(stage, plan.like))
        before = stage.result
    return Chain(plan, links)


def _limit(source: CodecContext) -> int | None:
    if source.stream is not None:
        return source.bound
    return None if source.spec.dtype.hasobject else source.spec.nbytes


def _link(stage: Stage, like: compat.ZarrSpec | None) -> Link:
    codec, source, spec = stage.codec, stage.source, stage.source.spec
    on_bytes = source.stream is not None

    def link(step: Step, title: str, identity: object, *, is_native: bool = True) -> Link:
        exact = on_bytes and source.stream is not UNSIZED
        role = stage.result.stream is None, on_bytes
        return Link(step, title, spec, _limit(source), identity, *role, exact, is_native)

    if isinstance(codec, Codec):
        ours = link(guarded(stage), codec._title, codec, is_native=registry.is_built_in(type(codec)))
        return replace(ours, traits=codec._traits) if ours.is_native else ours
    if type(codec) is zarr.codecs.TransposeCodec:
        order = tuple(codec.order)
        return link(steps.Transpose(order), "transpose", None if list(order) == sorted(order) else order)
    if stage.inner is not None and stage.index is not None:
        shard = Shard(
            bind(stage.inner),
            bind(stage.index),
            index_at_start=compat.enum_text(codec.index_location) == "start",
            write_order=compat.shard_write_order(codec),
            write_empty=like is not None and like.config.write_empty_chunks,
        )
        identity = shard.inner.signature, shard.index.signature, shard.index_at_start
        return link(shard, Shard.TITLE, identity, is_native=shard.inner.is_native and shard.index.is_native)
    if type(codec) is zarr.codecs.VLenBytesCodec:
        return link(steps.VariableLength("vlen-bytes"), "vlen-bytes", "vlen-bytes")
    if type(codec) is zarr.codecs.VLenUTF8Codec or (codec is None and spec.dtype.kind == "T"):
        return link(steps.VariableLength("vlen-utf8"), "vlen-utf8", "vlen-utf8")
    if codec is None or type(codec) is zarr.codecs.BytesCodec:
        dtype = spec.dtype
        if codec is not None:
            dtype = dtype.newbyteorder(">" if compat.enum_text(codec.endian) == "big" else "<")
        return link(steps.RawBytes(dtype), "bytes", dtype)
    zarr_spec = compat.to_zarr_spec(spec, like)
    foreign = steps.ThirdPartyStep(codec, zarr_spec, may_be_integers=source.may_be_integers)
    return link(foreign, type(codec).__name__, (codec, zarr_spec.config.order), is_native=False)
