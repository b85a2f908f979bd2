"""Convert the attributes of other libraries to JSON, with a warning for each attribute that changes.

There are two steps. `attributes_to_json` replaces NumPy values, bytes and other objects with values that
Python's `json` module can write. `attributes_to_strict_json` then replaces what that module writes although
it is not valid JSON. The second step also applies to the attributes of a source that is already zarr.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from codecjar._types import JSON, JSONObject

# The "surrogateescape" error handler represents each byte that is not UTF-8 by a lone surrogate: the bytes
# 0x80 to 0xFF become the code points U+DC80 to U+DCFF.
_SURROGATE = re.compile("[\ud800-\udfff]")


def attributes_to_json(attributes: Mapping[str, object]) -> tuple[JSONObject, list[str]]:
    """Return attributes that Python's `json` can write, and a warning for each one that became text.

    NaN and bytes that aren't UTF-8 survive this step, and are left for `attributes_to_strict_json`.
    """
    result, warnings = {}, []
    for key, value in attributes.items():
        name = _to_text(key)
        unsupported: list[object] = []
        result[name] = _to_json_value(value, unsupported)
        if unsupported:
            type_name = type(unsupported[0]).__name__
            warnings.append(f"the attribute {name!r} is stored as text, because JSON has no {type_name}")
    return result, warnings


def _to_text(value: object) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _to_json_value(value: object, unsupported: list[object]) -> JSON:
    """Convert one value. Any part that JSON cannot represent becomes text, and is added to `unsupported`."""
    if isinstance(value, np.ndarray):
        if value.dtype.names or value.dtype.kind in "mM":  # `tolist` would drop field names and time units
            value = list(value) if value.ndim else value[()]
            return _to_json_value(value, unsupported)
        value = value.tolist()
    elif isinstance(value, np.void) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()

    if isinstance(value, Mapping):
        return {_to_text(key): _to_json_value(item, unsupported) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, unsupported) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if not isinstance(value, bytes):
        unsupported.append(value)
    return _to_text(value)


def attributes_to_strict_json(attributes: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """Return attributes that every JSON parser accepts, and a warning for each one that had to change.

    Python writes NaN, infinities and invalid text into JSON, and tensorstore then refuses the whole array.
    """
    result, warnings = {}, []
    for name, value in attributes.items():
        changes: set[str] = set()
        strict_name = _to_strict_value(name, changes)
        result[strict_name] = _to_strict_value(value, changes)
        warnings += [f"the attribute {strict_name!r} {change}" for change in sorted(changes)]
    return result, warnings


def is_strict_json(value: object) -> bool:
    """Return whether a value is free of NaN, infinities and text that is not valid UTF-8."""
    changes: set[str] = set()
    _to_strict_value(value, changes)
    return not changes


def _to_strict_value(value: object, changes: set[str]) -> Any:
    """Return a value as strict JSON, and add a description of each kind of change to `changes`."""
    if isinstance(value, Mapping):
        return {
            _to_strict_value(key, changes): _to_strict_value(item, changes) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_to_strict_value(item, changes) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        text = json.dumps(value)  # NaN, Infinity or -Infinity, as zarr writes them in a fill value
        changes.add(f"holds {text}, which JSON lacks, so it is stored as the text {text!r}")
        return text
    if isinstance(value, str) and _SURROGATE.search(value):
        changes.add("is not valid UTF-8, so its invalid bytes are stored as escapes such as \\xb0")
        return _SURROGATE.sub(_escape_surrogate, value)
    return value


def _escape_surrogate(match: re.Match[str]) -> str:
    """Return the escape sequence for a lone surrogate, or for the invalid byte that it represents."""
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"
