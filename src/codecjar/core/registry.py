"""Which class has which stored name."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from zarr.registry import register_codec

from codecjar._zarr_compat import zarr_codec_paths
from codecjar.errors import ConfigError

_built_in: dict[str, Any] = {}
_user_defined: dict[str, Any] = {}


@cache
def built_in_classes() -> dict[str, Any]:
    """Return our codecs by `codec_name`. Importing each module under `codecs` registers its codec."""
    folder = Path(__file__).parent.parent / "codecs"
    modules = [f"codecjar.codecs.{path.parent.name}.{path.stem}" for path in folder.glob("*/[a-z]*.py")]
    if not modules:  # the package is in a zip file. pkgutil is slow to import, so only then
        import pkgutil

        modules = [module.name for module in pkgutil.walk_packages([str(folder)], "codecjar.codecs.")]
    for module in sorted(modules):
        importlib.import_module(module)
    return dict(sorted(_built_in.items()))


def all_classes() -> list[Any]:
    return [*built_in_classes().values(), *_user_defined.values()]


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "codecjar"


def ignored_settings(cls: Any) -> set[str]:
    """Return the settings that only other writers store, and that numcodecs would refuse."""
    return set(cls._traits.encoding_only) - set(cls.__dataclass_fields__)


def register(cls: Any) -> None:
    """Give a class its stored name, unless a different class has it. Defining a class again replaces it."""
    if is_built_in(cls):  # zarr keeps its own classes for these names
        _built_in[cls.codec_name] = cls
        return
    name, path = cls._traits.stored_as, _path(cls)
    owners = {_path(known)} if (known := find_by_name(name)) else zarr_codec_paths(name)
    # An entry point may name the class by a shorter path than that of its module.
    mine = {owner for owner in owners if owner == path or (not known and _same_package(owner, path))}
    if others := owners - mine:
        raise ConfigError(f"codec_name {name!r} belongs to {min(others)}: give {cls.__name__} another name")
    _user_defined[name] = cls
    register_codec(name, cls, qualname=path)


def find_by_name(name: str) -> Any:
    """Return the class for a name of format 3, or `None`. An id of format 2 serves as a name too."""
    return find_by_format_3_name(name) or find_by_format_2_id(name.removeprefix("numcodecs."))


def find_by_format_3_name(name: str) -> Any:
    for cls in all_classes():
        if name == cls._traits.stored_as or name in cls._traits.also_read_as:
            return cls
    return None


def find_by_format_2_id(codec_id: str) -> Any:
    """Return the class for an id of format 2, or `None`."""
    return next((cls for cls in all_classes() if cls._traits.format_2_id == codec_id), None)


def _path(cls: type) -> str:
    # A spawned worker imports the main script as `__mp_main__`.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _same_package(first: str, second: str) -> bool:
    a, b = first.split("."), second.split(".")
    return a[0] == b[0] and a[-1] == b[-1]
