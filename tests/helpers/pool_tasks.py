"""What the tests of shared memory run in workers. It imports little, so that workers start quickly."""

import os
import pickle
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np


class Holder:
    """Pickles its data as a `PickleBuffer`, and keeps whichever buffer unpickling gives it."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Holder, (pickle.PickleBuffer(self.data),)


def echo(value):
    return value


def describe(array):
    return type(array).__name__, array.flags.writeable, float(np.asarray(array).sum())


def add_one_in_place(array):
    array += 1
    return array


def fail(array):
    raise KeyError(len(array))


def die(array):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(path, array):
    """Block the worker until `path` exists, then return `array`."""
    while not os.path.exists(path):
        time.sleep(0.01)
    return array


def share_here(length):
    """Return a view of a shared array that the worker itself owns."""
    import codecjar as cj

    return cj.share(np.arange(length))[1:]


def segments_of(process="self"):
    """Return the names of the segments that a process has open or mapped."""
    text = Path(f"/proc/{process}/maps").read_text()
    for entry in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            text += f"{os.readlink(entry)}\n"
    return set(re.findall(r"codecjar-[0-9a-f]{24}", text))


def eventually(condition):
    """Poll `condition` for up to 30 seconds, and return its last result."""
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
