"""The entry point of the `codecjar` command: whatever goes wrong ends as one line and an exit status."""

import re
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from codecjar._libraries import import_library
from codecjar.errors import CodecWarning, CorruptDataError
from codecjar.stores.location import redact_url
from codecjar.tools.formatting import escape_unprintable

_URL = re.compile(r"\w+://[^\s'\"]+")


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):  # a name may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        click = import_library("click>=8.2", "cli")
        from codecjar.cli.commands import codecjar

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # other libraries' notices are about our calls, not the user's
            warnings.simplefilter("always", CodecWarning)
            warnings.showwarning = partial(_show_warning, set())
            try:
                return int(codecjar.main(arguments, "codecjar", standalone_mode=False))
            except click.ClickException as error:
                return _fail(f"{error.format_message()} See codecjar --help", 2)
            except click.Abort:
                return _fail("interrupted", 130)
    except Exception as error:  # a store's library may raise anything
        return _fail(str(error) or type(error).__name__, 1 if isinstance(error, CorruptDataError) else 2)


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    if str(message) not in shown:
        shown.add(str(message))
        _print(f"warning: {message}")


def _fail(message: str, status: int) -> int:
    _print(message)
    return status


def _print(message: str) -> None:
    sys.stderr.write(f"codecjar: {escape_unprintable(_URL.sub(lambda url: redact_url(url[0]), message))}\n")
