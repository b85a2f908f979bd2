"""Lists the sources of an archive, and opens them a few at a time."""

import glob
import math
import operator
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, NoReturn

import numpy as np

from codecjar._backports import interrupt_safe
from codecjar._libraries import import_library
from codecjar.errors import ConfigError
from codecjar.sources.open_source import is_glob_pattern
from codecjar.sources.variables import Region, SourceVariable
from codecjar.spec import Array
from codecjar.stores.location import is_url, redact_url, select_storage_options
from codecjar.tools.archive.characters import StringArray
from codecjar.tools.archive.downloads import Downloads
from codecjar.tools.archive.encoding import ValueEncoding
from codecjar.tools.archive.open_source import (
    ArchiveVariable,
    Dimension,
    OpenSource,
    name_source_in_errors,
    open_archive_source,
)

_MAX_IDLE_FILES = 3
"""How many files stay open while nobody reads them. Neighbouring chunks often need the same ones."""
_MAX_SMALL_VARIABLE_BYTES = 1 << 20
"""Up to this size, opening a source takes longer than reading all of one variable."""


class NamedSource(NamedTuple):
    """One source of an archive, and what to call it in messages."""

    name: str
    source: object


def list_sources(sources: object, storage_options: Mapping[str, object] | None) -> list[NamedSource]:
    """Return the sources that a list, a glob pattern or a single source stands for.

    Raises:
        ConfigError: There are no sources, or a pattern matches nothing.
    """
    if isinstance(sources, np.ndarray) and sources.ndim == 1 and sources.dtype.kind in "UTO":
        # Sorting or filtering file names with NumPy gives such an array.
        names = sources.tolist()
        if names and all(isinstance(name, str | os.PathLike) and _is_path_or_url(name) for name in names):
            sources = names
    is_list = isinstance(sources, list | tuple | Set | ValuesView | Iterator)
    items = list(sources) if is_list and isinstance(sources, Iterable) else [sources]
    if not items:
        raise ConfigError("the list of sources is empty")
    named = []
    for number, item in enumerate(items):
        if not isinstance(item, str | os.PathLike) or hasattr(item, "store_path"):
            named.append(NamedSource(f"sources[{number}]" if is_list else "the source", item))
            continue
        text = os.fspath(item) if os.path.exists(str(item)) else str(item)
        for path in _expand_pattern(text, storage_options) if is_glob_pattern(text) else [text]:
            named.append(NamedSource(redact_url(path), path if is_url(path) else os.path.abspath(path)))
    return named


def _is_path_or_url(name: str | os.PathLike[str]) -> bool:
    return os.path.exists(name) or is_url(str(name))


def _expand_pattern(pattern: str, storage_options: Mapping[str, object] | None) -> list[str]:
    """Return the paths or URLs that match a pattern, sorted by name with `2.nc` before `10.nc`."""
    if is_url(pattern):
        options = {"skip_instance_cache": True, **(select_storage_options(pattern, storage_options) or {})}
        file_system, remote_pattern = import_library("fsspec").url_to_fs(pattern, **options)
        matches = list(map(file_system.unstrip_protocol, file_system.glob(remote_pattern)))
    else:
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    if not matches:
        raise ConfigError(f"nothing matches {redact_url(pattern)}")

    def sort_key(path: str) -> list[str | int]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]

    return sorted(sorted(matches), key=sort_key)


@dataclass
class _PoolEntry:
    """A source in the pool. Its lock lets one thread open it while the others that need it wait."""

    is_file: bool
    opened: OpenSource | None = None
    user_count: int = 0
    lock: threading.Lock = field(default_factory=lambda: interrupt_safe(threading.Lock()))


class _SmallVariable(NamedTuple):
    """A variable of a local file that has been seen, and can be read again without opening the source."""

    read: Callable[[], Array]
    encoding: ValueEncoding


class SourcePool:
    """Opens sources on demand, and closes the files that were used longest ago. It is thread-safe.

    A source that is an object, and not a path or a URL, holds no file of codecjar's and stays open. The
    pickle of a pool has nothing open.

    With `keeps_downloads`, the copies of files at URLs may stay until `close`. An unpickled pool keeps none,
    since nothing closes a worker's pool.
    """

    def __init__(
        self,
        sources: list[NamedSource],
        dimension: Dimension,
        storage_options: Mapping[str, object] | None,
        store_strings: Mapping[str, StringArray],
        *,
        keeps_downloads: bool = False,
    ) -> None:
        self.sources = sources
        self.dimension = dimension
        self._storage_options = storage_options
        self._store_strings = store_strings
        self._downloads = Downloads(storage_options, keeps_copies=keeps_downloads)
        self._lock = interrupt_safe(threading.Lock())
        self._entries: OrderedDict[int, _PoolEntry] = OrderedDict()  # The least recently used comes first.
        self._versions: dict[int, tuple[int, int]] = {}
        self._small_variables: dict[tuple[int, str], _SmallVariable] = {}
        # Calls a small variable's `read` and caches the result, which consecutive chunks often share.
        self._read_small = lru_cache(_MAX_IDLE_FILES)(operator.call)

    def __reduce__(self) -> tuple[type["SourcePool"], tuple[object, ...]]:
        return SourcePool, (self.sources, self.dimension, self._storage_options, self._store_strings)

    @contextmanager
    def use(self, number: int) -> Iterator[OpenSource]:
        """Yield the source at this index in `sources`. It stays open at least until the block ends."""
        name, source = self.sources[number]
        with self._lock:
            entry = self._entries.setdefault(number, _PoolEntry(is_file=isinstance(source, str)))
            self._entries.move_to_end(number)
            entry.user_count += 1
        try:
            with entry.lock:
                if entry.opened is None:
                    self._check_unchanged(number)
                    entry.opened = open_archive_source(
                        name,
                        source,
                        self.dimension,
                        self._storage_options,
                        self._store_strings,
                        self._downloads,
                    )
            yield entry.opened
        finally:
            with self._lock:
                entry.user_count -= 1
            self._close_idle_files(keep=_MAX_IDLE_FILES)

    def remember_if_small(self, number: int, path: str, variable: ArchiveVariable) -> None:
        """Note a variable of a source that is in use, so that `read` need not open the source again."""
        array = variable.array
        is_small = math.prod(array.shape) * array.dtype.itemsize <= _MAX_SMALL_VARIABLE_BYTES
        if is_small and array.read_when_closed is not None and number in self._versions:
            self._small_variables[number, path] = _SmallVariable(array.read_when_closed, variable.encoding)

    def read(self, number: int, path: str, region: Region) -> tuple[Array, ValueEncoding]:
        """Return the stored values in a region of one source's variable, and their encoding."""
        if (small := self._small_variables.get((number, path))) is not None:
            self._check_unchanged(number)
            return np.asarray(self._read_small(small.read)[region], small.encoding.dtype), small.encoding
        with self.use(number) as source, name_source_in_errors(source.name):
            array = source.contents.variables.get(path)
            stops = [axis.stop for axis in region]
            if not isinstance(array, SourceVariable) or any(map(operator.gt, stops, array.shape)):
                self._raise_changed(number)
            variable = source.variable(path)
            return variable.read(region), variable.encoding

    def _check_unchanged(self, number: int) -> None:
        """Raise if a local file's size or time of modification has changed since it was first opened."""
        source = self.sources[number].source
        if isinstance(source, str) and os.path.isfile(source):
            status = os.stat(source)
            version = status.st_size, status.st_mtime_ns
            if self._versions.setdefault(number, version) != version:
                self._raise_changed(number)

    def _raise_changed(self, number: int) -> NoReturn:
        raise OSError(f"{self.sources[number].name} has changed since it was checked: run the call again")

    def close(self) -> None:
        with self._lock:
            entries = list(self._entries.values())
            self._entries.clear()
        with closing(self._downloads):
            _close_all(entries)

    def _close_idle_files(self, keep: int) -> None:
        with self._lock:
            idle = [
                number for number, entry in self._entries.items() if entry.is_file and not entry.user_count
            ]
            entries = [self._entries.pop(number) for number in idle[:-keep]]
        _close_all(entries)


def _close_all(entries: list[_PoolEntry]) -> None:
    for entry in entries:
        if entry.opened is not None:
            entry.opened.close()
