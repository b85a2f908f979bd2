"""Settings that users give by an array's path or by a pattern, such as error bounds."""

import difflib
import fnmatch
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from codecjar.errors import ConfigError
from codecjar.tools.dataset.cf import find_lossless_paths, is_categorical
from codecjar.tools.dataset.hierarchy import Node


class ArraySetting(NamedTuple):
    """What one array is given.

    Attributes:
        value: The setting.
        is_exact_path: By the array's own path, or because it is the only array.
        is_picked: By that, or by a pattern that doesn't match every name.
    """

    value: Any
    is_exact_path: bool
    is_picked: bool


def is_by_name(given: Any) -> bool:
    """Say whether it is a mapping of settings, and not the metadata of a codec."""
    return isinstance(given, Mapping) and not isinstance(given.get("id", given.get("name")), str)


def resolve_settings(what: str, given: Any, paths: Collection[str]) -> dict[str, ArraySetting]:
    """Return the setting of each array that has one, from one for all arrays or from a mapping."""
    if is_by_name(given):
        return resolve_patterns(what, given, paths)
    return {} if given is None else {path: ArraySetting(given, not path, not path) for path in paths}


def resolve_patterns(what: str, given: Mapping[Any, Any], paths: Collection[str]) -> dict[str, ArraySetting]:
    """Return the settings in a mapping. A path comes first, then the longest pattern."""
    found = {}
    for key in sorted(given, key=lambda key: (_path(what, key) in paths, len(re.sub(r"[*?]", "", key)))):
        name = _path(what, key)
        matches = [name] if name in paths else [path for path in paths if fnmatch.fnmatchcase(path, name)]
        if not matches:
            raise_unknown_name(what, key, "array", paths)
        for path in matches:
            is_exact_path = path in (name, "")
            found[path] = ArraySetting(given[key], is_exact_path, is_exact_path or bool(name.strip("*/")))
    return {path: setting for path, setting in found.items() if setting.value is not None}


def _path(what: str, key: Any) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"the keys of {what} must be paths or glob patterns, not {key!r}")
    return key.strip("/")


def raise_unknown_name(what: str, name: str, kind: str, known: Collection[str]) -> NoReturn:
    """Raise for a name that matches nothing, and offer the nearest."""

    def likeness(other: str) -> float:
        forms = other.lower(), other.lower().rpartition("/")[2]
        return max(difflib.SequenceMatcher(None, name.lower().strip("*"), form).ratio() for form in forms)

    nearest = sorted(sorted(filter(None, known)), key=likeness, reverse=True)[:3]
    offer = f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"no {kind} here has a name"
    raise ConfigError(f"{what} has {name!r}, which matches no {kind}: {offer}")


def check_error_bound(name: str, bound: Any) -> None:
    is_number = isinstance(bound, int | float | np.integer | np.floating) and not isinstance(bound, bool)
    if bound is not None and not (is_number and 0 <= bound < math.inf):
        raise ConfigError(f"{name} must be a finite number of 0 or more, not {bound!r}")


def check_error_bounds(name: str, given: Any) -> None:
    for bound in given.values() if is_by_name(given) else [given]:
        check_error_bound(name, bound)


def resolve_error_bounds(
    name: str, given: Any, nodes: Sequence[Node], *, skip_categorical: bool
) -> dict[str, float]:
    """Return the bounds that apply. What describes the grid has one only if it is named.

    With `skip_categorical`, integers that might be categories or counts have none from a setting for all arrays.
    """
    check_error_bounds(name, given)
    arrays, exact = {node.path: node for node in nodes if node.is_array}, find_lossless_paths(nodes)
    return {
        path: float(setting.value)
        for path, setting in resolve_settings(name, given, arrays).items()
        if (setting.is_exact_path or path not in exact)
        and (setting.is_picked or not skip_categorical or not is_categorical(arrays[path], nodes))
    }
