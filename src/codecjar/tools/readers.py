"""Who can read a list of codecs without codecjar."""

from collections.abc import Iterable
from typing import Any

from codecjar.codecs.base import Codec
from codecjar.codecs.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.errors import ConfigError

_WITH = f"{ZARR_PYTHON} with "
_SPELLINGS = {
    **dict.fromkeys((ANY_ZARR, "any", "any zarr"), ANY_ZARR),
    **dict.fromkeys((ZARR_PYTHON, "zarr", "stock", "stock zarr"), ZARR_PYTHON),
}


def readers_of(codecs: Iterable[Any]) -> str:
    """Name the readers that all of our codecs among these have in common."""
    named = {codec._traits.readers for codec in codecs if isinstance(codec, Codec)} - {ANY_ZARR}
    libraries = sorted(name.removeprefix(_WITH) for name in named if name.startswith(_WITH))
    others = sorted(name for name in named if not name.startswith(_WITH) and name != ZARR_PYTHON)
    python = [_WITH + ", ".join(libraries)] if libraries else [ZARR_PYTHON] * (ZARR_PYTHON in named)
    return " and ".join([*python, *others]) or ANY_ZARR


def reach(readers: str) -> int:
    """Return a number that is greater for more readers."""
    return {ANY_ZARR: 0, ZARR_PYTHON: -1}.get(readers, -2 - readers.count(","))


def parse_readers(given: Any) -> str | None:
    if given is None:
        return None
    if (readers := _SPELLINGS.get(given.lower() if isinstance(given, str) else "")) is None:
        raise ConfigError(f"readers must be {ANY_ZARR!r} (or 'any'), {ZARR_PYTHON!r} or None, not {given!r}")
    return readers
