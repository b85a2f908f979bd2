"""`check_codec` must fail codecs that break the contract."""

import os

import numpy as np
import pytest

import codecjar as cj
from codecjar.testing import check_codec


class Forgets(cj.ArrayArrayCodec, codec_name="tests.forgets"):
    """Rounds to whole numbers without declaring an error bound."""

    def encode_chunk(self, data, spec):
        return np.round(data)

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data


class Scribbles(Forgets, codec_name="tests.scribbles"):
    """Modifies its input in place."""

    def encode_chunk(self, data, spec):
        data += 1
        return data


class Salts(cj.BytesBytesCodec, codec_name="tests.salts"):
    """Prepends random bytes, so that equal inputs give different outputs."""

    def encode_chunk(self, data, spec):
        return os.urandom(8) + data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data[8:]


class AssumesCOrder(Forgets, codec_name="tests.assumes"):
    """Flattens in memory order, which scrambles an array in Fortran order."""

    def encode_chunk(self, data, spec):
        return data.ravel("K")


class HoldsAnObject(Forgets, codec_name="tests.holds"):
    """Has a field whose value may not compare equal to its own copy."""

    thing: object = None


@pytest.mark.parametrize(
    ("codec", "problem"),
    [
        (Forgets(), "changes values"),
        (Scribbles(), "modifies its input"),
        (Salts(), "different bytes"),
        (AssumesCOrder(), "changes values"),
        (HoldsAnObject(object()), "another value after pickle"),
    ],
)
def test_a_broken_codec_fails(codec, problem):
    with pytest.raises(AssertionError, match=problem):
        check_codec(codec, np.arange(12).reshape(3, 4) / 3)


def test_a_lossy_codec_is_held_to_its_bound():
    check_codec(Forgets(), np.arange(12) / 3, max_error=0.5)
    with pytest.raises(AssertionError, match=r"more than 0\.1"):
        check_codec(Forgets(), np.arange(12) / 3, max_error=0.1)


@pytest.mark.parametrize(
    "array", [np.arange(4, dtype=">i4"), np.array([(1, np.nan)], "i1,f8"), np.array(["a"], "T")]
)
def test_a_valid_codec_passes_on_any_dtype(array):
    check_codec(cj.Zlib(), array)


class Overpromises(Forgets, codec_name="tests.overpromises"):
    """Declares `bound` as its error bound, although rounding errs by up to 0.5."""

    bound: float = 0.1

    def error_bound(self, data, spec):
        return np.full(data.shape[-1:], self.bound)


def test_both_the_declared_bound_and_max_error_are_enforced():
    values = np.arange(12).reshape(3, 4) / 3
    check_codec(Overpromises(0.5), values)
    for codec, max_error in (Overpromises(), None), (Overpromises(), 9), (Overpromises(0.5), 0.1):
        with pytest.raises(AssertionError, match=r"more than 0\.1"):
            check_codec(codec, values, max_error=max_error)


def test_built_in_codecs_are_held_to_their_bounds(monkeypatch):
    values = np.arange(12) / 3
    check_codec(cj.BitRound(3), values)
    encode_chunk = cj.BitRound.encode_chunk
    monkeypatch.setattr(cj.BitRound, "encode_chunk", lambda self, *rest: encode_chunk(cj.BitRound(1), *rest))
    with pytest.raises(AssertionError, match="more than"):
        check_codec(cj.BitRound(3), values)
