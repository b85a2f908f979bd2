"""Turns a validated `CodecPlan` into the `Chain` that runs it, by choosing a step for each stage."""

from dataclasses import replace

import zarr.codecs

from codecjar import _zarr_compat as compat
from codecjar.codecs.serializers.round import Round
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
    """Build the chain that runs a plan.

    If a lossy codec of the plan has a lossless counterpart (its `lossless_twin`), the chain also gets a
    `rewrite_chain` that uses the counterpart, so that a partial write does not round old values again.
    """
    plan = _with_rounding_as_filter(plan)
    chain = _bind_plan(plan)
    if any(stage.effect is Effect.BOUNDED and stage.codec.lossless_twin() for stage in plan.all_stages()):
        rewrite_plan = _least_lossy_plan(plan)
        chain.rewrite_chain = _bind_plan(rewrite_plan)
        # The old values came from a codec that this plan has replaced. So a lossy codec that remains cannot
        # count on them being values that it has already rounded.
        chain.rewrite_chain.round_trip.may_accumulate_error = not rewrite_plan.is_exact
    return chain


def _with_rounding_as_filter(plan: CodecPlan) -> CodecPlan:
    """Split the stage of a `Round` into a filter and plain bytes, for which a chain has faster paths."""
    stages = []
    for stage in plan.stages:
        if stage.inner is not None:
            stages.append(replace(stage, inner=_with_rounding_as_filter(stage.inner)))
        elif type(stage.codec) is Round:
            stages.append(replace(stage, codec=stage.codec.as_filter(), output_context=stage.input_context))
            stages.append(Stage(None, stage.input_context, stage.output_context))
        else:
            stages.append(stage)
    return replace(plan, stages=tuple(stages))


def _least_lossy_plan(plan: CodecPlan) -> CodecPlan:
    """Return the plan that changes values least, while writing chunks that `plan` can still decode."""
    stages = []
    for stage in plan.stages:
        if stage.inner is not None:
            stages.append(replace(stage, inner=_least_lossy_plan(stage.inner)))
        elif stage.effect is not Effect.BOUNDED:
            stages.append(stage)
        elif (lossless_codec := stage.codec.lossless_twin()) is not None:
            stages.append(replace(stage, codec=lossless_codec, effect=Effect.EXACT, is_lossy=False))
        elif stage.codec._traits.decodes_as_is and stage.input_context.spec == stage.output_context.spec:
            continue  # This filter only rounds. Decoding does not depend on it, so it can be left out.
        else:
            stages.append(stage)
    return replace(plan, stages=tuple(stages))


def _bind_plan(plan: CodecPlan) -> Chain:
    bound_steps = []
    previous = plan.input_context
    for stage in plan.stages:
        spec = stage.input_context.spec
        if spec != previous.spec:  # The filter's stored configuration names another dtype than it gets.
            view = steps.ReinterpretStep(spec)
            bound_steps.append(BoundStep(view, "view", previous.spec, _max_bytes(previous), identity=spec))
        bound_steps.append(_bind_stage(stage, plan.like))
        previous = stage.output_context
    return Chain(plan, bound_steps)


def _max_bytes(context: CodecContext) -> int | None:
    """Return the largest size of the data at one point of a chain, or `None` if nothing bounds it."""
    if context.bytes_spec is not None:
        return context.max_encoded_bytes
    return None if context.spec.dtype.hasobject else context.spec.nbytes


def _bind_stage(stage: Stage, like: compat.ZarrSpec | None) -> BoundStep:
    """Choose the step that runs a stage. `like`, if given, supplies the zarr array's configuration."""
    codec = stage.codec
    context = stage.input_context
    spec = context.spec
    takes_bytes = context.bytes_spec is not None

    def bind(
        step: ChunkCodec, display_name: str, *, identity: object, is_built_in_only: bool = True
    ) -> BoundStep:
        return BoundStep(
            step=step,
            display_name=display_name,
            spec=spec,
            limit=_max_bytes(context),
            identity=identity,
            is_filter=stage.output_context.bytes_spec is None,
            takes_bytes=takes_bytes,
            has_exact_size=takes_bytes and context.bytes_spec is not VARIABLE_LENGTH_BYTES,
            is_built_in_only=is_built_in_only,
        )

    if isinstance(codec, Codec):
        is_built_in = registry.is_built_in(type(codec))
        bound_step = bind(
            wrap_with_guards(stage), codec._display_name, identity=codec, is_built_in_only=is_built_in
        )
        return replace(bound_step, traits=codec._traits) if is_built_in else bound_step

    if type(codec) is zarr.codecs.TransposeCodec:
        order = tuple(codec.order)
        changes_nothing = list(order) == sorted(order)
        return bind(steps.TransposeStep(order), "transpose", identity=None if changes_nothing else order)

    if stage.inner is not None and stage.index is not None:
        shard = ShardFormat(
            build_chain(stage.inner),
            build_chain(stage.index),
            index_at_start=compat.enum_value(codec.index_location) == "start",
            write_order=compat.shard_write_order(codec),
            write_empty=like is not None and like.config.write_empty_chunks,
        )
        return bind(
            shard,
            ShardFormat.CODEC_NAME,
            identity=(shard.inner.signature, shard.index.signature, shard.index_at_start),
            is_built_in_only=shard.inner.is_built_in_only and shard.index.is_built_in_only,
        )

    # A codec of `None` stands for the default serializer of a list that names no serializer.
    if type(codec) is zarr.codecs.VLenBytesCodec:
        return bind(steps.VariableLengthStep("vlen-bytes"), "vlen-bytes", identity="vlen-bytes")
    if type(codec) is zarr.codecs.VLenUTF8Codec or (codec is None and spec.dtype.kind == "T"):
        return bind(steps.VariableLengthStep("vlen-utf8"), "vlen-utf8", identity="vlen-utf8")
    if codec is None or type(codec) is zarr.codecs.BytesCodec:
        dtype = spec.dtype
        if codec is not None:
            dtype = dtype.newbyteorder(">" if compat.enum_value(codec.endian) == "big" else "<")
        return bind(steps.BytesStep(dtype), "bytes", identity=dtype)

    zarr_spec = compat.to_zarr_spec(spec, like)
    third_party = steps.ThirdPartyStep(codec, zarr_spec, may_be_integers=context.may_be_integers)
    return bind(
        third_party, type(codec).__name__, identity=(codec, zarr_spec.config.order), is_built_in_only=False
    )
