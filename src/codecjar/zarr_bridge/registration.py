"""Registering our codecs with zarr for a while, where it is zarr that parses their stored names.

That is so under `enable`, and while a sharded array of zarr's own is unpickled. Nothing else changes the
registries of zarr or numcodecs.
"""

import copy
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

import numcodecs.registry

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.registry import ignored_settings
from codecjar.core.traits import ANY_ZARR, Validation
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter


def zarr_needs_codecjar_class(cls: Any, name: str) -> bool:
    """Say whether zarr lacks a class for a name of format 3, or has one that refuses valid arrays."""
    is_too_strict = cls._traits.zarrs_own_class == "checks_array_dtype"
    return registry.is_built_in(cls) and (is_too_strict or not compat.zarr_codec_paths(name))


def needs_numcodecs_adapter(cls: Any) -> bool:
    """numcodecs also lacks its own optional codecs, but only for want of libraries that we need too."""
    traits = cls._traits
    is_numcodecs = traits.stored_as.startswith("numcodecs.") or traits.readers == ANY_ZARR
    return registry.is_built_in(cls) and traits.format_2_id is not None and not is_numcodecs


class _ReaderForFormat3:
    """What zarr finds in place of a class."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def from_dict(self, data: Mapping[str, Any]) -> Any:
        return self._cls.from_dict(data)._with_validation(Validation())


@cache
def _reader_for_format_2(ours: Any, theirs: Any) -> type:
    """Return the class that numcodecs should ask for a codec, in place of `theirs`, which may be `None`."""
    traits, ignored = ours._traits, ignored_settings(ours)

    class Reader(theirs or NumcodecsAdapter):  # type: ignore[misc]
        codec_id: ClassVar[Any] = traits.format_2_id

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            if theirs is not None:
                return theirs.from_config({k: v for k, v in config.items() if k not in ignored})
            if not config:  # by this question another library finds out that the id is free for its class
                raise ValueError(f"{traits.format_2_id} needs a configuration")
            return NumcodecsAdapter({"id": traits.format_2_id, **config})

    return Reader


lock = threading.RLock()
"""Held while anything is registered or taken back, and so while a process forks."""

_users: Counter[tuple[int, str]] = Counter()
_undo: dict[tuple[int, str], Callable[[], None]] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class TemporaryRegistration:
    """Lets zarr find some stored names until `end`. A name stays for as long as any registration has it.

    Args:
        names: Pairs of a zarr format and a name in it.
    """

    def __init__(self, names: list[tuple[int, str]]) -> None:
        self._names = names
        with lock:
            for name in names:
                if not _users[name] and (undo := _register(*name)) is not None:
                    _undo[name] = undo
                _users[name] += 1

    def end(self) -> None:
        with lock:
            while self._names:
                name = self._names.pop()
                _users[name] -= 1
                if not _users[name] and name in _undo:
                    _undo.pop(name)()


def all_stored_names() -> list[tuple[int, str]]:
    names = []
    for cls in registry.built_in_classes().values():
        names += [(3, name) for name in (cls._traits.stored_as, *cls._traits.also_read_as)]
        if cls._traits.format_2_id is not None:
            names.append((2, cls._traits.format_2_id))
    return names


def _register(zarr_format: int, name: str) -> Callable[[], None] | None:
    """Register a name if zarr needs us to, and return the function that takes it back."""
    if zarr_format == 3:
        cls = registry.find_by_format_3_name(name)
        return (
            compat.register_temporarily_in_format_3(name, _ReaderForFormat3(cls))
            if zarr_needs_codecjar_class(cls, name)
            else None
        )
    cls = registry.find_by_format_2_id(name)
    if (needs_numcodecs_adapter(cls) and not compat.is_registered_in_numcodecs(name)) or ignored_settings(
        cls
    ):
        reader = _reader_for_format_2(cls, numcodecs.registry.codec_registry.get(name))
        return compat.register_temporarily_in_format_2(name, reader)
    return None


class RegisteringMetadata(dict[str, Any]):
    """The metadata of a codec whose name zarr may not know.

    zarr pickles a shard as its codecs' metadata, and looks their names up when it is loaded. So a loaded copy
    of this registers its name for as long as it lives, which is until that pickle has been read.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_metadata, (dict(self),)

    def __copy__(self) -> "RegisteringMetadata":
        return RegisteringMetadata(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RegisteringMetadata":
        return RegisteringMetadata(copy.deepcopy(dict(self), memo))


def _restore_metadata(metadata: dict[str, Any]) -> RegisteringMetadata:
    restored = RegisteringMetadata(metadata)
    weakref.finalize(restored, TemporaryRegistration([(3, metadata["name"])]).end)
    return restored


_restore_metadata.__module__ = "codecjar"  # pickles name it there, so that this module can move
