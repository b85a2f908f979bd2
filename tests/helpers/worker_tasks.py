"""Functions that tests send to workers, which must be able to import them."""

import os
from multiprocessing.shared_memory import SharedMemory

from zarr.storage import ZipStore


def open_logged(path, *, log):
    """Open a zip file, and note in `log` which process opens and closes it."""

    def note(event):
        with open(log, "a") as file:
            print(event, os.getpid(), file=file)

    class Logged(ZipStore):
        def close(self):
            note("close")
            super().close()

    note("open")
    return Logged(path)


def read_row(array, row):
    return array[row]


def append_double(serde, name, offset):
    """Read the message at `offset` in shared memory, and append one with its values doubled."""
    memory = SharedMemory(name)
    array, end = serde.retrieve(memory.buf, offset)
    serde.append(memory.buf, end, 2 * array)
    memory.close()


def write_rows(array, rows):
    for row in rows:
        for value in row + 1, 0, row + 1:  # the zero may delete the chunk
            array[row] = value


def append_runs(array, values):
    """Append each value three times over, and return where each run ended."""
    return {value: array.append([value] * 3)[0] for value in values}
