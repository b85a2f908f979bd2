"""`Report`: what `verify` and `convert` found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with an array's path, how many of its keys are done, and how many it has."""


@dataclass(frozen=True)
class Report:
    """The result of `verify` or `convert`. Keys and paths are relative to the array or group given.

    Attributes:
        arrays: The number of arrays.
        chunks: The stored chunks, or shards, that were checked.
        missing: Those that aren't stored. That is normal: they read as the fill value.
        damaged: What is wrong with each damaged chunk, shard or metadata document, by its key.
        unreadable: Why an array could not be checked, such as a codec that isn't installed, by its path.
        unprotected: The paths of the arrays without a checksum, in which damage can pass unseen.
        copied: Of `convert`'s chunks, those that it wrote without decoding.
        resumed: Those that an earlier run had written.
    """

    __module__ = "codecjar"

    arrays: int = 0
    chunks: int = 0
    missing: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    unprotected: tuple[str, ...] = ()
    copied: int = 0
    resumed: int = 0

    @property
    def ok(self) -> bool:
        """Whether every array could be checked, and nothing is damaged."""
        return not self.damaged and not self.unreadable
