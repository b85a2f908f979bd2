"""Which class has which name."""

import importlib
from functools import cache
from typing import Any

from zarr.registry import register_codec

from codecjar._zarr_compat import zarr_codec_paths
from codecjar.errors import ConfigError

_FAMILIES = "blocks casting checksums deflate delta pcodec rounding scaling shuffle streams zfp zstd"

_built_in: dict[str, Any] = {}

USER_DEFINED: dict[str, Any] = {}
"""Other people's subclasses of our bases, by stored name."""


@cache
def built_in() -> dict[str, Any]:
    """Return our codecs by numcodecs id. zarr keeps its own classes for these names."""
    for family in _FAMILIES.split():
        importlib.import_module(f"codecjar.codecs.{family}")
    return dict(sorted(_built_in.items()))


def is_built_in_name(name: str | None) -> bool:
    """Say whether a class that exists has one of our codecs' names, without loading the other families."""
    return name in _built_in


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "codecjar"


def register(name: str, cls: Any) -> None:
    """Give `name` to `cls`, unless a different class has it. Defining a class again replaces the old one."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{cls.__name__}: codec_name must be a non-empty string, not {name!r}")
    if is_built_in(cls):
        _built_in[name] = cls
        return
    path = _path(cls)
    owners = {_path(known)} if (known := lookup(name)) else zarr_codec_paths(name)
    # An entry point may name the class by a shorter path than that of its module.
    mine = {owner for owner in owners if owner == path or (not known and _same_package(owner, path))}
    if others := owners - mine:
        raise ConfigError(f"codec_name {name!r} belongs to {min(others)}: give {cls.__name__} another name")
    USER_DEFINED[name] = cls
    register_codec(name, cls, qualname=path)


def lookup(name: str) -> Any:
    """Return the class for a stored name in either spelling, or `None`."""
    return USER_DEFINED.get(name) or built_in().get(name.removeprefix("numcodecs."))


def _path(cls: type) -> str:
    # A spawned worker imports the main script as `__mp_main__`.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _same_package(first: str, second: str) -> bool:
    a, b = first.split("."), second.split(".")
    return a[0] == b[0] and a[-1] == b[-1]
