"""Turns a plan into the `Chain` that runs it."""

from dataclasses import replace

import zarr.codecs

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.buffers import VARIABLE_LENGTH_BYTES
from codecjar.core.codec import Codec
from codecjar.pipeline import steps
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.shard import ShardFormat
from codecjar.pipeline.steps import BoundStep
from codecjar.validation.guards import ChunkCodec, wrap_with_guards
from codecjar.validation.plan import CodecContext, CodecPlan, Effect, Stage


def build_chain(plan: CodecPlan) -> Chain:
    chain = _chain(plan)
    if any(stage.effect is Effect.BOUNDED and stage.codec.lossless_twin() for stage in plan.all_stages()):
        twin = _least_lossy(plan)
        chain.rewrite_chain = _chain(twin)
        # The old values came from the lossy codec, so whatever still rounds has not rounded them before.
        chain.rewrite_chain.round_trip.may_accumulate_error = not twin.is_exact
    return chain


def _least_lossy(plan: CodecPlan) -> CodecPlan:
    """Return the plan that changes values least for the same kind of bytes, by using exact twins."""
    stages = []
    for stage in plan.stages:
        if stage.inner is not None:
            stages.append(replace(stage, inner=_least_lossy(stage.inner)))
        elif stage.effect is not Effect.BOUNDED:
            stages.append(stage)
        elif (twin := stage.codec.lossless_twin()) is not None:
            stages.append(replace(stage, codec=twin, effect=Effect.EXACT, is_lossy=False))
        elif not (
            stage.codec._traits.decodes_as_is and stage.input_context.spec == stage.output_context.spec
        ):
            stages.append(stage)  # a filter that only rounds can be skipped, as decoding doesn't need it
    return replace(plan, stages=tuple(stages))


def _chain(plan: CodecPlan) -> Chain:
    links, before = [], plan.input_context
    for stage in plan.stages:
        if stage.input_context.spec != before.spec:  # a stored filter takes the memory as another dtype
            view = stage.input_context.spec
            links.append(
                BoundStep(steps.ReinterpretStep(view), "view", before.spec, _limit(before), identity=view)
            )
        links.append(_link(stage, plan.like))
        before = stage.output_context
    return Chain(plan, links)


def _limit(source: CodecContext) -> int | None:
    if source.bytes_spec is not None:
        return source.max_encoded_bytes
    return None if source.spec.dtype.hasobject else source.spec.nbytes


def _link(stage: Stage, like: compat.ZarrSpec | None) -> BoundStep:
    codec, source, spec = stage.codec, stage.input_context, stage.input_context.spec
    on_bytes = source.bytes_spec is not None

    def link(step: ChunkCodec, title: str, identity: object, *, is_native: bool = True) -> BoundStep:
        exact = on_bytes and source.bytes_spec is not VARIABLE_LENGTH_BYTES
        role = stage.output_context.bytes_spec is None, on_bytes
        return BoundStep(step, title, spec, _limit(source), identity, *role, exact, is_native)

    if isinstance(codec, Codec):
        ours = link(
            wrap_with_guards(stage), codec._display_name, codec, is_native=registry.is_built_in(type(codec))
        )
        return replace(ours, traits=codec._traits) if ours.is_native else ours
    if type(codec) is zarr.codecs.TransposeCodec:
        order = tuple(codec.order)
        return link(steps.TransposeStep(order), "transpose", None if list(order) == sorted(order) else order)
    if stage.inner is not None and stage.index is not None:
        shard = ShardFormat(
            build_chain(stage.inner),
            build_chain(stage.index),
            index_at_start=compat.enum_value(codec.index_location) == "start",
            write_order=compat.shard_write_order(codec),
            write_empty=like is not None and like.config.write_empty_chunks,
        )
        identity = shard.inner.signature, shard.index.signature, shard.index_at_start
        return link(
            shard, ShardFormat.CODEC_NAME, identity, is_native=shard.inner.is_native and shard.index.is_native
        )
    if type(codec) is zarr.codecs.VLenBytesCodec:
        return link(steps.VariableLengthStep("vlen-bytes"), "vlen-bytes", "vlen-bytes")
    if type(codec) is zarr.codecs.VLenUTF8Codec or (codec is None and spec.dtype.kind == "T"):
        return link(steps.VariableLengthStep("vlen-utf8"), "vlen-utf8", "vlen-utf8")
    if codec is None or type(codec) is zarr.codecs.BytesCodec:
        dtype = spec.dtype
        if codec is not None:
            dtype = dtype.newbyteorder(">" if compat.enum_value(codec.endian) == "big" else "<")
        return link(steps.BytesStep(dtype), "bytes", dtype)
    zarr_spec = compat.to_zarr_spec(spec, like)
    foreign = steps.ThirdPartyStep(codec, zarr_spec, may_be_integers=source.may_be_integers)
    return link(foreign, type(codec).__name__, (codec, zarr_spec.config.order), is_native=False)
