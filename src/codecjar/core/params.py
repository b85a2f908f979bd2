"""Checks and canonical forms for codec parameters, so that each has one spelling."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from codecjar.errors import ConfigError
from codecjar.spec import dtype_literal, parse_dtype


class FrozenDict(dict[str, Any]):
    """A hashable dict with sorted keys, for a parameter that is a mapping."""

    __module__ = "codecjar"

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a codec's parameters cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def freeze(value: Any) -> Any:
    """Turn an argument into immutable Python values, free of NumPy types."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        return float(value) if isinstance(value, np.longdouble) else freeze(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return freeze(dtype_literal(parse_dtype(value)))
    if isinstance(value, Mapping):
        return FrozenDict((freeze(key), freeze(value[key])) for key in _sorted_keys(value))
    return tuple(map(freeze, value)) if type(value) in (list, tuple) else value


def _sorted_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:  # numbers beside text
        return sorted(mapping, key=str)


def thaw(value: Any) -> Any:
    """Undo `freeze` as far as JSON needs."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    return [thaw(item) for item in value] if type(value) in (list, tuple) else value


def set_fields(codec: object, **fields: Any) -> None:
    """Set fields of a frozen codec while it is being built."""
    vars(codec).update(fields)


def raise_invalid(codec: object, name: str, allowed: str) -> NoReturn:
    title = type(codec).__name__
    raise ConfigError(f"{title} {name} must be {allowed}, not {getattr(codec, name)!r}", codec=title)


def check_integer(codec: object, name: str, low: int, high: int, *, optional: bool = False) -> None:
    value = getattr(codec, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise_invalid(codec, name, f"an integer from {low} to {high}" + (", or None" if optional else ""))
    set_fields(codec, **{name: int(value)})


def check_number(codec: object, name: str) -> None:
    """Check for a finite number, and spell a whole one as an integer."""
    value = getattr(codec, name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise_invalid(codec, name, "a finite number")
    set_fields(codec, **{name: int(value) if value == int(value) and abs(value) <= 2**53 else float(value)})


def check_choice(codec: object, name: str, options: Sequence[Any]) -> None:
    value = getattr(codec, name)
    if value not in options:
        raise_invalid(codec, name, "one of " + ", ".join(map(repr, options)))
    set_fields(codec, **{name: options[options.index(value)]})


def check_dtype(codec: object, name: str, kinds: str, allowed: str, *, optional: bool = True) -> None:
    """Check for a dtype of one of NumPy's `kinds`, and spell it like `'<f4'`."""
    value = getattr(codec, name)
    if value is None and optional:
        return
    try:
        parsed = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.kind not in kinds or parsed.itemsize == 0 or parsed.char in "gG":
        raise_invalid(codec, name, allowed)
    set_fields(codec, **{name: parsed.str})


def check_settings(codec: object) -> None:
    """Check the field that holds another library's settings. Without any, it is `None`."""
    value = vars(codec)["settings"]
    if value is not None and not isinstance(value, Mapping):
        raise_invalid(codec, "settings", "a mapping, or None")
    set_fields(codec, settings=value or None)


def gather_settings(config: dict[str, Any], *, own: Sequence[str], dropped: Sequence[str]) -> None:
    """Move what a stored configuration sets, apart from a codec's `own` fields, to its field `settings`."""
    given = {name: value for name, value in config.items() if value is not None and name not in dropped}
    config.clear()
    config.update({name: given.pop(name) for name in own if name in given}, settings=given)


def require_inferred(codec: object, name: str) -> None:
    """Refuse to store a codec whose field has not been inferred yet."""
    if getattr(codec, name) is None:
        title = type(codec).__name__
        raise ConfigError(
            f"{title} has not met an array yet, so its {name} is unknown: pass {name}=, "
            "or give zarr_kwargs the array as like=",
            codec=title,
        )


def parse_numbers(config: dict[str, Any], *names: str) -> None:
    """Read stored numbers that are spelt as text, as older netCDF writes them."""
    for name in names:
        if isinstance(text := config.get(name), str):
            with suppress(ValueError):
                config[name] = int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def clamp_stored(config: dict[str, Any], name: str, low: int, high: int, *, below: int | None = None) -> None:
    """Bring a stored integer into range. A library may read one that is too low as `below`."""
    parse_numbers(config, name)
    value = config.get(name)
    if isinstance(value, int | float) and value == value:
        config[name] = below if value < low and below is not None else int(min(max(value, low), high))


def translate_stored(config: dict[str, Any], name: str, spellings: Mapping[str, Any]) -> None:
    """Replace a stored word, in any case, with the value that it stands for."""
    if isinstance(word := config.get(name), str):
        config[name] = spellings.get(word.lower(), word)
    parse_numbers(config, name)
