"""Compute from its header the size that a classic (NetCDF-3) file must have.

The netCDF library returns zeros past the end of a truncated file, so only the size reveals the damage.
The header holds the number of records, then lists of the dimensions, the global attributes and the variables.
A *record variable* is one whose first dimension is the unlimited one.
"""

import math
import os
from typing import IO

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
"""The size in bytes of each `nc_type`, from NC_BYTE (1) to NC_UINT64 (11)."""


def expected_file_size(path: str) -> int:
    """Return the offset at which the last value ends. Call this only for a file that netCDF can open.

    Raises:
        EOFError: The file ends within its header.
    """
    with open(path, "rb") as file:
        header = _Header(file)
        record_count = header.read_count()
        dimension_lengths = []
        for _ in header.begin_list():
            header.skip(header.read_count())  # the dimension's name
            dimension_lengths.append(header.read_count())
        header.skip_attributes()
        ends = [0]
        record_variables = []  # the offset and size of each one's part of the first record
        for _ in header.begin_list():
            header.skip(header.read_count())  # the variable's name
            shape = [dimension_lengths[header.read_count()] for _ in range(header.read_count())]
            header.skip_attributes()
            # The size of the whole variable, or of one record: `filter` drops the record dimension's 0.
            nbytes = _TYPE_SIZES[header.read_integer(4)] * math.prod(filter(None, shape))
            header.read_count()  # skip the stored size, which overflows for large variables
            start = header.read_offset()
            if shape and shape[0] == 0:  # the record dimension is stored with the length 0
                record_variables.append((start, nbytes))
            else:
                ends.append(start + nbytes)

    # A record holds one step of each record variable. Each is padded, unless there is only one variable.
    sizes = [nbytes for _, nbytes in record_variables]
    record_size = sum(sizes if len(sizes) == 1 else map(_padded, sizes))
    if record_count not in (0, header.unknown_count):
        ends += [start + (record_count - 1) * record_size + nbytes for start, nbytes in record_variables]
    return max(ends)


def _padded(nbytes: int) -> int:
    """Round a size up to a multiple of 4 bytes, as the format aligns its fields."""
    return nbytes + -nbytes % 4


class _Header:
    """Reads the big-endian fields of a header of version 1, 2 or 5."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        version = file.read(4)[3]  # the byte after "CDF"
        self._count_size = 8 if version == 5 else 4
        self._offset_size = 4 if version == 1 else 8
        self.unknown_count = 256**self._count_size - 1
        """The record count of a file that was streamed, whose writer could not know the true count."""

    def read_integer(self, size: int) -> int:
        if len(data := self._file.read(size)) < size:
            raise EOFError
        return int.from_bytes(data, "big")

    def read_count(self) -> int:
        return self.read_integer(self._count_size)

    def read_offset(self) -> int:
        return self.read_integer(self._offset_size)

    def begin_list(self) -> range:
        """Read the start of a list, and return a range with one item for each entry that follows."""
        self.read_integer(4)  # a tag that says which list this is
        return range(self.read_count())

    def skip(self, nbytes: int) -> None:
        self._file.seek(_padded(nbytes), os.SEEK_CUR)

    def skip_attributes(self) -> None:
        for _ in self.begin_list():
            self.skip(self.read_count())  # the attribute's name
            self.skip(_TYPE_SIZES[self.read_integer(4)] * self.read_count())  # its values
