"""Resolve the options that users may give separately for each array, such as codecs and error bounds.

Such an option is either one value for all arrays, or a mapping whose keys are paths or glob patterns. In the
functions below, `option` is the name of the argument, for use in error messages.
"""

import difflib
import fnmatch
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, TypeGuard

import numpy as np

from codecjar.errors import ConfigError
from codecjar.tools.dataset.cf import find_lossless_paths, is_categorical
from codecjar.tools.dataset.hierarchy import Node
from codecjar.tools.dataset.recorded_error import RECORDED, largest_recorded_errors

Bound: TypeAlias = float | Literal["recorded"]


class ArraySetting(NamedTuple):
    """The value of an option for one array, and how specifically the user asked for it.

    Attributes:
        value: The value of the option.
        is_exact_path: Whether the user gave the array's own path, or the source is just this array.
        is_picked: Whether the user singled the array out, either in that way or by a pattern that is more
            specific than "*".
    """

    value: Any
    is_exact_path: bool
    is_picked: bool


def is_by_name(value: object) -> TypeGuard[Mapping[str, object]]:
    """Say whether an option's value is a mapping by path or pattern, and not the metadata of one codec."""
    return isinstance(value, Mapping) and not isinstance(value.get("id", value.get("name")), str)


def resolve_settings(option: str, value: object, paths: Collection[str]) -> dict[str, ArraySetting]:
    """Return the setting of each array that has one, from either a mapping or one value for all arrays."""
    if is_by_name(value):
        return resolve_patterns(option, value, paths)
    if value is None:
        return {}
    # The empty path means that the source is a single array, so the value can only be meant for that array.
    return {path: ArraySetting(value, is_exact_path=path == "", is_picked=path == "") for path in paths}


def resolve_patterns(
    option: str, values: Mapping[str, object], paths: Collection[str]
) -> dict[str, ArraySetting]:
    """Return the setting of each array that has one, from a mapping whose keys are paths or glob patterns.

    If several keys match an array, its exact path wins, and otherwise the pattern with the most characters
    that are not wildcards. A value of `None` leaves the array without a setting.

    Raises:
        ConfigError: A key is not a string, or matches no array.
    """

    def precedence(key: str) -> tuple[bool, int]:
        return _normalise_key(option, key) in paths, len(re.sub(r"[*?]", "", key))

    settings = {}
    for key in sorted(values, key=precedence):  # later keys overwrite earlier ones
        name = _normalise_key(option, key)
        matches = [name] if name in paths else [path for path in paths if fnmatch.fnmatchcase(path, name)]
        if not matches:
            raise_unknown_name(option, key, "array", paths)
        is_specific = bool(name.strip("*/"))
        for path in matches:
            is_exact_path = path in (name, "")
            settings[path] = ArraySetting(values[key], is_exact_path, is_picked=is_exact_path or is_specific)
    return {path: setting for path, setting in settings.items() if setting.value is not None}


def _normalise_key(option: str, key: object) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"the keys of {option} must be paths or glob patterns, not {key!r}")
    return key.strip("/")


def raise_unknown_name(option: str, name: str, kind: str, known: Collection[str]) -> NoReturn:
    """Raise `ConfigError` for a name that matches nothing, and suggest the three most similar known names.

    `kind` says what the name should have matched, such as "array".
    """

    def similarity(other: str) -> float:
        """Compare with both the whole path and its last component, and return the better score."""
        forms = other.lower(), other.lower().rpartition("/")[2]
        return max(difflib.SequenceMatcher(None, name.lower().strip("*"), form).ratio() for form in forms)

    nearest = sorted(sorted(filter(None, known)), key=similarity, reverse=True)[:3]
    hint = f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"no {kind} here has a name"
    raise ConfigError(f"{option} has {name!r}, which matches no {kind}: {hint}")


def check_error_bound(option: str, bound: object) -> None:
    """Raise `ConfigError` unless `bound` is `None` or a finite number that is not negative."""
    if bound is None:
        return
    if _is_recorded(bound):
        raise ConfigError(
            f"{option}={RECORDED!r} needs an existing store to take the bounds from, as in compare or with "
            "append_dim: give numbers"
        )
    if (
        isinstance(bound, bool)
        or not isinstance(bound, int | float | np.integer | np.floating)
        or not 0 <= bound < math.inf
    ):
        raise ConfigError(f"{option} must be a finite number of 0 or more, not {bound!r}")


def check_error_bounds(option: str, value: object) -> None:
    """Check one error bound, or each bound in a mapping by path or pattern."""
    bounds = value.values() if is_by_name(value) else [value]
    for bound in bounds:
        check_error_bound(option, bound)


def resolve_recorded_or_given_bounds(option: str, value: object, nodes: Sequence[Node]) -> dict[str, float]:
    """Like `resolve_error_bounds`, but "recorded" may stand for the bound that each of the arrays records."""
    paths = {node.path for node in nodes if node.is_array}
    settings = resolve_settings(option, value, paths)
    bounds = resolve_error_bounds(option, without_recorded(value), nodes, skip_categorical=False)
    recorded = largest_recorded_errors(nodes)
    return bounds | {
        path: recorded.get(path, 0.0) for path, setting in settings.items() if _is_recorded(setting.value)
    }


def without_recorded(value: object) -> object:
    """Return an option's value with no bound wherever it says "recorded"."""
    if is_by_name(value):
        return {key: without_recorded(bound) for key, bound in value.items()}
    return None if _is_recorded(value) else value


def _is_recorded(value: object) -> bool:
    return isinstance(value, str) and value == RECORDED


def resolve_error_bounds(
    option: str, value: object, nodes: Sequence[Node], *, skip_categorical: bool
) -> dict[str, float]:
    """Return the error bound of each array that has one, by path.

    Coordinates, bounds, flags and the like (see `find_lossless_paths`) get a bound only by their exact paths.
    With `skip_categorical`, integers that might be categories or counts get one only if the user singled them
    out by a path or a pattern, and not from a value for all arrays.
    """
    check_error_bounds(option, value)
    arrays = {node.path: node for node in nodes if node.is_array}
    lossless_paths = find_lossless_paths(nodes)
    bounds = {}
    for path, setting in resolve_settings(option, value, arrays).items():
        if path in lossless_paths and not setting.is_exact_path:
            continue
        if skip_categorical and not setting.is_picked and is_categorical(arrays[path], nodes):
            continue
        bounds[path] = float(setting.value)
    return bounds
