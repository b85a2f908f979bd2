"""`Report`: what `verify` and `convert` found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with an array's path, how much of it is done, and how much there is."""


@dataclass(frozen=True)
class Stage:
    """One pass of `convert` over an array.

    Attributes:
        action: What it does.
        tasks: How many there are.
        memory: The bytes that one of them needs.
        nbytes: The bytes of values that it moves, before compression.
        requests: About how many it makes of its stores.
    """

    __module__ = "codecjar"

    action: str
    tasks: int
    memory: int
    nbytes: int
    requests: int


@dataclass(frozen=True)
class ArrayChange:
    """What `convert` did to one array.

    Attributes:
        bytes_before: The size of its stored chunks, if the source tells.
        bytes_after: Their size in the target.
        max_error: The largest change to a value, in physical units.
        codecs: Its codecs in the target, as text.
        readers: Who can read it there without codecjar.
        stages: The passes that it takes.
    """

    __module__ = "codecjar"

    bytes_before: int | None
    bytes_after: int
    max_error: float
    codecs: tuple[str, ...]
    readers: str
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Report:
    """The result of `verify` or `convert`. Keys and paths are relative to the array or group given.

    Attributes:
        arrays: The number of arrays.
        chunks: The stored chunks, or shards, that were checked.
        missing: Those that aren't stored, and from `verify` also the chunks that stored shards lack. That is
            normal: they read as the fill value.
        damaged: What is wrong with each damaged chunk, shard or metadata document, by its key.
        unreadable: Why an array could not be checked, such as a codec that isn't installed, by its path.
        unprotected: The paths of the arrays without a checksum, in which damage can pass unseen.
        copied: Of `convert`'s chunks, those that it wrote without decoding.
        resumed: Those that an earlier run had written.
        missing_keys: From `verify`, the first 1,000 keys that each array lacks, or whose shard lacks a chunk.
        stray_keys: The first 1,000 keys that belong to nothing, by the array or group that they lie in.
        complete: A missing chunk counts as a fault.
        changes: From `convert`, each array's sizes and largest change.
        warnings: What `convert` left out or changed unasked, or what `verify` finds odd but not damaged.
        copied_files: The first 1,000 files that aren't zarr's and that `convert` copied.
        skipped_files: Why it left out each of the first 1,000 others.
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
    missing_keys: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    stray_keys: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    complete: bool = False
    changes: dict[str, ArrayChange] = field(default_factory=dict, compare=False)
    warnings: tuple[str, ...] = ()
    copied_files: tuple[str, ...] = ()
    skipped_files: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, **state)  # an older pickle has fewer fields

    @property
    def ok(self) -> bool:
        """Whether all could be checked, nothing is damaged, and with `complete` nothing is missing."""
        return not (self.damaged or self.unreadable or (self.complete and self.missing_keys))
