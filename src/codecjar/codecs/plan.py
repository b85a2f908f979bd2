"""`Plan`: a list of codecs as `judge` found it, with what reaches each, and what is refused."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from codecjar import _zarr_compat as compat
from codecjar.codecs.base import Codec
from codecjar.codecs.flow import Flow
from codecjar.errors import CodecError


class Scope(enum.Flag):
    """What a refusal rules out. None stops a read."""

    ENCODING = enum.auto()
    NEW_ARRAY = enum.auto()
    FORMAT_2 = enum.auto()
    FORMAT_3 = enum.auto()
    ZARRS_BYTE_ORDER = enum.auto()
    """A new array of format 3 whose serializer zarr chooses, which it does by the unfiltered dtype."""
    IN_SHARD = enum.auto()
    """A new array whose shards are to hold these codecs."""
    NEW_CHUNKS = enum.auto()
    """A new array of either format, unless it only takes over the chunks of an existing one."""


NEW_DATA = Scope.ENCODING | Scope.NEW_ARRAY


class Refusal(NamedTuple):
    scope: Scope
    error: CodecError


class Effect(enum.Enum):
    """What a codec does to values."""

    EXACT = enum.auto()
    BOUNDED = enum.auto()
    """It has an `error_bound` of its own."""
    UNDECLARED = enum.auto()
    """It is someone else's code on arrays, and says nothing."""


@dataclass(frozen=True)
class Stage:
    """One codec of a plan.

    Attributes:
        codec: The codec with its inferred fields filled in. `None` for the serializer that a list implies.
        source: What reaches it.
        result: What it gives.
        effect: What it does to values.
        lossy: Its bound is not zero here.
        inner: For a shard, the plan of its chunks.
        index: For a shard, the plan of its index.
    """

    codec: Any
    source: Flow
    result: Flow
    effect: Effect = Effect.EXACT
    lossy: bool = False
    inner: "Plan | None" = None
    index: "Plan | None" = None


@dataclass(frozen=True)
class Plan:
    """What `judge` returns.

    Attributes:
        source: What reaches the first codec.
        stages: The codecs in order, with one serializer among them.
        refusals: Those of all stages, shards' included.
        like: zarr's spec for the same chunk, if there is one.
    """

    source: Flow
    stages: tuple[Stage, ...]
    refusals: tuple[Refusal, ...]
    like: compat.ZarrSpec | None

    def refusal(self, scope: Scope) -> CodecError | None:
        """Return the first refusal in any of these scopes, as an error that is new for each caller."""
        error = next((refusal.error for refusal in self.refusals if refusal.scope & scope), None)
        return None if error is None else type(error)(*error.args, codec=error.codec)

    def require(self, scope: Scope) -> "Plan":
        """Raise the first refusal in any of these scopes."""
        if (error := self.refusal(scope)) is not None:
            raise error
        return self

    @property
    def codecs(self) -> list[Any]:
        """The codecs that were given, with their inferred fields filled in, inside shards too."""
        return [
            stage.codec if stage.inner is None else compat.with_inner_codecs(stage.codec, stage.inner.codecs)
            for stage in self.stages
            if stage.codec is not None
        ]

    def all_stages(self) -> Iterator[Stage]:
        """Yield the stages that values pass through, those inside shards included."""
        for stage in self.stages:
            yield from [stage] if stage.inner is None else stage.inner.all_stages()

    def working_memory(self, *, encoding: bool) -> int:
        """Return the most that any codec needs for itself while it encodes, or decodes, one chunk."""
        stages = (stage for stage in self.all_stages() if isinstance(stage.codec, Codec))
        return max(
            (stage.codec.working_memory(stage.source.spec, encoding=encoding) for stage in stages), default=0
        )

    @property
    def is_exact(self) -> bool:
        """Whether every codec is known to give back the very same values."""
        return all(stage.effect is Effect.EXACT for stage in self.all_stages())

    @property
    def finds_damage(self) -> bool:
        """Whether decoding reveals any change to a chunk's values."""
        return any(isinstance(s.codec, Codec) and s.codec._traits.finds_damage for s in self.all_stages())
