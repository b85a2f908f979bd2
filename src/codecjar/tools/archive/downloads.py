"""Keeps the downloaded files of an archive, because each is opened again for every variable."""

import os
import shutil
import threading
from collections.abc import Mapping
from contextlib import ExitStack

from codecjar._backports import interrupt_safe
from codecjar.sources.open_source import download, read_downloaded_file, read_source_file
from codecjar.sources.variables import SourceContents

_MAX_KEPT_BYTES = 4 << 30
_MAX_SHARE_OF_FREE_SPACE = 0.25


class Downloads:
    """Opens files at URLs, and keeps their copies until `close` as far as there is room.

    The first copies stay, and later ones are deleted after each use. Every variable goes through the files
    in the same order, so replacing the oldest copy would always delete a file before it is needed again.

    Several threads may use it at once, for different URLs.

    Args:
        storage_options: The options for opening a URL, as in zarr.
        keeps_copies: Whether to keep any copies at all.
    """

    def __init__(self, storage_options: Mapping[str, object] | None, *, keeps_copies: bool) -> None:
        self._storage_options = storage_options
        self._keeps_copies = keeps_copies
        self._lock = interrupt_safe(threading.Lock())
        self._kept_paths: dict[str, str] = {}
        self._kept_bytes = 0
        self._deletions = ExitStack()

    def read(self, url: str) -> SourceContents:
        """Open the file at a URL, and download it unless its copy was kept."""
        if url in self._kept_paths:
            return read_source_file(self._kept_paths[url])
        with ExitStack() as cleanup:
            path = cleanup.enter_context(download(url, self._storage_options))
            size = os.path.getsize(path)
            with self._lock:
                if self._keeps_copies and self._kept_bytes + size <= self._find_room(path):
                    self._kept_paths[url] = path
                    self._kept_bytes += size
                    self._deletions.push(cleanup.pop_all())
            return read_downloaded_file(path, cleanup)

    def close(self) -> None:
        """Delete the copies. Close their contents first, since Windows cannot delete an open file."""
        with self._lock:
            self._kept_paths.clear()
            self._kept_bytes = 0
            self._deletions.close()

    def _find_room(self, path: str) -> float:
        """Return how many bytes all the copies may take, on the disk that holds this one."""
        free_without_copies = shutil.disk_usage(os.path.dirname(path)).free + self._kept_bytes
        return min(_MAX_KEPT_BYTES, free_without_copies * _MAX_SHARE_OF_FREE_SPACE)
