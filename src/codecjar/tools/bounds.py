"""Which arrays of a dataset may change, and by how much."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from codecjar.errors import ConfigError
from codecjar.tools.conventions import is_categorical, must_stay_exact
from codecjar.tools.naming import by_path, is_by_name
from codecjar.tools.nodes import Node


def check_bound(name: str, bound: Any) -> None:
    is_number = isinstance(bound, int | float | np.integer | np.floating) and not isinstance(bound, bool)
    if bound is not None and not (is_number and 0 <= bound < math.inf):
        raise ConfigError(f"{name} must be a finite number of 0 or more, not {bound!r}")


def check_bounds(name: str, given: Any) -> None:
    for bound in given.values() if is_by_name(given) else [given]:
        check_bound(name, bound)


def bounds_by_path(name: str, given: Any, nodes: Sequence[Node], *, cautious: bool) -> dict[str, float]:
    """Return the bounds that apply. What describes the grid has one only if it is named.

    With `cautious`, integers that might be categories or counts have none from a setting for all arrays.
    """
    check_bounds(name, given)
    arrays, exact = {node.path: node for node in nodes if node.is_array}, must_stay_exact(nodes)
    return {
        path: float(setting.value)
        for path, setting in by_path(name, given, arrays).items()
        if (setting.is_named or path not in exact)
        and (setting.is_picked or not cautious or not is_categorical(arrays[path], nodes))
    }
