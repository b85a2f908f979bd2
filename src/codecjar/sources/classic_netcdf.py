"""The size that a classic NetCDF file must have. netCDF itself reads zeros past the end of a cut file."""

import math
from typing import IO

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


def expected_file_size(path: str) -> int:
    """Return where the last value ends, by the header. Only call this for a file that netCDF can open."""
    with open(path, "rb") as file:
        header = _Header(file)
        records = header.count()
        lengths = []
        for _ in header.entries():
            header.skip(header.count())  # the dimension's name
            lengths.append(header.count())
        header.skip_attributes()
        ends, record_variables = [0], []
        for _ in header.entries():
            header.skip(header.count())  # the variable's name
            shape = [lengths[header.count()] for _ in range(header.count())]
            header.skip_attributes()
            nbytes = _TYPE_SIZES[header.integer(4)] * math.prod(filter(None, shape))
            header.count()  # its padded size, which overflows for large variables
            start = header.offset()
            if shape and shape[0] == 0:  # the record dimension is stored with the length 0
                record_variables.append((start, nbytes))
            else:
                ends.append(start + nbytes)

    # A record holds one step of each record variable. They are padded, unless there is only one.
    sizes = [nbytes for _, nbytes in record_variables]
    record_size = sum(sizes if len(sizes) == 1 else map(_padded, sizes))
    if 0 < records != header.unknown_count:
        ends += [start + (records - 1) * record_size + nbytes for start, nbytes in record_variables]
    return max(ends)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 4


class _Header:
    """Reads the big-endian fields of a header of version 1, 2 or 5."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, version = file, file.read(4)[3]
        self._count_size, self._offset_size = 8 if version == 5 else 4, 4 if version == 1 else 8
        self.unknown_count = 256**self._count_size - 1

    def integer(self, size: int) -> int:
        if len(data := self._file.read(size)) < size:
            raise EOFError
        return int.from_bytes(data, "big")

    def count(self) -> int:
        return self.integer(self._count_size)

    def offset(self) -> int:
        return self.integer(self._offset_size)

    def entries(self) -> range:
        self.integer(4)  # a tag that says which list this is
        return range(self.count())

    def skip(self, nbytes: int) -> None:
        self._file.seek(_padded(nbytes), 1)

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self.skip(self.count())
            self.skip(_TYPE_SIZES[self.integer(4)] * self.count())
