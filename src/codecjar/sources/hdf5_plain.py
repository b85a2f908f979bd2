"""Lists and reads the *plain* datasets of an HDF5 file quickly, through h5py's low-level interface.

A plain dataset holds ordinary numbers in the file itself, needs no plugin, and has a defined value in every
element. Nearly all datasets are plain. h5py's usual objects take several times as long to show that, which
matters in an archive of many small files.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from codecjar._libraries import import_library
from codecjar.sources.hdf5_objects import H5PY, translate_errors
from codecjar.sources.variables import check_nesting_depth
from codecjar.spec import Array
from codecjar.stores.location import join

if TYPE_CHECKING:
    from h5py.h5d import DatasetID
    from h5py.h5g import GroupID

BUILT_IN_FILTERS = {1, 2, 3}
"""The ids of deflate, shuffle and fletcher32. Any other filter may need a plugin."""


class NotPlain(Exception):
    """A file has more than groups and datasets: a link, a named type, or a name that isn't UTF-8."""


class Hdf5Object(NamedTuple):
    """A group or a dataset, with its path and the names of its attributes."""

    path: str
    id: GroupID | DatasetID
    attribute_names: list[str]


def iter_objects(group: GroupID, path: str = "") -> Iterator[Hdf5Object]:
    """Yield a group and all groups and datasets below it, or raise `NotPlain` on meeting anything else."""
    h5py = import_library(H5PY, "hdf5")
    check_nesting_depth(path)
    if h5py.h5o.get_info(group).rc > 1:  # A group with several names may contain itself.
        raise NotPlain
    yield _describe(path, group)
    names: list[bytes] = []
    group.links.iterate(names.append)
    for name in names:
        if group.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise NotPlain
        member, member_path = h5py.h5o.open(group, name), join(path, _decode(name))
        if isinstance(member, h5py.h5g.GroupID):
            yield from iter_objects(member, member_path)
        elif isinstance(member, h5py.h5d.DatasetID):
            yield _describe(member_path, member)
        else:
            raise NotPlain


def _describe(path: str, item: GroupID | DatasetID) -> Hdf5Object:
    names: list[bytes] = []
    import_library(H5PY, "hdf5").h5a.iterate(item, names.append)
    return Hdf5Object(path, item, list(map(_decode, names)))


def _decode(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise NotPlain from None


def is_plain(dataset: DatasetID) -> bool:
    """Say whether a dataset is certainly plain. If not, `hdf5_objects` can say what is wrong, if anything."""
    h5py = import_library(H5PY, "hdf5")
    type_id, properties = dataset.get_type(), dataset.get_create_plist()
    if type_id.get_class() not in (h5py.h5t.INTEGER, h5py.h5t.FLOAT) or dataset.shape is None:
        return False
    filter_ids = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
    is_prefilled = (
        properties.fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
        and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER
    )
    layout = properties.get_layout()
    return bool(
        any(map(type_id.equal, _standard_types(type_id.get_size())))
        and layout != h5py.h5d.VIRTUAL
        and not properties.get_external_count()
        and filter_ids <= BUILT_IN_FILTERS
        and (is_prefilled or (layout != h5py.h5d.CHUNKED and dataset.get_storage_size()))
    )


def _standard_types(size: int) -> Iterator[object]:
    """Yield HDF5's predefined types for integers and floats of this many bytes."""
    h5t = import_library(H5PY, "hdf5").h5t
    for byte_order in "LE", "BE":
        for kind in ("IEEE_F", "STD_I", "STD_U") if size >= 4 else ("STD_I", "STD_U"):
            if (type_id := getattr(h5t, f"{kind}{8 * size}{byte_order}", None)) is not None:
                yield type_id


def read_plain_dataset(file_path: str, name: str, dtype: np.dtype) -> Array:
    """Open a file, and return all the values of one plain dataset."""
    h5py = import_library(H5PY, "hdf5")
    with (
        translate_errors(f"{name} in {file_path}"),
        closing(h5py.h5f.open(os.fsencode(file_path), h5py.h5f.ACC_RDONLY)) as file,
        closing(h5py.h5d.open(file, name.encode())) as dataset,
    ):
        values = np.empty(dataset.shape, dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values
