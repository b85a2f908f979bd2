"""The results of `verify` and `convert`, and the type of the tools' progress callback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""A callback that gets an array's path, the amount of work done on the array, and the total amount."""


@dataclass(frozen=True)
class Stage:
    """One pass of `convert` over an array.

    Attributes:
        action: A description of what the pass does.
        tasks: The number of tasks that the pass is divided into.
        memory: The bytes of memory that one task needs.
        nbytes: The size of the values that the pass moves, before compression.
        requests: The approximate number of requests that the pass makes to stores.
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
        bytes_before: The size of the array's stored chunks in the source, or `None` if that is unknown.
        bytes_after: The size of the array's stored chunks in the target.
        max_error: The largest change to a value, in physical units.
        codecs: The array's codecs in the target, as text.
        readers: The software that can read the array in the target without codecjar.
        stages: The passes that the conversion of the array takes.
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
        chunks: The number of stored chunks, or shards, that were checked.
        missing: The number of chunks, or shards, that aren't stored. `verify` also counts the chunks that are
            absent from stored shards. Missing chunks are normal: they read as the fill value.
        damaged: What is wrong with each damaged chunk, shard or metadata document, by its key.
        unreadable: Why an array could not be checked, such as a codec that isn't installed, by its path.
        unprotected: The paths of the arrays without a checksum, in which damage can go unnoticed.
        copied: The number of chunks that `convert` copied without decoding them.
        resumed: The number of chunks that an earlier run of `convert` had already written.
        missing_keys: From `verify`, by the path of each array, the first 1,000 keys that are missing or that
            hold a shard with a missing chunk.
        stray_keys: The first 1,000 keys that are neither metadata nor chunks, by the path of the array or
            group under which they lie.
        complete: Whether a missing chunk makes `ok` false.
        changes: From `convert`, each array's sizes and largest error, by its path.
        warnings: What `convert` left out or changed without being asked, or what `verify` found to be
            suspicious but not damaged.
        copied_files: The first 1,000 files that are not part of the zarr format and that `convert` copied.
        skipped_files: For the first 1,000 such files that `convert` left out, the reason.
        appended_steps: With `append_dim`, by how much the dimension grew. The other fields then describe only
            the chunks that the append wrote.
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
    appended_steps: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, **state)  # supplies defaults for the fields that an older pickle lacks

    @property
    def ok(self) -> bool:
        """True if all arrays were checked, nothing is damaged, and, with `complete`, nothing is missing."""
        return not (self.damaged or self.unreadable or (self.complete and self.missing_keys))
