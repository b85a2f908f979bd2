"""Reads and writes the files of a `LocalStore` directly, safely among threads and processes.

A file is never changed in place. Its new contents go into a *staged* file (see `staged_files`), which then
takes the file's name in one atomic step. So readers need no lock, and never see half a write.

A writer locks the file that it is going to replace (see `locking`). A file that does not exist yet cannot be
locked, so it is created as a hard link to the staged file. That fails if another writer came first, and the
writer then starts again with the file that now exists.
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
from codecjar.stores.locking import LockResult, create_lock_file, lock_existing_file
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

_MISSING_FILE_ERRORS = FileNotFoundError, NotADirectoryError, IsADirectoryError
_MAX_RETRIES = 100
"""How often a read or a write starts again because another writer has changed the file meanwhile."""


class LocalStoreIO(DirectStoreIO):
    """Direct I/O on the files of a `LocalStore`.

    Args:
        root: The store's folder.
        sync: Whether each change must be on the disk by the time its method returns.
    """

    def __init__(self, root: os.PathLike[str], *, sync: bool = False) -> None:
        self._root = os.path.join(root, "")
        self._directory_syncer = DirectorySyncer(self._real_root) if sync else None

    @cached_property
    def _real_root(self) -> str:
        """The root with its links resolved. Writers use this, as threads lock a file by its path."""
        return os.path.join(os.path.realpath(self._root), "")

    # Reading

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        if len(keys) == 1:
            return [self.read(keys[0])]
        return run_with_io_lock(lambda: list(map(self.read, keys)))

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        # The file stays open until the enclosing scope of `exit_stack` ends, which `run` provides.
        try:
            file = FileRangeReader(exit_stack.open_descriptor(self._root + key, os.O_RDONLY))
            return file, file.read_range(*prefix_or_suffix_range(file.size, length, at_start=at_start))
        except OSError as error:
            if self._is_missing(key, error):
                return None
            raise

    def read(self, key: str, retries_left: int = _MAX_RETRIES) -> BytesLike | None:
        start_depth = exit_stack.depth()
        try:
            file = FileRangeReader(exit_stack.open_descriptor(self._root + key, os.O_RDONLY))
            return file.read_range(0, file.size)
        except ObjectChangedError as error:  # On a network file system, the open file has been replaced.
            if not retries_left:
                raise error.__cause__ or error from None  # The cause is the file system's own `OSError`.
        except OSError as error:
            if self._is_missing(key, error):
                return None
            raise
        finally:
            exit_stack.release(start_depth)
        return self.read(key, retries_left - 1)

    def _is_missing(self, key: str, error: OSError) -> bool:
        """Return whether an error from reading a key means that the store has no such object.

        As in zarr, a folder counts as missing. The error from reading a folder depends on the file system.
        """
        return isinstance(error, _MISSING_FILE_ERRORS) or os.path.isdir(self._root + key)

    async def list_keys(self, prefix: str, max_keys: int) -> list[str] | None:
        files = itertools.islice(walk_files(self._root + prefix), max_keys + 1)
        keys = [prefix + name for name, _ in files]
        return None if len(keys) > max_keys else keys

    # Writing

    def lock_metadata(self, prefix: str) -> None:
        create_lock_file(self._real_root + prefix + LOCK_SUFFIX, self._real_root)

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        kept_keys: list[str] = []
        # Freeing an overwritten file is slow. Holding the files open defers that, to do it in parallel.
        old_files = ReplacedFiles()

        def put_all() -> None:
            start_depth = exit_stack.depth()
            # Guess that a file exists if the previous one did. A wrong guess only costs a system call.
            likely_exists = False
            for key, data in items:
                if likely_exists:
                    old_files.hold_open(self._real_root + key)
                outcome = self._put(key, data, keep, likely_exists=likely_exists)
                exit_stack.release(start_depth)  # Holding one lock at a time, writers cannot deadlock.
                likely_exists = outcome != "absent"
                if outcome == "kept":
                    kept_keys.append(key)

        if len(items) == 1:
            exit_stack.run_in_scope(put_all)
        else:
            run_with_cleanup(
                lambda: run_with_io_lock(partial(exit_stack.run_in_scope, put_all)), old_files.close
            )
        self._sync_folders([key for key, _ in items])
        return kept_keys

    def _put(
        self, key: str, data: Payload | None, keep: Callable[[str], bool] | None, *, likely_exists: bool
    ) -> Literal["absent", "replaced", "kept"]:
        """Write one file, or delete it if `data` is `None`. The caller releases the lock.

        A new file is created without a lock, and an existing file is locked and replaced. `likely_exists`
        only says which of the two to try first.

        Returns:
            What became of the old file: there was none, it was replaced or deleted, or `keep` kept it.
        """
        path = self._real_root + key
        # Stage the data before locking, so that the lock is held only briefly.
        staged = None if data is None else self._stage(path, data, likely_replaces=likely_exists)
        # Other writers may create and delete the file meanwhile, so alternate between creating and locking.
        for retries_left in range(_MAX_RETRIES, -1, -1):
            if (
                not likely_exists
                and staged is not None
                and self._create(staged, path, force=not retries_left)
            ):
                break
            likely_exists = False
            start_depth = exit_stack.depth()
            if lock_existing_file(path, self._real_root).exists:
                if keep is not None and keep(key):
                    return "kept"
                if staged is None:
                    _delete(path)
                else:
                    staged.replace()
                return "replaced"
            if staged is None:
                break
            _raise_if_folder(path)
            exit_stack.release(start_depth)
        return "absent"

    async def put_metadata(self, key: str, data: BytesLike) -> None:
        # The caller holds the metadata lock. The document itself is not locked, because on SMB that would
        # keep zarr from opening the array meanwhile.
        exit_stack.run_in_scope(lambda: self._stage(self._real_root + key, data).replace())
        self._sync_folders([key])

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        for retries_left in range(_MAX_RETRIES, -1, -1):
            if exit_stack.run_in_scope(partial(self._try_update, key, change, is_last_try=not retries_left)):
                self._sync_folders([key])
                return

    def _try_update(self, key: str, change: UpdateFunction, *, is_last_try: bool) -> bool:
        """Lock, read, change and replace a file. Return `False` if another writer got in between."""
        path = self._real_root + key
        lock = lock_existing_file(path, self._real_root)
        try:
            old_data = self._read_locked(key, lock)
        except ObjectChangedError as error:
            if is_last_try:
                raise error.__cause__ or error from None
            return False
        new_data = change(old_data)
        if new_data is None:
            if lock.exists:
                _delete(path)
        elif lock.exists:
            self._stage(path, new_data).replace()
        else:
            _raise_if_folder(path)
            return self._create(self._stage(path, new_data), path, force=is_last_try)
        return True

    def _read_locked(self, key: str, lock: LockResult) -> BytesLike | None:
        """Read a locked file through the descriptor that holds the lock, since on SMB only that one can."""
        if lock.descriptor is None:
            return self.read(key) if lock.exists else None
        file = FileRangeReader(lock.descriptor)
        return file.read_range(0, file.size)

    def _stage(self, path: str, data: Payload, *, likely_replaces: bool = False) -> StagedFile:
        # Replacing is a rename, so the staged file needs a temporary name. A new file can do without one.
        return StagedFile(path, data, sync=self._directory_syncer is not None, named=likely_replaces)

    def _create(self, staged: StagedFile, path: str, *, force: bool) -> bool:
        """Put a staged file at `path` unless a file is there already, and return whether that was done.

        `force` puts it there in any case. That is the last resort for a name that keeps being reported as
        taken although there is no file to lock.
        """

        def create_by_renaming() -> bool:
            # A rename overwrites silently, so a lock file makes checking and renaming a single step.
            create_lock_file(path + LOCK_SUFFIX, self._real_root)
            if force or not os.path.lexists(path):
                staged.replace()
                return True
            return False

        try:
            staged.link()
            return True
        except OSError as error:
            if error.errno == errno.EEXIST and not force:
                return False
            # Any other error is taken to mean that the file system has no hard links.
            return exit_stack.run_in_scope(create_by_renaming)

    def _sync_folders(self, keys: list[str]) -> None:
        if self._directory_syncer is not None:
            self._directory_syncer.sync(self._real_root + key for key in keys)

    def make_durable(self, prefix: str, *, with_contents: bool = False) -> None:
        if self._directory_syncer is None:
            return
        keys = [prefix + name for name, _ in walk_files(self._root + prefix)] if with_contents else []
        for key in keys:
            sync_path(self._root + key)
        self._sync_folders([prefix, *keys])


def _raise_if_folder(path: str) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "cannot write this file, as a folder has the same name", path)


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):  # A writer that takes no lock, such as zarr, has deleted it already.
        with_retries(partial(os.unlink, path))
