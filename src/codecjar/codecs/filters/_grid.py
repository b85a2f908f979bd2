"""Recovers the scale and the offset of floats that were unpacked from integers, from their values alone.

Such floats are `code * step + offset`, rounded, so they lie on an evenly spaced *grid*. To store the codes
instead, a decoder must repeat that rounding to the last bit. The functions here only make good guesses: the
caller must check each guess against every value.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from codecjar.spec import Array

MAX_GRID_POINTS = 1 << 16
"""Only data that was packed into at most 16 bits is recognised."""
_MIN_GRID_POINTS = 8
_NOISE_ULPS = 4
"""How far rounding may move a value from the grid, in units in the last place (ULPs) of the largest value."""
_SEARCH_ROUNDS = 64
_COMPARISONS_PER_ROUND = 1 << 17


class Grid(NamedTuple):
    """Floats that are evenly spaced, apart from rounding and from points that do not occur.

    Attributes:
        values: The floats, in ascending order and in their own dtype.
        indices: How many steps each value is above the first, as float64.
        step: The approximate distance between neighbouring points.
    """

    values: Array
    indices: Array
    step: float


@np.errstate(all="ignore")
def find_grid(distinct: Array) -> Grid | None:
    """Return the grid on which some distinct floats lie, or `None` if there is none.

    The grid leaves out the values that often stand for missing data: NaN, infinities, zero, and up to two
    outliers at each end, such as -999 or 1e20.
    """
    values = np.sort(distinct[np.isfinite(distinct) & (distinct != 0)])
    if len(values) < _MIN_GRID_POINTS:
        return None
    low, high = values[2], values[-3]
    values = values[(low - (high - low) <= values) & (values <= high + (high - low))]
    distances = values.astype(np.float64) - float(values[0])
    gaps = np.diff(distances)
    noise = _NOISE_ULPS * float(np.spacing(np.abs(values).max()))
    # If few points occur, even the smallest gap may span several steps. Gaps then differ by single steps.
    differences = np.diff(np.sort(gaps))
    fewest_steps = np.rint(gaps.min() / differences.min(where=differences > noise, initial=gaps.min()))
    step = gaps.min() / fewest_steps
    if not (max(noise, 1e-30) < step < 1e30 and distances[-1] < 2 * MAX_GRID_POINTS * step):
        return None
    # The smallest gap is too inexact to count the steps in a wide gap, so refine it on ever wider gaps.
    for max_steps in fewest_steps * 4 ** np.arange(9):
        counts = np.rint(gaps / step)
        is_narrow = counts <= max_steps
        step = gaps.sum(where=is_narrow) / counts.sum(where=is_narrow)
    indices = np.concatenate([[0], np.cumsum(counts)])
    step = distances[-1] / indices[-1]
    if indices[-1] < MAX_GRID_POINTS and np.abs(distances - indices * step).max() <= min(noise, step / 4):
        return Grid(values, indices, float(step))
    return None


def fit_in_float64(grid: Grid) -> tuple[float, float] | None:
    """Return a step and an offset that give a float32 grid, if they are applied in float64 and rounded once.

    The line must pass through the interval of numbers that round to each value. A least-squares fit would
    miss some of the intervals, so this finds the slope by bisection. The result is `None` if no line fits.
    """
    values = grid.values.astype(np.float64)
    floors = (values + np.nextafter(grid.values, -np.inf)) / 2
    ceilings = (values + np.nextafter(grid.values, np.inf)) / 2
    codes = grid.indices - (grid.indices[-1] + 1) // 2  # Centred codes fit int16.
    uncertainty = 2 * (ceilings - floors).max() / grid.indices[-1]
    lowest, highest = grid.step - uncertainty, grid.step + uncertainty
    for _ in range(32):
        step = (lowest + highest) / 2
        least_offsets, greatest_offsets = floors - codes * step, ceilings - codes * step
        from_below, from_above = least_offsets.argmax(), greatest_offsets.argmin()
        if least_offsets[from_below] < greatest_offsets[from_above]:
            return float(step), float(least_offsets[from_below] + greatest_offsets[from_above]) / 2
        if from_below > from_above:  # The line is too low on the right, or too high on the left.
            lowest = step
        else:
            highest = step
    return None


@np.errstate(all="ignore")
def fit_in_own_dtype(grid: Grid) -> tuple[float, float] | None:
    """Return a step and an offset for which `code * step + offset` gives the grid, in the grid's own dtype.

    The product is rounded before the offset is added, so it matters which point had the code zero. This tries
    every point that may have had it, with the few steps that are nearest to a least-squares fit.
    """
    dtype = grid.values.dtype
    values = grid.values.astype(np.float64)
    # The fit must be finer than the last bit of a float64. So count from the value nearest to zero, and split
    # the step into a coarse part, whose products with the codes are exact, and a small remainder.
    anchor = np.abs(values).argmin()
    indices = grid.indices - grid.indices[anchor]
    mantissa, exponent = math.frexp(grid.step)
    coarse_step = math.ldexp(round(mantissa * 2**32), exponent - 32)
    residuals = (values - indices * coarse_step) - values[anchor]
    centred = indices - indices.mean()
    fitted_step = dtype.type(coarse_step + (centred * residuals).sum() / (centred * centred).sum())

    origins = np.arange(indices[-1] - MAX_GRID_POINTS + 1, indices[0] + MAX_GRID_POINTS)
    coarse_offsets, rounding_errors = _two_sum(values[anchor], origins * coarse_step)
    # If the offset is small, only the values near zero show its last bits, so they need more weight.
    for weights in None, (values[anchor] / values) ** 2:
        for ulps in 0, 1, -1:
            step = fitted_step + ulps * np.spacing(fitted_step)
            remainder = float(step) - coarse_step
            intercept = np.average(residuals - indices * remainder, weights=weights)
            offsets = coarse_offsets + (rounding_errors + origins * remainder + intercept)
            offsets[np.abs(offsets) < _NOISE_ULPS * np.spacing(np.abs(grid.values).max())] = 0
            offset = _find_offset(grid.values, indices, step, origins, offsets.astype(dtype))
            if offset is not None:
                return float(step), offset
    return None


def _two_sum(first: float, second: Array) -> tuple[Array, Array]:
    """Return the rounded sums, and exactly what rounding took from each. This is Knuth's TwoSum."""
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)


def _find_offset(
    values: Array, indices: Array, step: np.floating, origins: Array, offsets: Array
) -> float | None:
    """Return one of `offsets` that gives the values, or `None`. `origins` holds the index of each offset.

    Each round drops the offsets that fail on a few more values. Most fail at once, so this is quick.
    """
    untested = np.random.default_rng(0).permutation(len(values))
    indices, origins = indices.astype(values.dtype), origins.astype(values.dtype)
    for _ in range(_SEARCH_ROUNDS):
        batch, untested = np.split(untested, [max(1, _COMPARISONS_PER_ROUND // len(origins))])
        unpacked = (indices[batch, None] - origins) * step + offsets
        fits = (unpacked == values[batch, None]).all(axis=0)
        origins, offsets = origins[fits], offsets[fits]
        if not len(origins):
            return None
        if not len(untested):
            break
    return float(offsets[np.abs(origins - (indices[0] + indices[-1]) / 2).argmin()])


def divisors_for(step: float) -> Iterator[tuple[float, ...]]:
    """Yield float64 numbers such that dividing a code by each in turn may give exactly `code * step`.

    Decoders divide by a scale, and `1 / step` is often too inexact. But for a well-chosen integer `k`, the
    float `k / step` has almost no rounding error, and dividing by `1 / k` first gives exactly `code * k`.
    There is no such `k` for a float64 step like 0.01, which is nearly but not quite a simple fraction.
    """
    from fractions import Fraction  # Importing codecjar must not load it, as it is rarely needed.

    yield (1 / step,)
    mantissa = Fraction(math.frexp(step)[0])
    # Continued fractions give the best `k` of each size. A code times `k` must fit the 53 bits of a float64.
    fractions = ((2 ** (52 - bits) / mantissa).limit_denominator(2**bits) for bits in range(16, 37))
    for k in sorted({fraction.denominator for fraction in fractions}):
        yield 1 / k, k / step
