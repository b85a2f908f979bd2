"""Chunk files in a local folder: replaced whole, under a lock that readers don't take.

A missing chunk has nothing to lock: it is created by a hard link, which fails if another writer was first.
"""

import errno
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from codecjar._backports import cached_property
from codecjar._threads import run_with_cleanup, run_with_io_lock
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack
from codecjar.stores.durability import DirectorySyncer, sync_path
from codecjar.stores.listing import walk_files
from codecjar.stores.local_files import FileRangeReader
from codecjar.stores.locking import LockResult, acquire_lock_file, lock_file
from codecjar.stores.replaced_files import ReplacedFiles
from codecjar.stores.staged_files import StagedFile, with_retries
from codecjar.stores.store_io import (
    DirectStoreIO,
    ObjectChangedError,
    Payload,
    RangeReader,
    UpdateFunction,
    prefix_or_suffix_range,
)

LOCK_SUFFIX = ".codecjar-lock"

_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
_MOST_TRIES = 100


class LocalStoreIO(DirectStoreIO):
    """The keys of a local store. With `sync`, a change is on the disk when its method returns."""

    def __init__(self, root: os.PathLike[str], *, sync: bool = False) -> None:
        self._root = os.path.join(root, "")
        self._folders = DirectorySyncer(self._real_root) if sync else None

    @cached_property
    def _real_root(self) -> str:
        """Threads that write one file must claim it by one name."""
        return os.path.join(os.path.realpath(self._root), "")

    # Reading

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return (
            [self.read(keys[0])] if len(keys) == 1 else run_with_io_lock(lambda: list(map(self.read, keys)))
        )

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        try:
            file = FileRangeReader(exit_stack.open_descriptor(self._root + key, os.O_RDONLY))
            return file, file.read_range(*prefix_or_suffix_range(file.size, length, at_start=at_start))
        except OSError as error:
            if self._is_missing(key, error):
                return None
            raise

    def read(self, key: str, tries: int = _MOST_TRIES) -> BytesLike | None:
        sentinel = exit_stack.depth()
        try:
            file = FileRangeReader(exit_stack.open_descriptor(self._root + key, os.O_RDONLY))
            return file.read_range(0, file.size)
        except OSError as error:
            if self._is_missing(key, error):
                return None
            raise
        except ObjectChangedError as change:
            if not tries:
                raise change.__cause__ or change from None
        finally:
            exit_stack.release(sentinel)
        return self.read(key, tries - 1)

    def _is_missing(self, key: str, error: OSError) -> bool:
        """As for zarr, a folder is no chunk. What reading one raises depends on the file system."""
        return isinstance(error, _MISSING) or os.path.isdir(self._root + key)

    async def list_keys(self, prefix: str, most: int) -> list[str] | None:
        found = [prefix + name for name, _ in itertools.islice(walk_files(self._root + prefix), most + 1)]
        return None if len(found) > most else found

    # Writing

    def lock_metadata(self, prefix: str) -> None:
        acquire_lock_file(self._real_root + prefix + LOCK_SUFFIX, self._real_root)

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        kept: list[str] = []
        old_files = ReplacedFiles()

        def put_all() -> None:
            sentinel, existed = exit_stack.depth(), False
            for key, data in items:
                # A key is most likely as its neighbour was, and a wrong guess costs a call.
                if existed:
                    old_files.hold_open(self._real_root + key)
                found = self._put(key, data, keep, likely_exists=existed)
                exit_stack.release(sentinel)
                existed = found != "nothing"
                if found == "kept":
                    kept.append(key)

        if len(items) == 1:
            exit_stack.run_in_scope(put_all)
        else:
            run_with_cleanup(
                lambda: run_with_io_lock(partial(exit_stack.run_in_scope, put_all)), old_files.close
            )
        self._sync([key for key, _ in items])
        return kept

    def _put(
        self, key: str, data: Payload | None, keep: Callable[[str], bool] | None, *, likely_exists: bool
    ) -> Literal["nothing", "replaced", "kept"]:
        """Store or delete a key, and say what became of its old file."""
        path = self._real_root + key
        staged = None if data is None else self._staged(path, data, replaces=likely_exists)
        for tries_left in range(_MOST_TRIES, -1, -1):
            if not likely_exists and staged is not None and self._create(staged, path, insist=not tries_left):
                break
            sentinel, likely_exists = exit_stack.depth(), False
            if lock_file(path, self._real_root).exists:
                if keep is not None and keep(key):
                    return "kept"
                if staged is None:
                    _delete(path)
                else:
                    staged.replace()
                return "replaced"
            if staged is None:
                break
            _refuse_folder(path)
            exit_stack.release(sentinel)
        return "nothing"

    async def put_metadata(self, key: str, data: BytesLike) -> None:
        """The file itself is not locked: on SMB that would keep zarr from opening the array meanwhile."""
        exit_stack.run_in_scope(lambda: self._staged(self._real_root + key, data).replace())
        self._sync([key])

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        for tries_left in range(_MOST_TRIES, -1, -1):
            if exit_stack.run_in_scope(partial(self._update, key, change, insist=not tries_left)):
                return self._sync([key])

    def _update(self, key: str, change: UpdateFunction, *, insist: bool) -> bool:
        path = self._real_root + key
        found = lock_file(path, self._real_root)
        try:
            old = self._read_locked(key, found)
        except ObjectChangedError as error:
            if insist:
                raise error.__cause__ or error from None
            return False
        if (data := change(old)) is None:
            if found.exists:
                _delete(path)
        elif found.exists:
            self._staged(path, data).replace()
        else:
            _refuse_folder(path)
            return self._create(self._staged(path, data), path, insist=insist)
        return True

    def _read_locked(self, key: str, found: LockResult) -> BytesLike | None:
        if found.descriptor is None:
            return self.read(key) if found.exists else None
        file = FileRangeReader(found.descriptor)
        return file.read_range(0, file.size)

    def _staged(self, path: str, data: Payload, *, replaces: bool = False) -> StagedFile:
        return StagedFile(path, data, sync=self._folders is not None, named=replaces)

    def _create(self, staged: StagedFile, path: str, *, insist: bool) -> bool:
        """Give the staged file its name, if that is free. Or `insist`, on a name that only seems taken."""

        def without_links() -> bool:
            acquire_lock_file(path + LOCK_SUFFIX, self._real_root)
            if is_free := insist or not os.path.lexists(path):
                staged.replace()
            return is_free

        try:
            staged.link()
            return True
        except OSError as error:
            return (insist or error.errno != errno.EEXIST) and exit_stack.run_in_scope(without_links)

    def _sync(self, keys: list[str]) -> None:
        if self._folders is not None:
            self._folders.sync(self._real_root + key for key in keys)

    def make_durable(self, prefix: str, *, with_contents: bool = False) -> None:
        if self._folders is None:
            return
        keys = [prefix + name for name, _ in walk_files(self._root + prefix)] if with_contents else []
        for key in keys:
            sync_path(self._root + key)
        self._sync([prefix, *keys])


def _refuse_folder(path: str) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "a folder stands where this file belongs", path)


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):  # by a writer that takes no lock
        with_retries(partial(os.unlink, path))
