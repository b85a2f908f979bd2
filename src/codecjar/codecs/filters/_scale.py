"""Choosing the scale that `FixedScaleOffset` and `ScaleOffset` propose to `suggest`."""

import math

from codecjar.core.traits import Goal


def choose_scale(goal: Goal, *, margin: float) -> float | None:
    """Return a scale at which rounding the scaled values to whole numbers keeps within the goal's error.

    Args:
        goal: The error bound and the range of the data.
        margin: The part of the error bound to reserve for the rounding errors of the arithmetic.

    Returns:
        The scale, rounded up to four significant digits. It is `None` if a value could be rounded to a
        missing value, if the margin takes over half of the bound, or if the scale is extreme for a float.
    """
    half_step = goal.max_error - margin
    if goal.has_sentinel_in_range:
        return None
    if not max(goal.max_error / 2, 1e-300) <= half_step < 1e300:
        return None
    last_digit = 10.0 ** (math.floor(math.log10(0.5 / half_step)) - 3)
    return float(f"{math.ceil(0.5 / half_step / last_digit) * last_digit:.5g}")
