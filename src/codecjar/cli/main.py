"""The entry point of the `codecjar` command, which turns every error into one line and an exit status."""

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
    """Run the command with these arguments, or with `sys.argv`, and return its exit status.

    The status is 0 for success, 1 for damaged data or a difference, 2 for any other error, and 130, as is
    usual in shells, for Ctrl-C.
    """
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):  # the terminal's encoding may lack characters of an array's name
            stream.reconfigure(errors="backslashreplace")
    try:
        # click is optional, so check for it before importing the modules that need it.
        click = import_library("click>=8.2", "cli")
        from codecjar.cli.commands import codecjar

        with warnings.catch_warnings():
            # Other libraries warn about how codecjar calls them, which the user cannot change.
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CodecWarning)
            warnings.showwarning = partial(_show_warning_once, set())
            try:
                return int(codecjar.main(arguments, "codecjar", standalone_mode=False))
            except click.ClickException as error:
                return _fail(f"{error.format_message()} See codecjar --help", status=2)
            except click.Abort:
                return _fail("interrupted", status=130)
    except Exception as error:  # a store's library may raise anything
        status = 1 if isinstance(error, CorruptDataError) else 2
        return _fail(str(error) or type(error).__name__, status)


def _show_warning_once(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    if str(message) not in shown:
        shown.add(str(message))
        _print_to_stderr(f"warning: {message}")


def _fail(message: str, status: int) -> int:
    _print_to_stderr(message)
    return status


def _print_to_stderr(message: str) -> None:
    """Print one line, without the secrets that URLs in it may hold."""
    redacted = _URL.sub(lambda match: redact_url(match[0]), message)
    sys.stderr.write(f"codecjar: {escape_unprintable(redacted)}\n")
