"""The reader for NumPy's files: `.npy` holds one array, and `.npz` is a zip archive of `.npy` files."""

import math
import os
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO

import numpy as np
from numpy.lib import format as npy

from codecjar._backports import interrupt_safe
from codecjar.errors import CorruptDataError
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
    contiguous_chunk_shape,
)
from codecjar.sources.virtual_store import parent_groups
from codecjar.spec import Array

MAGIC = b"\x93NUMPY"
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError


def read_npy(path: str) -> SourceContents:
    """Describe a `.npy` file as a source with one variable."""
    storage = SourceStorage("NumPy", nbytes=os.path.getsize(path), has_attributes=False)
    with open(path, "rb") as file:
        return SourceContents(
            {"": _describe_variable(file, os.path.getsize(path), lambda: path, storage, path)}
        )


def read_npz(path: str) -> SourceContents:
    """Describe a `.npz` file as a group. A member is unpacked to a temporary file when it is first read."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise CorruptDataError(f"{path} is not a complete .npz file: {error}") from error
    folder = tempfile.TemporaryDirectory(prefix="codecjar-")
    lock = interrupt_safe(threading.Lock())
    unpacked: set[int] = set()

    def unpack(number: int) -> str:
        """Return the path of an unpacked copy of the member with this index."""
        member = archive.infolist()[number]
        copy = os.path.join(folder.name, f"{number}.npy")
        with lock:
            if number not in unpacked:
                try:
                    with archive.open(member) as source, open(copy, "wb") as target:
                        shutil.copyfileobj(source, target)
                except _ZIP_ERRORS as error:
                    raise CorruptDataError(f"{member.filename} in {path} is damaged: {error}") from error
                unpacked.add(number)
        return copy

    def close() -> None:
        archive.close()
        folder.cleanup()

    contents = SourceContents(groups={"": {}}, close=close)
    names = {member.filename.removesuffix(".npy").strip("/") for member in archive.infolist()}
    for number, member in enumerate(archive.infolist()):
        name = member.filename.removesuffix(".npy").strip("/")
        description = f"{member.filename} in {path}"
        if member.is_dir():
            names.discard(name)
            continue
        if not member.filename.endswith(".npy"):
            contents.notes.append(
                SourceWarning(name, "this member of the archive is not an array, and is left out")
            )
            continue
        codecs = () if member.compress_type == zipfile.ZIP_STORED else ("deflate",)
        storage = SourceStorage("NumPy", codecs, member.compress_size, checksum=True, has_attributes=False)
        try:
            with archive.open(member) as file:
                variable = _describe_variable(
                    file, member.file_size, partial(unpack, number), storage, description
                )
        except (*_ZIP_ERRORS, CorruptDataError) as error:
            close()
            raise CorruptDataError(f"{description} is damaged: {error}") from error
        # In zarr, an array can be neither the root of this group nor a member of another array.
        if not name or any(parent in names for parent in parent_groups(name)):
            variable = UnreadableVariable(f"zarr cannot have an array called {name!r} here", variable.shape)
            name = member.filename.replace("/", "%2F")
        contents.variables[name] = variable
        contents.groups.update({parent: {} for parent in parent_groups(name)})
    return contents


def is_npz(path: str) -> bool:
    """Say whether a file that begins like a zip archive is NumPy's."""
    if path.lower().endswith(".npz"):
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _describe_variable(
    file: IO[bytes], size: int, get_local_path: Callable[[], str], storage: SourceStorage, description: str
) -> SourceVariable | UnreadableVariable:
    """Describe an array from the header of its `.npy` file.

    Args:
        file: The open file or archive member, positioned at its start.
        size: The length of that file in bytes, uncompressed.
        get_local_path: Returns the path of an uncompressed copy of the file, which can be memory-mapped.
        storage: How the array is stored.
        description: What to call the file in messages.
    """
    try:
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except ValueError as error:
        raise CorruptDataError(f"{description} is not a complete .npy file: {error}") from error
    if dtype.hasobject:
        return UnreadableVariable(
            "it holds pickled Python objects, and loading those could run any code", shape
        )
    if size < file.tell() + math.prod(shape) * dtype.itemsize:
        raise CorruptDataError(f"{description} is cut short: it is too small for an array of shape {shape}")
    if version > (2, 0):
        # Version 3 has field names in UTF-8, and NumPy has no public function that reads only such a header.
        dtype = npy.open_memmap(get_local_path(), mode="r").dtype

    def read(region: Region) -> Array:
        # Map the file anew for each read, since what has been read through a mapping counts as memory in use.
        return np.array(npy.open_memmap(get_local_path(), mode="r")[region])

    # In Fortran order the first axes are the contiguous ones, so the default chunks would be slow to read.
    chunks = contiguous_chunk_shape(shape[::-1], dtype.itemsize)[::-1] if is_fortran else None
    return SourceVariable(shape, dtype, read, storage, chunks=chunks)
