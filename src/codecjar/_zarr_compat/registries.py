"""The registries in which zarr looks codecs up: its own for format 3, and numcodecs' for format 2."""

from collections.abc import Callable
from typing import Any

import numcodecs.registry
import zarr.registry


def _by_name() -> dict[str, Any]:
    module = vars(zarr.registry)
    registries: dict[str, Any] = module.get("_codec_registries") or module["__codec_registries"]
    return registries


def zarr_codec_paths(name: str) -> set[str]:
    """Return the import paths of the classes that zarr knows under a stored name, without loading any."""
    registry = _by_name().get(name)
    if isinstance(registry, _TemporaryRegistry) and registry.is_lent:
        registry = registry.displaced
    if registry is None:
        return set()
    return {*registry, *(entry.value.replace(":", ".") for entry in registry.lazy_load_list)}


def is_registered_in_numcodecs(codec_id: str) -> bool:
    return codec_id in numcodecs.registry.codec_registry or codec_id in numcodecs.registry.entries


class _TemporaryRegistry(zarr.registry.Registry[Any]):
    """Holds our class until someone registers theirs. zarr would warn if it had two to choose from."""

    is_lent = True
    displaced: Any = None

    def register(self, cls: Any, qualname: str | None = None) -> None:
        if self.is_lent:
            self.clear()
            self.update(self.displaced or {})
            self.is_lent = False
        super().register(cls, qualname)


def register_temporarily_in_format_3(name: str, cls: Any) -> Callable[[], None]:
    """Let zarr find `cls` under a name, in place of any other. Return the function that takes it back."""
    lent = _TemporaryRegistry()
    lent.displaced = _by_name().get(name)
    lent[zarr.config.get("codecs", {}).get(name) or "codecjar"] = cls
    _by_name()[name] = lent

    def take_back() -> None:
        if lent.is_lent and lent.displaced is None:
            _by_name().pop(name, None)
        elif lent.is_lent:
            _by_name()[name] = lent.displaced

    return take_back


def register_temporarily_in_format_2(codec_id: str, cls: Any) -> Callable[[], None]:
    """Let numcodecs find `cls` under an id. Return the function that restores what it had."""
    classes = numcodecs.registry.codec_registry
    previous, classes[codec_id] = classes.get(codec_id), cls

    def take_back() -> None:
        if classes.get(codec_id) is cls:  # or else someone has registered a class of their own since
            if previous is None:
                del classes[codec_id]
            else:
                classes[codec_id] = previous

    return take_back
