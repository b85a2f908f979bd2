"""Which class has which name."""

from typing import Any

from zarr.registry import register_codec

from codecjar._zarr_compat import zarr_codec_paths
from codecjar.errors import ConfigError

BUILT_IN: dict[str, Any] = {}
"""Our codecs, by numcodecs id. zarr keeps its own classes for these names."""

USER_DEFINED: dict[str, Any] = {}
"""Other people's subclasses of our bases, by stored name."""


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "codecjar"


def register(name: str, cls: Any) -> None:
    """Give `name` to `cls`, unless a different class has it. Defining a class again replaces the old one."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{cls.__name__}: codec_name must be a non-empty string, not {name!r}")
    path = _path(cls)
    owners = {_path(known)} if (known := lookup(name)) else zarr_codec_paths(name)
    if is_built_in(cls):
        BUILT_IN[name] = cls
        return
    # An entry point may name the class by a shorter path than that of its module.
    mine = {owner for owner in owners if owner == path or (not known and _same_package(owner, path))}
    if others := owners - mine:
        raise ConfigError(f"codec_name {name!r} belongs to {min(others)}: give {cls.__name__} another name")
    USER_DEFINED[name] = cls
    register_codec(name, cls, qualname=path)


def lookup(name: str) -> Any:
    """Return the class for a stored name in either spelling, or `None`."""
    return USER_DEFINED.get(name) or BUILT_IN.get(name.removeprefix("numcodecs."))


def _path(cls: type) -> str:
    # A spawned worker imports the main script as `__mp_main__`.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _same_package(first: str, second: str) -> bool:
    a, b = first.split("."), second.split(".")
    return a[0] == b[0] and a[-1] == b[-1]
