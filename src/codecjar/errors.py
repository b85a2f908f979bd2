"""The errors that codecjar raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class CodecError(Exception):
    """The base of every codecjar error. Its details survive pickling.

    Attributes:
        codec: The name of the codec that raised, if one did.
        key: The store key of the chunk or shard, if the error came from a store.
        value: A value that could not be stored, for a `DataLossError`.
    """

    __module__ = "codecjar"

    def __init__(
        self, message: str = "", *, codec: str | None = None, key: str | None = None, value: Any = None
    ) -> None:
        super().__init__(message)
        self.codec = codec
        self.key = key
        self.value = value

    def __str__(self) -> str:
        message = str(self.args[0])
        return message if self.key is None else f"{message} (in chunk {self.key!r})"


class ConfigError(CodecError, ValueError):
    """A parameter, a combination of codecs, or an array that they cannot take."""

    __module__ = "codecjar"


class DataLossError(CodecError, ValueError):
    """A value would not come back exactly or within the codec's bound. Its chunk was not stored."""

    __module__ = "codecjar"


class CorruptDataError(CodecError, ValueError):
    """The stored bytes are wrong. Never raised for a failed store, a missing library or a limit."""

    __module__ = "codecjar"


class MissingDependencyError(CodecError, ImportError):
    """A library or a codec is not installed. The message says what to install."""

    __module__ = "codecjar"


class CodecWarning(UserWarning):
    """Something that the user did not ask for, or that may be wrong. The command line prints these."""


class CodecRuntimeWarning(CodecWarning, RuntimeWarning):
    """The machine or the store cannot give one of the usual guarantees."""


@contextmanager
def add_key_to_errors(key: str) -> Iterator[None]:
    """Add a chunk's key to our errors."""
    try:
        yield
    except CodecError as error:
        error.key = key
        raise
