"""What zarr must be told while it parses the metadata of an existing array for us."""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar

import numcodecs.registry

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.stand_in import StandIn
from codecjar.codecs.traits import ANY_ZARR, Traits

_existing = ContextVar("existing", default=False)


@contextmanager
def existing_array() -> Iterator[None]:
    """Let zarr rebuild the metadata of an array that exists, without the refusals meant for new ones."""
    token = _existing.set(True)
    try:
        yield
    finally:
        _existing.reset(token)


def is_existing_array() -> bool:
    return _existing.get()


def is_stored(codec: object) -> bool:
    """Say whether zarr has built one of our codecs from metadata, by a name that we lent it."""
    return "_is_stored" in vars(codec)


def needs_loan(cls: Any, name: str) -> bool:
    return registry.is_built_in(cls) and (cls._traits.outranks_zarrs or not compat.zarr_codec_paths(name))


def lacks_numcodec(cls: Any) -> bool:
    """numcodecs also lacks its own optional codecs, but only for want of libraries that we need too."""
    traits = cls._traits
    is_numcodecs = traits.stored_as.startswith("numcodecs.") or traits.readers == ANY_ZARR
    return registry.is_built_in(cls) and traits.format_2_id is not None and not is_numcodecs


class _ReaderForFormat3:
    """What zarr finds in place of a class."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def from_dict(self, data: Mapping[str, Any]) -> Any:
        codec = self._cls.from_dict(data)
        vars(codec)["_is_stored"] = True
        return codec


@cache
def _reader_for_format_2(traits: Traits, theirs: Any) -> type:
    """Return the class that numcodecs should ask for a codec, in place of `theirs`, which may be `None`."""

    class Reader(theirs or StandIn):  # type: ignore[misc]
        codec_id: ClassVar[Any] = traits.format_2_id

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            if theirs is not None:
                return theirs.from_config(
                    {k: v for k, v in config.items() if k not in traits.foreign_settings}
                )
            if not config:  # by this question another library finds out that the id is free for its class
                raise ValueError(f"{traits.format_2_id} needs a configuration")
            return StandIn({"id": traits.format_2_id, **config})

    return Reader


class _Loan:
    """Counts the callers that need our names in the registries. The last one to leave takes them back."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._borrowers = 0
        self._undo: list[Callable[[], None]] = []

    def begin(self) -> None:
        classes = registry.built_in().values()
        with self.lock:
            self._borrowers += 1
            for cls in classes if self._borrowers == 1 else ():
                traits = cls._traits
                for name in traits.stored_as, *traits.also_read_as:
                    if needs_loan(cls, name):
                        self._undo.append(compat.lend_to_format_3(name, _ReaderForFormat3(cls)))
                codec_id = traits.format_2_id
                if (lacks_numcodec(cls) and not compat.numcodecs_knows(codec_id)) or traits.foreign_settings:
                    reader = _reader_for_format_2(traits, numcodecs.registry.codec_registry.get(codec_id))
                    self._undo.append(compat.lend_to_format_2(codec_id, reader))

    def end(self) -> None:
        with self.lock:
            self._borrowers -= 1
            while self._undo and not self._borrowers:
                self._undo.pop()()


loan = _Loan()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=loan.lock.acquire, after_in_parent=loan.lock.release, after_in_child=loan.lock.release
    )


@contextmanager
def with_our_names() -> Iterator[None]:
    """Let zarr find the stored names that only we know, and keep it quiet about its numcodecs wrappers.

    The registries are other people's, so they are as before once no caller needs the names.
    """
    loan.begin()
    try:
        with compat.quiet_wrappers():
            yield
    finally:
        loan.end()


class Travelling(dict[str, Any]):
    """The metadata of a codec whose name zarr may not know.

    zarr pickles a shard as its codecs' metadata, and looks their names up when it is loaded. So a loaded copy
    of this lends our names for as long as it lives, which is until that pickle has been read.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_metadata, (dict(self),)

    def __copy__(self) -> "Travelling":
        return Travelling(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Travelling":
        return Travelling(copy.deepcopy(dict(self), memo))


def _restore_metadata(metadata: dict[str, Any]) -> Travelling:
    loan.begin()
    weakref.finalize(restored := Travelling(metadata), loan.end)
    return restored


_restore_metadata.__module__ = "codecjar"  # pickles name it there, so that this module can move
