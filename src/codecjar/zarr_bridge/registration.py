"""Registers codecjar's codecs with zarr and numcodecs temporarily.

codecjar usually parses metadata itself, and hands zarr finished codec objects. zarr has to look the stored
names up in two cases: under `enable`, and while a sharded array of zarr's own class is unpickled. Nothing
else puts a built-in codec into the registries of zarr or numcodecs.
"""

import copy
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import ClassVar, TypeAlias

import numcodecs.registry

from codecjar import _zarr_compat as compat
from codecjar._backports import interrupt_safe
from codecjar._types import JSON, JSONObject
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.registry import ignored_settings
from codecjar.core.traits import ANY_ZARR, Validation
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter

_StoredName: TypeAlias = tuple[int, str]
"""A zarr format, and a codec's name in that format."""


def zarr_needs_codecjar_class(cls: type[Codec], name: str) -> bool:
    """Say whether zarr lacks a class for a name of format 3, or has one that refuses valid arrays."""
    is_too_strict = cls._traits.zarrs_own_class == "checks_array_dtype"
    return registry.is_built_in(cls) and (is_too_strict or not compat.zarr_codec_paths(name))


def needs_numcodecs_adapter(cls: type[Codec]) -> bool:
    """Say whether a built-in codec has a format 2 id for which numcodecs has no class.

    This goes by the codec's traits and not by numcodecs' registry. numcodecs leaves an optional codec of its
    own unregistered if a library is missing, but then codecjar's codec could not run either.
    """
    traits = cls._traits
    is_in_numcodecs = (traits.stored_as or "").startswith("numcodecs.") or traits.readers == ANY_ZARR
    return registry.is_built_in(cls) and traits.format_2_id is not None and not is_in_numcodecs


class _ReaderForFormat3:
    """Takes the place of a codec class in zarr's registry.

    zarr builds codecs from stored metadata only for an array that exists already. So they are marked as
    validated, which spares them the checks that are meant for new arrays.
    """

    def __init__(self, cls: type[Codec]) -> None:
        self._cls = cls

    def from_dict(self, data: Mapping[str, JSON]) -> Codec:
        return self._cls.from_dict(data)._with_validation(Validation())


@cache
def _reader_for_format_2(cls: type[Codec], displaced_class: type[compat.Numcodec] | None) -> type:
    """Return the class to put into numcodecs' registry for a built-in codec.

    Args:
        cls: The built-in codec.
        displaced_class: The class that numcodecs has under the same id, or `None`. It goes on building the
            codecs, but from a configuration without the settings that it would refuse.
    """
    traits = cls._traits
    ignored = ignored_settings(cls)

    class Reader(displaced_class or NumcodecsAdapter):  # type: ignore[misc]
        codec_id: ClassVar[str | None] = traits.format_2_id

        @classmethod
        def from_config(cls, config: JSONObject) -> object:
            if displaced_class is not None:
                accepted = {name: value for name, value in config.items() if name not in ignored}
                return displaced_class.from_config(accepted)
            if not config:
                # Another library probes with an empty configuration to see whether the id is registered.
                # Raise, so that it registers its own class.
                raise ValueError(f"{traits.format_2_id} needs a configuration")
            return NumcodecsAdapter({"id": traits.format_2_id, **config})

    return Reader


lock = interrupt_safe(threading.RLock())
"""Held while the registries change. A fork takes it too, so that the child never sees half a change."""

_users: Counter[_StoredName] = Counter()
"""How many live `TemporaryRegistration` objects include each name."""
_undo: dict[_StoredName, Callable[[], None]] = {}
"""For each name that was really put into a registry, the function that removes it."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class TemporaryRegistration:
    """Lets zarr find codecs by their stored names, until `end` is called.

    Registrations may overlap: a name stays registered for as long as any of them includes it.

    Args:
        names: Pairs of a zarr format and a codec's name in that format. `end` empties this list.
    """

    def __init__(self, names: list[_StoredName]) -> None:
        self._names = names
        with lock:
            for name in names:
                if not _users[name] and (undo := _register(*name)) is not None:
                    _undo[name] = undo
                _users[name] += 1

    def end(self) -> None:
        """Unregister the names that no other registration includes. A second call does nothing."""
        with lock:
            while self._names:
                name = self._names.pop()
                _users[name] -= 1
                if not _users[name] and name in _undo:
                    _undo.pop(name)()


def all_stored_names() -> list[_StoredName]:
    """Return the names of all built-in codecs, in both formats."""
    names = []
    for cls in registry.built_in_classes().values():
        names += [(3, name) for name in (cls._traits.stored_as, *cls._traits.also_read_as) if name]
        if cls._traits.format_2_id is not None:
            names.append((2, cls._traits.format_2_id))
    return names


def _register(zarr_format: int, name: str) -> Callable[[], None] | None:
    """Register a built-in codec's name, if zarr cannot read that codec by itself.

    Returns:
        The function that undoes the registration, or `None` if nothing was registered.
    """
    if zarr_format == 3:
        cls = registry.find_by_format_3_name(name)
        assert cls is not None
        if zarr_needs_codecjar_class(cls, name):
            return compat.register_temporarily_in_format_3(name, _ReaderForFormat3(cls))
        return None
    cls = registry.find_by_format_2_id(name)
    assert cls is not None
    lacks_class = needs_numcodecs_adapter(cls) and not compat.is_registered_in_numcodecs(name)
    if lacks_class or ignored_settings(cls):
        codec_class: type = cls  # mypy does not see that a subclass of `Codec` is hashable.
        reader = _reader_for_format_2(codec_class, numcodecs.registry.codec_registry.get(name))
        return compat.register_temporarily_in_format_2(name, reader)
    return None


class RegisteringMetadata(dict[str, JSON]):
    """The metadata of a codec that zarr may not know, which registers the codec when it is unpickled.

    zarr pickles a sharding codec as the metadata of its inner codecs, and looks their names up on loading.
    So an unpickled copy of this dict keeps its codec registered for as long as the copy lives, which is
    until the pickle has been read. Copies made by the `copy` module register nothing.
    """

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_metadata, (dict(self),)

    def __copy__(self) -> "RegisteringMetadata":
        return RegisteringMetadata(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "RegisteringMetadata":
        return RegisteringMetadata(copy.deepcopy(dict(self), memo))


def _restore_metadata(metadata: JSONObject) -> RegisteringMetadata:
    restored = RegisteringMetadata(metadata)
    weakref.finalize(restored, TemporaryRegistration([(3, str(metadata["name"]))]).end)
    return restored


# Pickles refer to the function as `codecjar._restore_metadata`, so that this module is free to move.
_restore_metadata.__module__ = "codecjar"
