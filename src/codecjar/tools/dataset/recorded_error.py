"""The attribute in which `convert` records that an array's values have been changed, and by how much at most.

The attribute is only information. xarray copies attributes to the data that is derived from an array, so
nothing may ever round values just because the attribute is there.
"""

import math
from collections.abc import Iterable, Mapping

from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node

RECORDED_ERROR_ATTRIBUTE = "codecjar_max_error"
RECORDED = "recorded"
"""What users give in place of a number, to mean the bound that an array records."""


def get_recorded_error(node: Node) -> float | None:
    """Return the bound that an array records, in physical units. Anything but a valid bound is ignored."""
    value = get_attributes(node).get(RECORDED_ERROR_ATTRIBUTE)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e308:
        return None
    return float(value)


def largest_recorded_errors(nodes: Iterable[Node]) -> dict[str, float]:
    """Return the recorded bounds by path. If several nodes have the same path, the largest bound counts."""
    errors: dict[str, float] = {}
    for node in nodes:
        if node.is_array and (error := get_recorded_error(node)) is not None:
            errors[node.path] = max(error, errors.get(node.path, -math.inf))
    return errors


def with_recorded_error(attributes: Mapping[str, object], error: float | None) -> dict[str, object]:
    """Return attributes that record a bound, or with `None`, attributes that record none."""
    others = {name: value for name, value in attributes.items() if name != RECORDED_ERROR_ATTRIBUTE}
    return others if error is None else others | {RECORDED_ERROR_ATTRIBUTE: error}
