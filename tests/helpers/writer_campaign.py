"""Writers, appenders and readers on shared chunks and shards, under random interrupts, kills and forks.

    PYTHONPATH=tests python -m helpers.writer_campaign SECONDS [SEED]

This prints its counts. It fails if a write that returned is lost, a reader sees what nobody wrote, a
descriptor outlives a call that wasn't interrupted, a child holds its parent's lock, or a worker waits for
ever. It needs Linux.
"""

import faulthandler
import fcntl
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import codecjar as cj

ROLES = ["write", "write", "write", "append", "append", "read"]
LAYOUTS = {"chunks": {"chunks": (3, 16)}, "shards": {"chunks": (1, 8), "shards": (3, 32)}}
WIDTH = 40
"""The writers have a row each of this many elements, and the appenders add columns beside them."""


def is_free(path):
    """Return whether nobody holds a lock on the file."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


class Log:
    """What has begun and what has returned, in a file that all processes append to."""

    def __init__(self, folder):
        self._writer = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._reader = os.open(folder / "log", os.O_RDONLY)
        self._position = 0
        self.counts = Counter()
        self.begun = Counter()
        self.returned = Counter()
        self.appends = []

    def add(self, *words):
        os.write(self._writer, " ".join(map(str, words)).encode() + b"\n")

    def catch_up(self):
        """Read the complete lines that were added since the last call."""
        text = os.pread(self._reader, max(os.fstat(self._reader).st_size - self._position, 0), self._position)
        text = text[: text.rfind(b"\n") + 1]
        self._position += len(text)
        for kind, *words in map(str.split, text.decode().splitlines()):
            self.counts[kind] += 1
            if kind == "appends":
                self.appends.append((words[0], *map(int, words[1:])))
            elif kind == "begun":
                self.begun[words[0], int(words[1])] = int(words[2])
            elif kind == "writes":
                self.returned[words[0], int(words[1])] = int(words[2])


def check_rows(log, name, array):
    """Check that each element lies between its writer's last completed value and last started value."""
    log.catch_up()
    lowest = [log.returned[name, row] for row in range(3)]
    values = array[:, :WIDTH]
    log.catch_up()
    for row, elements in enumerate(values):
        assert lowest[row] <= elements.min() <= elements.max() <= log.begun[name, row], (
            name,
            row,
            lowest,
            elements,
        )


def check_appends(log, name, array):
    """Check that every completed append is still where it was reported to be."""
    values = array[...]
    for appended_to, value, width, end in log.appends:
        if appended_to == name:
            assert values[:, end - width : end].tolist() == [[value] * width] * 3, (name, value, end)


class Worker:
    """Runs in a process of its own. Its handles keep the shape that the arrays had at the start."""

    def __init__(self, number, arrays, log, folder, seed):
        self.number = number
        self.arrays = arrays
        self.log = log
        self.folder = folder
        self.rng = random.Random(seed)
        self.is_armed = False
        self.caught_interrupts = []

    def run(self):
        signal.signal(signal.SIGINT, self.interrupt)
        threading.Thread(target=self.fork_on_request, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        while not (self.folder / "stop").exists():
            descriptors = len(os.listdir("/dev/fd"))
            interrupts = len(self.caught_interrupts)
            signal.alarm(60)  # which kills a worker that waits for ever
            name = self.rng.choice(list(self.arrays))
            getattr(self, ROLES[self.number])(name, self.arrays[name])
            assert len(os.listdir("/dev/fd")) - descriptors <= len(self.caught_interrupts) - interrupts

    def interrupt(self, *details):
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt

    def attempt(self, function, *args):
        """Return a list with the function's result, or an empty one if it was interrupted."""
        try:
            self.is_armed = True
            result = [function(*args)]
            self.is_armed = False
        except KeyboardInterrupt as interrupt:
            self.caught_interrupts.append(interrupt)  # keep its frames alive, as a notebook does
            self.log.add("interrupts")
            return []
        return result

    def fork_on_request(self):
        while signal.sigwait([signal.SIGUSR1]):
            if os.fork() == 0:
                in_child(self.as_child)
            self.log.add("forks")

    def as_child(self):
        """In a forked child, perhaps append with the inherited handle, then check that no lock is held."""
        signal.alarm(60)
        if self.rng.random() < 0.5:
            self.log.add("children")
            self.arrays["chunks"].append(np.full((3, 1), -1), 1)
            self.log.add("children-done")
        signal.alarm(0)
        for _ in range(20):
            for name in os.listdir("/proc/self/fdinfo"):
                with suppress(FileNotFoundError):  # the listing's own descriptor
                    assert "FLOCK" not in Path("/proc/self/fdinfo", name).read_text()
            time.sleep(0.1)

    def write(self, name, array):
        check_rows(self.log, name, array)
        value = self.log.begun[name, self.number] + 1
        self.log.add("begun", name, self.number, value)
        if self.attempt(array.__setitem__, (self.number, slice(WIDTH)), value):
            self.log.add("writes", name, self.number, value)

    def append(self, name, array):
        value = self.rng.randrange(1, 1 << 30)
        width = self.rng.randrange(1, 6)
        for shape in self.attempt(array.append, np.full((3, width), value), 1):
            self.log.add("appends", name, value, width, shape[1])

    def read(self, name, array):
        self.attempt(array.__getitem__, ...)
        check_rows(self.log, name, array)
        self.log.add("reads")


def in_child(function):
    """Run a function in a forked child, log any failure, and exit without returning."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        Log(FOLDER).add("failures")
    os._exit(0)


def campaign(seconds, rng):
    log = Log(FOLDER)
    workers = {}
    arrays = {
        name: cj.create_array(FOLDER / "arrays" / name, shape=(3, WIDTH), dtype="i4", **layout)
        for name, layout in LAYOUTS.items()
    }

    def start(number):
        worker = Worker(number, arrays, log, FOLDER, rng.random())
        pid = os.fork()
        if pid == 0:
            in_child(worker.run)
        workers[number] = pid

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
    # Every descendant inherits the writing end, so a read returns only when all of them have exited.
    pipe_reader, pipe_writer = os.pipe()
    for number in range(len(ROLES)):
        start(number)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(rng.uniform(0, 0.01))
        number = rng.randrange(len(ROLES))
        (sent,) = rng.choices([signal.SIGINT, signal.SIGUSR1, signal.SIGKILL], [94, 3, 3])
        os.kill(workers[number], sent)
        if sent == signal.SIGKILL:
            assert os.waitpid(workers[number], 0)[1] in (signal.SIGKILL, 0)
            log.add("kills")
            log.catch_up()
            start(number)
    (FOLDER / "stop").touch()
    assert [os.waitpid(worker, 0)[1] for worker in workers.values()] == [0] * len(ROLES)
    os.close(pipe_writer)
    os.read(pipe_reader, 1)
    for name in arrays:
        check_rows(log, name, array := cj.open_array(FOLDER / "arrays" / name))
        check_appends(log, name, array)
    counts = log.counts
    assert not counts["failures"]
    assert counts["children"] == counts["children-done"]
    return {kind: counts[kind] for kind in ("writes", "appends", "reads", "interrupts", "kills", "forks")}


if __name__ == "__main__":
    faulthandler.register(signal.SIGALRM, chain=True)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    with tempfile.TemporaryDirectory() as temporary:
        FOLDER = Path(temporary).resolve()
        print(campaign(float(sys.argv[1]), random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)))
