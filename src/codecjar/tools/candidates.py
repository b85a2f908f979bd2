"""The pipelines that `suggest` tries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from codecjar.codecs.blocks import Blosc
from codecjar.codecs.casting import PackBits
from codecjar.codecs.delta import Delta
from codecjar.codecs.guards import integer_range
from codecjar.codecs.pcodec import PCodec
from codecjar.codecs.rounding import BitRound, Quantize
from codecjar.codecs.scaling import FixedScaleOffset
from codecjar.codecs.shuffle import Shuffle
from codecjar.codecs.streams import BZ2, LZMA
from codecjar.codecs.zfp import ZFPY
from codecjar.codecs.zstd import Zstd


@dataclass(frozen=True)
class Range:
    """The least and greatest finite values of a whole array, zero included, and whether all are finite."""

    low: float
    high: float
    finite: bool


def lossless(dtype: np.dtype[Any]) -> Iterator[list[Any]]:
    """Yield codecs that are exact for every value of the dtype, not just for a sample."""
    yield from ([Zstd(3)], [Zstd(15)], [Blosc("lz4")], [BZ2(9)])
    if dtype.kind == "b":
        yield [PackBits(), Zstd(9)]
    if dtype.hasobject:
        return
    yield [Blosc("zstd", shuffle="bitshuffle")]
    if dtype.itemsize > 1:
        yield from (
            [Blosc("zstd")],
            [Shuffle(), Zstd(1)],
            [Shuffle(), Zstd(9)],
            [Shuffle(), LZMA(preset=2)],
            [PCodec()],
        )
    if dtype.kind in "iu":
        yield from ([Delta(), Shuffle(), Zstd(level)] for level in (1, 9))


def lossy(dtype: np.dtype[Any], max_error: float, values: Range) -> Iterator[list[Any]]:
    """Yield codecs whose bound, over that range of values, is within `max_error`."""
    largest = max(-values.low, values.high)
    filters: list[Any] = []
    if dtype.kind == "f":
        yield [ZFPY(tolerance=max_error)]
        # Quantize's grid is the first power of two that is finer than its digits.
        digits = next(
            (d for d in range(-300, 301) if 0.5 ** (math.ceil(d * math.log2(10)) + 1) <= max_error), None
        )
        filters += [] if digits is None else [Quantize(digits)]
        keepbits = max(0, math.frexp(largest)[1] - 1 - math.frexp(max_error)[1])
        filters += (
            [BitRound(keepbits + (2.0 ** (math.frexp(largest)[1] - keepbits - 2) > max_error))]
            if keepbits < 52
            else []
        )
    for codec in filters:
        yield from ([codec, Shuffle(), Zstd(5)], [codec, PCodec()])
    half_step = max_error - (2 * float(np.finfo(dtype).eps) * largest if dtype.kind == "f" else 1)
    if (
        values.finite
        and max_error / 2 <= half_step < 1e300
        and half_step > 1e-300
        and (dtype.kind == "f" or half_step >= 1)
    ):
        unit = 10.0 ** (math.floor(math.log10(0.5 / half_step)) - 2)
        scale = float(f"{math.ceil(0.5 / half_step / unit) * unit:.4g}")
        # With no offset, zarr's default fill value of zero is in range.
        for astype in "u2", "i2", "i4", "i8":
            low, high = integer_range(np.dtype(astype))
            if low <= values.low * scale and values.high * scale < high:
                packing = FixedScaleOffset(0, scale, astype=astype)
                yield from ([packing, Delta(astype), Shuffle(int(astype[1])), Zstd(5)], [packing, PCodec()])
                break
