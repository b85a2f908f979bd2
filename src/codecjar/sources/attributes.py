"""Attributes of other libraries as JSON, with a warning for each that changes on the way."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_SURROGATE = re.compile("[\ud800-\udfff]")


def attributes_to_json(attributes: Mapping[Any, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return attributes as values that Python's `json` takes, and a warning for each that became text.

    NaN and bytes that aren't UTF-8 survive this step. `attributes_to_strict_json` deals with them, for every source.
    """
    result, warnings = {}, []
    for key, value in attributes.items():
        name = _text(key)
        unknown: list[object] = []
        result[name] = _json_value(value, unknown)
        if unknown:
            kind = type(unknown[0]).__name__
            warnings.append(f"the attribute {name!r} is stored as text, because JSON has no {kind}")
    return result, warnings


def _text(value: object) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _json_value(value: Any, unknown: list[object]) -> Any:
    """Values that JSON has no form for become text, and are added to `unknown`."""
    if isinstance(value, np.ndarray):
        if value.dtype.names or value.dtype.kind in "mM":  # `tolist` would drop field names and time units
            value = list(value) if value.ndim else value[()]
            return _json_value(value, unknown)
        value = value.tolist()
    elif isinstance(value, np.void) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()

    if isinstance(value, Mapping):
        return {_text(key): _json_value(item, unknown) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item, unknown) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if not isinstance(value, bytes):
        unknown.append(value)
    return _text(value)


def attributes_to_strict_json(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return attributes that every JSON parser takes, and a warning for each that had to change.

    Python writes NaN, infinities and invalid text into JSON, and tensorstore then refuses the whole array.
    """
    result, warnings = {}, []
    for name, value in attributes.items():
        changes: set[str] = set()
        strict_name = _strict_value(name, changes)
        result[strict_name] = _strict_value(value, changes)
        warnings += [f"the attribute {strict_name!r} {change}" for change in sorted(changes)]
    return result, warnings


def is_strict_json(value: Any) -> bool:
    changes: set[str] = set()
    _strict_value(value, changes)
    return not changes


def _strict_value(value: Any, changes: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {_strict_value(key, changes): _strict_value(item, changes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_value(item, changes) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        text = json.dumps(value)  # zarr's own words for fill values: NaN, Infinity and -Infinity
        changes.add(f"holds {text}, which JSON lacks, so it is stored as the text {text!r}")
        return text
    if isinstance(value, str) and _SURROGATE.search(value):
        changes.add("is not valid UTF-8, so its odd bytes are stored as escapes such as \\xb0")
        return _SURROGATE.sub(_escape, value)
    return value


def _escape(match: re.Match[str]) -> str:
    """Write out a byte that was not UTF-8, which Python holds as a lone surrogate."""
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"
