"""Checks and normalises the parameters of codecs, so that equal codecs have equal fields.

The `check_*` functions are for a codec's `__post_init__`. Each takes the codec and the name of a field,
raises `ConfigError` if the value is invalid, and otherwise replaces it with its normal form.

The functions that take a `config` are for `normalise_stored_config`. They are tolerant, and change in place
a configuration that another library may have stored.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from codecjar._types import JSON, JSONObject
from codecjar.errors import ConfigError
from codecjar.spec import dtype_literal, parse_dtype


class FrozenDict(dict[str, object]):
    """An immutable, hashable dict, for a parameter that is a mapping.

    The hash depends on the order of the keys, so build one with `freeze`, which sorts them.
    """

    __module__ = "codecjar"  # Pickles then use this name, which holds even if the class moves.

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __reduce__(self) -> tuple[object, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a codec's parameters cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def freeze(value: Any) -> Any:
    """Convert a codec's argument to immutable Python values, at any depth.

    Lists and arrays become tuples, mappings become `FrozenDict`s, NumPy scalars become Python scalars, and
    dtypes become literals such as `"<f4"`.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        # `tolist` leaves a long double as it is, so recursing on one would never end.
        return float(value) if isinstance(value, np.longdouble) else freeze(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return freeze(dtype_literal(parse_dtype(value)))
    if isinstance(value, Mapping):
        return FrozenDict((freeze(key), freeze(value[key])) for key in _sorted_keys(value))
    return tuple(map(freeze, value)) if type(value) in (list, tuple) else value


def _sorted_keys(keys: Iterable[Any]) -> list[object]:
    try:
        return sorted(keys)
    except TypeError:  # The keys cannot be compared, as when some are numbers and some are strings.
        return sorted(keys, key=str)


def thaw(value: Any) -> Any:
    """Copy a value with plain dicts for its mappings and lists for its tuples, as JSON has them."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    return [thaw(item) for item in value] if type(value) in (list, tuple) else value


def set_fields(codec: object, **fields: object) -> None:
    """Set fields of a frozen codec while it is being built."""
    vars(codec).update(fields)


def raise_invalid(codec: object, name: str, allowed: str) -> NoReturn:
    """Raise `ConfigError` for a field. `allowed` completes the sentence "The field must be ..."."""
    display_name = type(codec).__name__
    raise ConfigError(
        f"{display_name} {name} must be {allowed}, not {getattr(codec, name)!r}", codec=display_name
    )


def check_integer(codec: object, name: str, low: int, high: int, *, optional: bool = False) -> None:
    """Check for an integer from `low` to `high` inclusive. With `optional`, `None` is allowed too."""
    value = getattr(codec, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise_invalid(codec, name, f"an integer from {low} to {high}" + (", or None" if optional else ""))
    set_fields(codec, **{name: int(value)})


def check_number(codec: object, name: str) -> None:
    """Check for a finite number, and make a whole number an `int`."""
    value = getattr(codec, name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise_invalid(codec, name, "a finite number")
    # Beyond 2**53 a float64 no longer holds every integer, so such a number is kept as a float.
    is_exact_integer = value == int(value) and abs(value) <= 2**53
    set_fields(codec, **{name: int(value) if is_exact_integer else float(value)})


def check_choice(codec: object, name: str, options: Sequence[object]) -> None:
    """Check for a value equal to one of `options`, and replace it with that option: 1.0 becomes 1."""
    value = getattr(codec, name)
    if value not in options:
        raise_invalid(codec, name, "one of " + ", ".join(map(repr, options)))
    set_fields(codec, **{name: options[options.index(value)]})


def check_dtype(codec: object, name: str, kinds: str, allowed: str, *, optional: bool = True) -> None:
    """Check for a dtype, and normalise it to a string such as `"<f4"`.

    Args:
        codec: The codec that is being built.
        name: The name of the field.
        kinds: The permitted values of `dtype.kind`, such as `"iuf"`.
        allowed: The same in words, for the error message.
        optional: Allow `None` too.
    """
    value = getattr(codec, name)
    if value is None and optional:
        return
    try:
        parsed = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    # "g" and "G" are the long doubles, whose format differs between platforms.
    if parsed is None or parsed.kind not in kinds or parsed.itemsize == 0 or parsed.char in "gG":
        raise_invalid(codec, name, allowed)
    set_fields(codec, **{name: parsed.str})


def check_settings(codec: object) -> None:
    """Check the field `settings`, which holds options for another library. An empty one becomes `None`."""
    value = vars(codec)["settings"]
    if value is not None and not isinstance(value, Mapping):
        raise_invalid(codec, "settings", "a mapping, or None")
    set_fields(codec, settings=value or None)


def gather_settings(config: JSONObject, *, own: Sequence[str], dropped: Sequence[str]) -> None:
    """Move the entries that a codec has no field for into one nested entry, `settings`.

    Args:
        config: The stored configuration. Entries whose value is `None` are removed.
        own: The entries to leave where they are, because the codec has fields for them.
        dropped: The entries to remove.
    """
    settings = {name: value for name, value in config.items() if value is not None and name not in dropped}
    config.clear()
    for name in own:
        if name in settings:
            config[name] = settings.pop(name)
    config["settings"] = settings


def require_inferred(codec: object, name: str) -> None:
    """Refuse to store a codec whose field has not been inferred yet."""
    if getattr(codec, name) is None:
        display_name = type(codec).__name__
        raise ConfigError(
            f"{display_name} has not been applied to an array yet, so its {name} is unknown: pass {name}=, "
            "or give zarr_kwargs the array as like=",
            codec=display_name,
        )


def parse_numbers(config: JSONObject, *names: str) -> None:
    """Convert the named entries to numbers if they are stored as text, as older netCDF writes them."""
    for name in names:
        if isinstance(text := config.get(name), str):
            with suppress(ValueError):
                config[name] = int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def clamp_stored(config: JSONObject, name: str, low: int, high: int, *, below: int | None = None) -> None:
    """Bring a stored integer into the range from `low` to `high`.

    If `below` is given, a value under `low` becomes that instead of `low`. zlib, for example, reads level -1
    as level 6.
    """
    parse_numbers(config, name)
    value = config.get(name)
    if not isinstance(value, int | float) or (isinstance(value, float) and math.isnan(value)):
        return
    if value < low and below is not None:
        config[name] = below
    else:
        config[name] = int(min(max(value, low), high))


def translate_stored(config: JSONObject, name: str, values_by_word: Mapping[str, JSON]) -> None:
    """Replace a stored word, in upper or lower case, with its value. A number stored as text is parsed."""
    if isinstance(word := config.get(name), str):
        config[name] = values_by_word.get(word.lower(), word)
    parse_numbers(config, name)
