"""The registry of codec classes, which finds the class for a name in an array's metadata.

A class registers itself when it is defined with `codec_name=`. Format 3 stores a codec under a *name*, such
as `"numcodecs.zlib"`, and format 2 under an *id*, such as `"zlib"`.

Every class here is a subclass of `Codec`. The annotations cannot say so, because `codecjar.core.codec`
imports this module, and no two modules may import each other.
"""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from zarr.registry import register_codec

from codecjar._zarr_compat import zarr_codec_paths
from codecjar.errors import ConfigError

_built_in: dict[str, type] = {}
"""codecjar's own classes, by `codec_name`."""
_user_defined: dict[str, type] = {}
"""Users' classes, by their name in format 3."""


@cache
def built_in_classes() -> dict[str, type[Any]]:
    """Return the built-in codec classes by `codec_name`.

    The first call imports every module under `codecjar.codecs`, each of which registers its codec.
    """
    folder = Path(__file__).parent.parent / "codecs"
    modules = [f"codecjar.codecs.{path.parent.name}.{path.stem}" for path in folder.glob("*/[a-z]*.py")]
    if not modules:
        # The package is in a zip file. pkgutil can list that, but is too slow to import in the usual case.
        import pkgutil

        modules = [module.name for module in pkgutil.walk_packages([str(folder)], "codecjar.codecs.")]
    for module in sorted(modules):
        importlib.import_module(module)
    return dict(sorted(_built_in.items()))


def all_classes() -> list[type[Any]]:
    """Return every registered codec class, the built-in classes first."""
    return [*built_in_classes().values(), *_user_defined.values()]


def is_built_in(cls: type) -> bool:
    """Say whether codecjar itself defines a class. A user's subclass of a built-in codec is not built in."""
    return cls.__module__.partition(".")[0] == "codecjar"


def ignored_settings(cls: type[Any]) -> set[str]:
    """Return the settings to drop from a codec's stored configuration.

    Other libraries store these settings, but decoding doesn't need them, and numcodecs would refuse them.
    """
    return set(cls._traits.encoding_only) - set(cls.__dataclass_fields__)


def register(cls: type[Any]) -> None:
    """Register a codec class under its stored name. A user's class is registered with zarr too.

    A class that is defined again, as in a notebook, replaces its earlier definition.

    Raises:
        ConfigError: A different class already has the name, in this registry or in zarr's.
    """
    if is_built_in(cls):  # zarr is not told, so that it goes on using its own classes for these names.
        _built_in[cls.codec_name] = cls
        return
    name = cls._traits.stored_as
    path = _import_path(cls)
    if registered := find_by_name(name):
        other_owners = {_import_path(registered)} - {path}
    else:
        # An entry point may name this very class by a shorter path than that of its module.
        other_owners = {owner for owner in zarr_codec_paths(name) if not _same_package_and_name(owner, path)}
    if other_owners:
        raise ConfigError(
            f"codec_name {name!r} belongs to {min(other_owners)}: give {cls.__name__} another name"
        )
    _user_defined[name] = cls
    register_codec(name, cls, qualname=path)


def find_by_name(name: str) -> type[Any] | None:
    """Return the class for a format 3 name or, failing that, for a format 2 id. Return `None` if unknown."""
    return find_by_format_3_name(name) or find_by_format_2_id(name.removeprefix("numcodecs."))


def find_by_format_3_name(name: str) -> type[Any] | None:
    """Return the class that reads chunks stored under a format 3 name, or `None`."""
    for cls in all_classes():
        if name == cls._traits.stored_as or name in cls._traits.also_read_as:
            return cls
    return None


def find_by_format_2_id(codec_id: str) -> type[Any] | None:
    """Return the class that reads chunks stored under a format 2 id, or `None`."""
    return next((cls for cls in all_classes() if cls._traits.format_2_id == codec_id), None)


def _import_path(cls: type) -> str:
    # A spawned worker imports the main script as `__mp_main__`.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _same_package_and_name(first_path: str, second_path: str) -> bool:
    """Say whether two import paths have the same top-level package and the same class name."""
    first, second = first_path.split("."), second_path.split(".")
    return first[0] == second[0] and first[-1] == second[-1]
