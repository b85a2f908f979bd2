"""`Link`: one step of a chain."""

from dataclasses import dataclass

from codecjar.codecs.guards import Step
from codecjar.codecs.traits import Traits
from codecjar.spec import ArraySpec


@dataclass(frozen=True)
class Link:
    """One step of a chain.

    Attributes:
        step: What runs.
        title: Its name in errors.
        spec: The array that reaches it when encoding, or that its bytes were made from.
        limit: The most bytes that can reach it. `None` if nothing bounds them.
        identity: Equal for two links that code alike. `None` for one that changes nothing.
        is_filter: It comes before the serializer.
        on_bytes: It comes after the serializer.
        exact: Exactly `limit` bytes reach it.
        is_native: It runs none of someone else's code, which might need an event loop or take long.
        traits: What it declares, if it is one of our own codecs.
    """

    step: Step
    title: str
    spec: ArraySpec
    limit: int | None
    identity: object
    is_filter: bool = True
    on_bytes: bool = False
    exact: bool = False
    is_native: bool = True
    traits: Traits | None = None

    @property
    def decodes_as_is(self) -> bool:
        return self.traits is not None and self.traits.decodes_as_is
