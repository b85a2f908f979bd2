"""What zarr must be told while it parses the metadata of an existing array for us."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar, NoReturn

import numcodecs.abc
import numcodecs.registry

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.traits import Traits
from codecjar.errors import MissingDependencyError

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


class StandIn(numcodecs.abc.Codec):  # type: ignore[misc]
    """Holds the configuration of one of our codecs in format 2, where numcodecs has no class for it.

    Our engine reads the configuration and runs our codec, so this one never codes anything.
    """

    codec_id = ""  # zarr takes only a class with an id for a codec

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.codec_id, self._config = config["id"], dict(config)

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    def __repr__(self) -> str:
        return f"StandIn({self._config!r})"

    def encode(self, buf: Any, out: Any = None) -> NoReturn:
        readers = registry.by_id(self.codec_id)._traits.readers
        raise MissingDependencyError(f"{self.codec_id} needs codecjar's engine, or else {readers}")

    decode = encode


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
                    if not compat.zarr_codec_paths(name):
                        self._undo.append(compat.lend_to_format_3(name, cls))
                # numcodecs lacks the ids of its optional codecs for want of the libraries that we need too.
                codec_id, is_numcodecs = traits.format_2_id, traits.stored_as.startswith("numcodecs.")
                unknown = codec_id is not None and not is_numcodecs and not compat.numcodecs_knows(codec_id)
                if unknown or traits.foreign_settings:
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
