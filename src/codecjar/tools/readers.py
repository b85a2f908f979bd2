"""Who can read a list of codecs without codecjar."""

from collections.abc import Sequence
from typing import Any

from codecjar.codecs.base import Codec
from codecjar.codecs.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.errors import ConfigError

_WITH = f"{ZARR_PYTHON} with "
_SPELLINGS = {
    **dict.fromkeys((ANY_ZARR, "any", "any zarr"), ANY_ZARR),
    **dict.fromkeys((ZARR_PYTHON, "zarr", "stock", "stock zarr"), ZARR_PYTHON),
}


def readers_of(codecs: Sequence[Any], zarr_format: int = 3) -> str:
    """Name the readers that these codecs have in common."""
    named = set(map(_readers_of_one, codecs)) - {ANY_ZARR}
    # In format 2, other libraries have one compressor, and no checksum but gzip's own.
    if zarr_format == 2 and (
        len(codecs) > 1 or any(getattr(c, "checksum", False) or _is_checksum(c) for c in codecs)
    ):
        named.add(ZARR_PYTHON)
    libraries = sorted(name.removeprefix(_WITH) for name in named if name.startswith(_WITH))
    others = sorted(name for name in named if not name.startswith(_WITH) and name != ZARR_PYTHON)
    python = [_WITH + ", ".join(libraries)] if libraries else [ZARR_PYTHON] * (ZARR_PYTHON in named)
    return " and ".join([*python, *others]) or ANY_ZARR


def _readers_of_one(codec: Any) -> str:
    if isinstance(codec, Codec):
        return codec._traits.readers
    package = type(codec).__module__.partition(".")[0]
    if package in ("zarr", "numcodecs"):
        is_core = package == "zarr" and not codec.to_dict()["name"].startswith("numcodecs.")
        return ANY_ZARR if is_core else ZARR_PYTHON
    return _WITH + package


def _is_checksum(codec: Any) -> bool:
    return isinstance(codec, Codec) and bool(codec._traits.overhead)


def reach(readers: str) -> int:
    """Return a number that is greater for more readers."""
    return {ANY_ZARR: 0, ZARR_PYTHON: -1}.get(readers, -2 - readers.count(","))


def parse_readers(given: Any) -> str | None:
    if given is None:
        return None
    if (readers := _SPELLINGS.get(given.lower() if isinstance(given, str) else "")) is None:
        raise ConfigError(f"readers must be {ANY_ZARR!r} (or 'any'), {ZARR_PYTHON!r} or None, not {given!r}")
    return readers
