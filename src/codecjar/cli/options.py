"""The command line's options, and the values that their text stands for."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from codecjar.tools import formatting

_LENGTHS = re.compile(r"[(\[]?\s*-?\d+(\s*[,x ]\s*-?\d+)*\s*,?\s*[)\]]?")
_NEXT_NAME = re.compile(r",(?=[^,=]*[^,=\d\s)\]-][^,=]*=)|,(?=\s*\d+=)")
_NAMED_CODECS = re.compile(r"([^=(\[{]*[^=(\[{\s])=(.*)", re.DOTALL)
_VARIABLES = "codecs", "pipeline"
"""Before an equals sign these are pasted from Python, unless the option is repeated."""


def _gathered(pairs: list[tuple[str | None, Any]]) -> Any:
    """Return one value for all arrays, or a mapping. Beside named ones, a bare value is for the others."""
    if all(name is None for name, _ in pairs):
        return pairs[-1][1] if pairs else None
    return {"*" if name is None else name: value for name, value in pairs}


def _bounds(context: Any, option: Any, texts: tuple[str, ...]) -> Any:
    pairs: list[tuple[str | None, Any]] = []
    for text in (part for given in texts for part in _NEXT_NAME.split(given)):
        name, equals, number = text.rpartition("=")
        try:
            pairs.append((name.strip() if equals else None, float(number)))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a number, or NAME=NUMBER.") from None
    return _gathered(pairs)


def _grid(context: Any, option: Any, texts: tuple[str, ...]) -> Any:
    pairs: list[tuple[str | None, Any]] = []
    for text in (part for given in texts for part in _NEXT_NAME.split(given)):
        name, equals, rest = text.rpartition("=")
        if option.name == "shards" and (word := rest.strip().lower()) in ("none", "auto"):
            value: Any = word != "none" and word
        elif _LENGTHS.fullmatch(rest.strip()):
            value = tuple(map(int, re.findall(r"-?\d+", rest)))
            value = value[0] if rest.strip().lstrip("-").isdigit() else value
        else:
            raise click.BadParameter(f"{text!r} is not like 100,100 or time=-1,lat=20 or t2m=10x20x20.")
        pairs.append((name.strip() if equals else None, value))
    if len({name is None for name, _ in pairs}) > 1 and any(
        name is None and type(n) is int for name, n in pairs
    ):
        raise click.BadParameter("one length for every axis cannot stand beside named ones.")
    return _gathered(pairs)


def _codecs(context: Any, option: Any, texts: tuple[str, ...]) -> Any:
    pairs: list[tuple[str | None, Any]] = []
    for text in texts:
        match = _NAMED_CODECS.fullmatch(text.strip())
        is_named = match is not None and (len(texts) > 1 or match[1] not in _VARIABLES)
        pairs.append(
            (match[1], formatting.parse_pipeline(match[2]))
            if match and is_named
            else (None, formatting.parse_pipeline(text))
        )
    return _gathered(pairs)


def _import(context: Any, option: Any, modules: tuple[str, ...]) -> None:
    if modules and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise click.BadParameter(f"{error}.") from error


def _storage_options(context: Any, option: Any, text: str | None) -> Any:
    """No message repeats the text, as it may hold a secret."""
    try:
        options = None if text is None else json.loads(text)
    except ValueError:
        options = ""
    if options is not None and not isinstance(options, dict):
        raise click.BadParameter("it must be a JSON object.")
    return options


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _by_name(flag: str, callback: Any, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, multiple=True, callback=callback, metavar=f"[NAME=]{metavar}", help=text)


def _patterns(flag: str, text: str) -> Callable[[Any], Any]:
    return click.option(
        flag, multiple=True, callback=lambda _, __, given: given or None, metavar="PATTERN", help=text
    )


common = _together(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option(
        "--storage-options",
        callback=_storage_options,
        envvar="CODECJAR_STORAGE_OPTIONS",
        show_envvar=True,
        metavar="JSON",
        help="Options for URLs, as in zarr.",
    ),
    click.option(
        "--import",
        multiple=True,
        callback=_import,
        expose_value=False,
        is_eager=True,
        metavar="MODULE",
        help="Import a module that registers codecs.",
    ),
)
subset = _together(
    _patterns("--include", "Take only these arrays or groups, with their coordinates. It may be repeated."),
    _patterns("--exclude", "Leave out these arrays or groups. It may be repeated."),
)
max_error = _by_name(
    "--max-error", _bounds, "ERROR", "The error allowed, in physical units. NAME is a path or a pattern."
)
zarr_format = click.option(
    "--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="The format to store."
)
codec_selection = _together(
    max_error,
    _by_name("--relative-error", _bounds, "SHARE", "Likewise, as a share of the range of the values."),
    click.option(
        "--readers", metavar="any|zarr-python", help="Only codecs that these read with nothing more."
    ),
    click.option("--prefer", type=click.Choice(["size", "speed"]), help="What to choose codecs for."),
    zarr_format,
)
layout = _together(
    _by_name("--codecs", _codecs, "CODECS", 'Such as "Shuffle(), Zstd(level=5)", or what suggest prints.'),
    _by_name("--chunks", _grid, "LENGTHS", "Such as 100,100 or time=-1,lat=20 or t2m=10x20x20."),
    _by_name("--shards", _grid, "LENGTHS", "Likewise, or auto, or none."),
)
plot = click.option("--plot", metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Do the work on this dask cluster.")
max_memory = click.option(
    "--max-memory", metavar="SIZE", help="Such as 2GB: for this process, or for each task of a cluster."
)
resources = _together(
    max_memory,
    click.option("--temp-store", metavar="STORE", help="Where values wait if one pass cannot rechunk them."),
    click.option(
        "--dry-run", is_flag=True, help="Print the stages, tasks, memory and bytes, and write nothing."
    ),
    scheduler,
)
