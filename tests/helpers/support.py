"""Sample codecs, sample data and small utilities for all the tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numcodecs
import numpy as np
import pytest

import codecjar as cj
from codecjar.core.registry import built_in_classes
from codecjar.core.traits import Goal

HELPERS = Path(__file__).parent
ROOT = HELPERS.parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data folder is absent")
needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs os.memfd_create")
needs_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")

REQUIRED_ARGUMENTS = {
    "astype": {"encode_dtype": "f4"},
    "bitround": {"keepbits": 9},
    "cast_value": {"data_type": "float32"},
    "fixedscaleoffset": {"offset": 0, "scale": 4, "astype": "i2"},
    "quantize": {"digits": 2},
    "reshape": {"shape": [-1]},
    "round": {"max_error": 0.1},
    "scale_offset": {"offset": 0, "scale": 4},
    "sperr": {"max_error": 1e-9},
}


def example_of(cls):
    """Return an instance of a codec class.

    If it needs arguments that `REQUIRED_ARGUMENTS` lacks, use the first candidate that it proposes to
    `suggest`.
    """
    try:
        return cls(**REQUIRED_ARGUMENTS.get(cls.codec_name, {}))
    except TypeError:
        return next(iter(cls.propose(Goal(cj.ArraySpec((12, 20), "f8"), max_error=0.01, high=25))))


CODECS = list(map(example_of, built_in_classes().values()))
"""One of each registered codec, so that a new one is tested by being defined."""

NUMCODECS = [codec for codec in CODECS if hasattr(numcodecs, type(codec).__name__)]
"""The codecs that numcodecs also has, and which zarr can therefore read without codecjar."""


def name_of(value):
    """Return a pytest id for a codec, or `None` to get pytest's default."""
    return type(value).__name__ if isinstance(value, cj.Codec) else None


def sample_for(codec, shape=(12, 20)):
    """Return values that every codec in `CODECS` keeps exactly."""
    ramp = (np.arange(int(np.prod(shape))).reshape(shape) * 7 % 97 + 1) / 4
    if isinstance(codec, cj.JpegXL):
        return np.asarray(ramp * 999, "u2")
    if isinstance(codec, cj.SPERR):
        return np.asarray(ramp, "f4")
    return np.asarray(ramp > 9 if isinstance(codec, cj.PackBits) else ramp)


def field(shape, dtype="f4", seed=0):
    """Return smooth data with some noise, like a temperature field."""
    rng = np.random.default_rng(seed)
    walk = np.cumsum(rng.normal(0, 0.05, int(np.prod(shape))))
    return (280 + 10 * np.sin(walk)).reshape(shape).astype(dtype)


def with_checksum_if_needed(*codecs):
    """Append CRC32C after a final SPERR, whose decoder cannot detect damage by itself."""
    return [*codecs, cj.CRC32C()] if codecs and isinstance(codecs[-1], cj.SPERR) else list(codecs)


def zarr_arguments(*codecs):
    """Sort codecs into the arguments of `zarr.create_array`, with a checksum where one is needed."""
    codecs = with_checksum_if_needed(*codecs)
    return {
        "filters": [codec for codec in codecs if isinstance(codec, cj.ArrayArrayCodec)],
        "serializer": next((codec for codec in codecs if isinstance(codec, cj.ArrayBytesCodec)), "auto"),
        "compressors": [codec for codec in codecs if isinstance(codec, cj.BytesBytesCodec)],
    }


def round_trip(codecs, array, fill_value=None):
    pipeline = cj.Pipeline(codecs)
    spec = cj.ArraySpec(array.shape, array.dtype, fill_value)
    return pipeline.decode(pipeline.encode(array, spec), spec)


def child_environment():
    """Return the environment for an interpreter that imports these helpers, and the codecjar under test."""
    folders = [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def run_python(source, *args, python=sys.executable, cwd=None):
    """Run source text or a script in a new interpreter, and return what it printed."""
    program = [str(source)] if isinstance(source, Path) else ["-c", textwrap.dedent(source)]
    result = subprocess.run(
        [python, *program, *map(str, args)],
        capture_output=True,
        text=True,
        env=child_environment(),
        cwd=cwd,
        timeout=240,
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result.stdout


WITHOUT_CODECJAR = """
import importlib.metadata as metadata, sys
sys.modules["codecjar"] = None
others = metadata.EntryPoints(entry for d in metadata.distributions() for entry in d.entry_points
                              if entry.module != "codecjar")
metadata.entry_points = lambda **selection: others.select(**selection)
"""
"""Source that makes an interpreter behave as if codecjar were not installed."""


def bytes_of(store):
    """Return what a store that is a dict holds, by key."""
    return {key: value.to_bytes() for key, value in store.items()}


def contents(folder):
    """Return every file under a folder, by its relative path."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
