"""The options of the subcommands, as decorators, and the callbacks that parse their text.

Several options take either a bare value, which is for all arrays, or `NAME=VALUE`. They may be repeated, and
become a mapping as soon as one value has a name.
"""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias, TypeVar

import click

from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Shape
from codecjar.tools import formatting
from codecjar.tools.dataset.recorded_error import RECORDED

T = TypeVar("T")

_Command: TypeAlias = Callable[..., int]
_Decorator: TypeAlias = Callable[[_Command], _Command]
_PerName: TypeAlias = T | dict[str, T] | None
"""One value for all arrays, a value for each name, or `None` if the option was not given."""
_Lengths: TypeAlias = Shape | int | str | bool
"""The value of `--chunks` or `--shards`: a shape, one length, `"auto"`, or `False` for no shards."""

_LENGTHS = re.compile(r"[(\[]?\s*-?\d+(\s*[,x ]\s*-?\d+)*\s*,?\s*[)\]]?")
"""Matches integers in forms such as `100`, `10,20`, `10x20`, `(10, -1)` and `[10 20]`."""
_COMMA_BEFORE_NAME = re.compile(r",(?=[^,=]*[^,=\d\s)\]-][^,=]*=)|,(?=\s*\d+=)")
"""Matches a comma that starts another `NAME=`, as the second comma does in `a=10,20,b=5`."""
_NAMED_CODECS = re.compile(r"([^=(\[{]*[^=(\[{\s])=(.*)", re.DOTALL)
"""Matches `NAME=CODECS`. A name has no opening bracket, so `Zstd(level=5)` doesn't match."""
_PYTHON_VARIABLES = "codecs", "pipeline"
"""A lone `--codecs` that starts with `codecs=` or `pipeline=` was pasted from Python, and names no array."""


def _combine_values(pairs: list[tuple[str | None, T]]) -> _PerName[T]:
    """Combine an option's `(name, value)` pairs, in which a bare value has the name `None`.

    Without names, the last value wins. With names, a bare value gets the pattern `*`, for all other arrays.
    """
    if not pairs:
        return None
    if all(name is None for name, _ in pairs):
        _, last_value = pairs[-1]
        return last_value
    return {"*" if name is None else name: value for name, value in pairs}


def _split_entries(texts: tuple[str, ...]) -> Iterator[tuple[str, str | None, str]]:
    """Split texts such as `a=1,b=2` into entries. Yield each entry's text, its name if any, and its value."""
    for text in texts:
        for entry in _COMMA_BEFORE_NAME.split(text):
            name, equals_sign, value = entry.rpartition("=")
            yield entry, name.strip() if equals_sign else None, value


def _parse_bounds(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> _PerName[float | str]:
    pairs: list[tuple[str | None, float | str]] = []
    for entry, name, value in _split_entries(texts):
        try:
            pairs.append((name, RECORDED if value.strip() == RECORDED else float(value)))
        except ValueError:
            raise click.BadParameter(f"{entry!r} is not a number, or NAME=NUMBER.") from None
    return _combine_values(pairs)


def _parse_lengths(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> _PerName[_Lengths]:
    pairs: list[tuple[str | None, _Lengths]] = []
    for entry, name, value in _split_entries(texts):
        value = value.strip()
        if option.name == "shards" and value.lower() == "none":
            pairs.append((name, False))
        elif option.name == "shards" and value.lower() == "auto":
            pairs.append((name, "auto"))
        elif _LENGTHS.fullmatch(value):
            lengths = tuple(map(int, re.findall(r"-?\d+", value)))
            is_plain_integer = value.lstrip("-").isdigit()  # unlike `10,` or `(10)`, which are 1-d shapes
            pairs.append((name, lengths[0] if is_plain_integer else lengths))
        else:
            raise click.BadParameter(f"{entry!r} is not like 100,100 or time=-1,lat=20 or t2m=10x20x20.")
    has_names = any(name is not None for name, _ in pairs)
    has_bare_integer = any(name is None and type(parsed) is int for name, parsed in pairs)
    if has_names and has_bare_integer:
        raise click.BadParameter("one length for every axis cannot stand beside named ones.")
    return _combine_values(pairs)


def _parse_codecs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> _PerName[Pipeline]:
    pairs: list[tuple[str | None, Pipeline]] = []
    for text in texts:
        match = _NAMED_CODECS.fullmatch(text.strip())
        if match is not None and (len(texts) > 1 or match[1] not in _PYTHON_VARIABLES):
            name, codecs = match.groups()
            pairs.append((name, formatting.parse_pipeline(codecs)))
        else:
            pairs.append((None, formatting.parse_pipeline(text)))
    return _combine_values(pairs)


def _import_modules(context: click.Context, option: click.Parameter, modules: tuple[str, ...]) -> None:
    # Unlike `python -m`, an installed command doesn't look for modules in the working directory.
    if modules and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise click.BadParameter(f"{error}.") from error


def _parse_storage_options(
    context: click.Context, option: click.Parameter, text: str | None
) -> dict[str, object] | None:
    """Parse a JSON object. The text may hold a secret, so no error repeats it or is chained to it."""
    if text is None:
        return None
    with suppress(ValueError):
        options = json.loads(text)
        if options is None or isinstance(options, dict):
            return options
    raise click.BadParameter("it must be a JSON object.")


def _option_group(*options: _Decorator) -> _Decorator:
    """Return one decorator that adds all these options, which `--help` lists in the same order."""

    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _per_name_option(
    flag: str,
    parse: Callable[[click.Context, click.Parameter, tuple[str, ...]], object],
    metavar: str,
    help_text: str,
) -> _Decorator:
    return click.option(flag, multiple=True, callback=parse, metavar=f"[NAME=]{metavar}", help=help_text)


def _pattern_option(flag: str, help_text: str) -> _Decorator:
    """Return an option that collects patterns, and is `None` instead of empty if it is not given."""
    return click.option(
        flag,
        multiple=True,
        callback=lambda _context, _option, patterns: patterns or None,
        metavar="PATTERN",
        help=help_text,
    )


def _dimension_option(flag: str, help_text: str) -> _Decorator:
    return click.option(
        flag,
        callback=lambda _context, _option, text: int(text) if text is not None and text.isdecimal() else text,
        metavar="DIMENSION",
        help=help_text,
    )


common = _option_group(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option(
        "--storage-options",
        callback=_parse_storage_options,
        envvar="CODECJAR_STORAGE_OPTIONS",
        show_envvar=True,
        metavar="JSON",
        help="Options for URLs, as in zarr.",
    ),
    click.option(
        "--import",
        multiple=True,
        callback=_import_modules,
        expose_value=False,
        is_eager=True,  # so that --codecs can name the codecs that the module registers
        metavar="MODULE",
        help="Import a module that registers codecs.",
    ),
)
subset = _option_group(
    _pattern_option(
        "--include", "Take only these arrays or groups, with their coordinates. It may be repeated."
    ),
    _pattern_option("--exclude", "Leave out these arrays or groups. It may be repeated."),
)
max_error = _per_name_option(
    "--max-error",
    _parse_bounds,
    "ERROR",
    "The error allowed, in physical units. NAME is a path or a pattern. For compare and with --append-dim, "
    "ERROR may be the word recorded, for the bounds that convert stored.",
)
zarr_format = click.option(
    "--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="The zarr format to write."
)
codec_selection = _option_group(
    max_error,
    _per_name_option(
        "--relative-error",
        _parse_bounds,
        "FRACTION",
        "The error allowed, as a fraction of the range of the values.",
    ),
    click.option(
        "--readers",
        metavar="any|zarr-python|plugins",
        help="Who must be able to read the chosen codecs. For a dataset the default is any zarr library, and "
        "plugins stores the least.",
    ),
    click.option(
        "--prefer",
        type=click.Choice(["size", "speed"]),
        help="Choose the smallest result, or the smallest among the fast codecs.",
    ),
    zarr_format,
)
layout = _option_group(
    _per_name_option(
        "--codecs", _parse_codecs, "CODECS", 'Such as "Shuffle(), Zstd(level=5)", or what suggest prints.'
    ),
    _per_name_option(
        "--chunks", _parse_lengths, "LENGTHS", "Such as 100,100 or time=-1,lat=20 or t2m=10x20x20."
    ),
    _per_name_option("--shards", _parse_lengths, "LENGTHS", "The same forms as --chunks, or auto, or none."),
)
concat_dim = _dimension_option(
    "--concat-dim", "Join several sources along this dimension, or this axis number."
)
append_dim = _dimension_option("--append-dim", "Add the sources to an existing TARGET along this dimension.")
plot = click.option("--plot", metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Do the work on this dask cluster.")
max_memory = click.option(
    "--max-memory",
    metavar="SIZE",
    help="The memory limit, such as 2GB, for this process or for each task of a cluster.",
)
resources = _option_group(
    max_memory,
    click.option(
        "--temp-store", metavar="STORE", help="Where to keep values between the passes of a rechunking."
    ),
    click.option(
        "--dry-run", is_flag=True, help="Print the stages, tasks, memory and bytes, and write nothing."
    ),
    scheduler,
)
