"""The errors that codecjar raises, and the warnings that it gives."""

from collections.abc import Iterator
from contextlib import contextmanager


class CodecError(Exception):
    """The base of every codecjar error. Its attributes survive pickling.

    The constructor takes the message, and each of the attributes as a keyword.

    Attributes:
        codec: The name of the codec that raised the error, if a codec did.
        key: The store key of the chunk or shard, if the error came from a store.
        value: For a `DataLossError`, a value that could not be stored.

    Examples:
        >>> import codecjar as cj
        >>> try:
        ...     cj.Zlib(level=99)
        ... except cj.CodecError as error:
        ...     print(type(error).__name__, error.codec)
        ConfigError Zlib
    """

    __module__ = "codecjar"

    def __init__(
        self, message: str = "", *, codec: str | None = None, key: str | None = None, value: object = None
    ) -> None:
        super().__init__(message)
        self.codec = codec
        self.key = key
        self.value = value

    def __str__(self) -> str:
        message = str(self.args[0])
        return message if self.key is None else f"{message} (in chunk {self.key!r})"


class ConfigError(CodecError, ValueError):
    """A parameter is invalid, or the codecs cannot be combined, or they cannot encode this array."""

    __module__ = "codecjar"


class DataLossError(CodecError, ValueError):
    """A value would not come back exactly or within the codec's bound. Its chunk was not stored."""

    __module__ = "codecjar"


class CorruptDataError(CodecError, ValueError):
    """The stored bytes are wrong.

    This is never raised because a store failed, a library is missing or a configured limit was reached.
    """

    __module__ = "codecjar"


class MissingDependencyError(CodecError, ImportError):
    """A library or a codec is not installed. The message says what to install."""

    __module__ = "codecjar"


class CodecWarning(UserWarning):
    """codecjar did something that was not asked for, or that may be wrong. The command line prints these."""


class CodecRuntimeWarning(CodecWarning, RuntimeWarning):
    """The machine or the store cannot give one of the usual guarantees."""


@contextmanager
def add_key_to_errors(key: str) -> Iterator[None]:
    """Set `key` on any `CodecError` raised in the block, so that its message names the chunk."""
    try:
        yield
    except CodecError as error:
        error.key = key
        raise
