"""Access to the registries in which zarr looks up codecs: zarr's for format 3, and numcodecs' for format 2.

zarr keeps one `Registry` for each codec name, which maps import paths to the classes that implement the name.
numcodecs keeps a single class for each codec id.
"""

from collections.abc import Callable
from typing import TypeAlias

import numcodecs.registry
import zarr.registry

_Registry: TypeAlias = zarr.registry.Registry[object]


def _by_name() -> dict[str, _Registry]:
    """Return zarr's own dict of registries, by codec name. Its variable name depends on the version."""
    module = vars(zarr.registry)
    registries: dict[str, _Registry] = module.get("_codec_registries") or module["__codec_registries"]
    return registries


def zarr_codec_paths(name: str) -> set[str]:
    """Return the import paths of the classes that zarr knows under a codec name, without importing any.

    A temporary registration does not count.
    """
    registry = _by_name().get(name)
    if isinstance(registry, _TemporaryRegistry) and registry.is_temporary:
        registry = registry.displaced
    if registry is None:
        return set()
    entry_point_paths = (entry.value.replace(":", ".") for entry in registry.lazy_load_list)
    return {*registry, *entry_point_paths}


def is_registered_in_numcodecs(codec_id: str) -> bool:
    """Say whether numcodecs has a class or an entry point for a codec id, without importing anything."""
    return codec_id in numcodecs.registry.codec_registry or codec_id in numcodecs.registry.entries


class _TemporaryRegistry(_Registry):
    """Holds codecjar's class for a name, and gives way as soon as other code registers a class for the name.

    An ordinary registry would keep both classes, and zarr warns when it has two to choose from.

    Attributes:
        is_temporary: True until another class is registered. After that, this is an ordinary registry.
        displaced: The registry that zarr had for the name before, if any.
    """

    is_temporary = True
    displaced: _Registry | None = None

    def register(self, cls: type, qualname: str | None = None) -> None:
        if self.is_temporary:
            self.clear()
            self.update(self.displaced or {})
            self.is_temporary = False
        super().register(cls, qualname)


def register_temporarily_in_format_3(name: str, cls: object) -> Callable[[], None]:
    """Make zarr find `cls` under a codec name, in place of any other class.

    `cls` may be any object with a `from_dict` method. The result is a function that undoes the registration.
    """
    temporary = _TemporaryRegistry()
    temporary.displaced = _by_name().get(name)
    # If zarr's configuration selects an implementation for this name, zarr looks only under that path.
    import_path = zarr.config.get("codecs", {}).get(name) or "codecjar"
    temporary[import_path] = cls  # type: ignore[assignment]
    _by_name()[name] = temporary

    def unregister() -> None:
        if not temporary.is_temporary:  # Other code has registered its own class since, which must stay.
            return
        if temporary.displaced is None:
            _by_name().pop(name, None)
        else:
            _by_name()[name] = temporary.displaced

    return unregister


def register_temporarily_in_format_2(codec_id: str, cls: object) -> Callable[[], None]:
    """Make numcodecs find `cls` under a codec id, in place of any other class.

    `cls` may be any object with a `from_config` method. The result is a function that undoes the
    registration.
    """
    classes = numcodecs.registry.codec_registry
    previous = classes.get(codec_id)
    classes[codec_id] = cls

    def unregister() -> None:
        if classes.get(codec_id) is not cls:  # Other code has registered its own class since.
            return
        if previous is None:
            del classes[codec_id]
        else:
            classes[codec_id] = previous

    return unregister
