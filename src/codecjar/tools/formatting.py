"""Codecs, their readers, sizes and stored text, formatted for people. Codecs are parsed back too."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from zarr.codecs import BytesCodec

from codecjar._zarr_compat import enum_value
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import is_numcodec, to_picklable_codec
from codecjar.core.params import thaw
from codecjar.core.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.errors import ConfigError
from codecjar.pipeline.pipeline import Pipeline


def escape_unprintable(text: str) -> str:
    """Spell out control characters, line breaks and the like, which a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_size(nbytes: float | None) -> str:
    """Spell a size in decimal units."""
    if nbytes is None:
        return "-"
    power = min(sum(nbytes >= 999.5 * 1000**step for step in range(6)), 5)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def format_pipeline(pipeline: Pipeline, prefix: str = "") -> str:
    """Return the codecs, separated by commas, with only the arguments that differ from the defaults."""

    def one(codec: Any) -> str:
        if not isinstance(codec, Codec):
            return repr(to_picklable_codec(codec))
        values = ((field, getattr(codec, field.name)) for field in dataclasses.fields(codec))
        arguments = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{prefix}{type(codec).__name__}({', '.join(arguments)})"

    return ", ".join(map(one, pipeline))


def format_pipeline_label(pipeline: Pipeline) -> str:
    """Return the codecs with only their short arguments, for a label."""

    def one(codec: Any) -> str:
        fields = dataclasses.fields(codec) if isinstance(codec, Codec) else ()
        values = [value for field in fields if (value := getattr(codec, field.name)) != field.default]
        shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
        shown = [text for text in shown if len(text) <= 10]
        return type(codec).__name__ + f"({', '.join(shown)})" * bool(shown)

    return ", ".join(map(one, pipeline))


def describe_codecs(codecs: Sequence[Any]) -> tuple[str, ...]:
    """Spell an array's codecs of any flavour, apart from the plain serializer."""

    def one(codec: Any) -> str:
        if isinstance(codec, Codec):
            return format_pipeline(Pipeline(codec))
        return repr(codec.get_config() if is_numcodec(codec) else thaw(codec.to_dict()))

    return tuple(
        one(codec) for codec in codecs if type(codec) is not BytesCodec or enum_value(codec.endian) == "big"
    )


def parse_pipeline(text: str) -> Pipeline:
    """Read codecs such as `Shuffle(), Zstd(level=5)`, perhaps in a list or a `cj.Pipeline(...)`."""
    try:
        match ast.parse(text.strip()).body:
            case [ast.Expr(value=node)] | [ast.Assign(value=node)]:
                return Pipeline(_codecs(node))
            case []:
                raise ConfigError("it is empty; for no codecs, give []")
            case _:
                raise ConfigError("it must be a single line")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ConfigError(
            f'cannot read the codecs: {reason}. Write them like "Shuffle(), Zstd(level=5)"'
        ) from error


def _codecs(node: ast.expr) -> list[Any]:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [codec for item in items for codec in _codecs(item)]
        case ast.Dict():
            return [_literal(node)]
        case ast.Call(
            func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="cj" | "codecjar"), attr=name)
        ):
            if name == "Pipeline" and len(node.args) == 1 and not node.keywords:
                return _codecs(node.args[0])
            classes = {cls.__name__: cls for cls in registry.all_classes()[::-1]}
            if name not in classes:
                raise ConfigError(f"{name} is none of {', '.join(classes)}")
            keywords = {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
            return [classes[name](*map(_literal, node.args), **keywords)]
    raise ConfigError(f"{ast.unparse(node)} is not a call to a codec")


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ConfigError(f"{ast.unparse(node)} is not a plain number, string, list or dict") from None


_WITH = f"{ZARR_PYTHON} with "
_SPELLINGS = {
    **dict.fromkeys((ANY_ZARR, "any", "any zarr"), ANY_ZARR),
    **dict.fromkeys((ZARR_PYTHON, "zarr", "stock", "stock zarr"), ZARR_PYTHON),
}


def common_readers(codecs: Sequence[Any], zarr_format: int = 3) -> str:
    """Name the readers that these codecs have in common."""
    named = set(map(_readers_of_one, codecs)) - {ANY_ZARR}
    # In format 2, other libraries have one compressor, and no checksum but gzip's own.
    if zarr_format == 2 and (
        len(codecs) > 1 or any(getattr(c, "checksum", False) or _is_checksum(c) for c in codecs)
    ):
        named.add(ZARR_PYTHON)
    libraries = sorted(name.removeprefix(_WITH) for name in named if name.startswith(_WITH))
    others = sorted(name for name in named if not name.startswith(_WITH) and name != ZARR_PYTHON)
    python = [_WITH + ", ".join(libraries)] if libraries else [ZARR_PYTHON] * (ZARR_PYTHON in named)
    return " and ".join([*python, *others]) or ANY_ZARR


def _readers_of_one(codec: Any) -> str:
    if isinstance(codec, Codec):
        return codec._traits.readers
    package = type(codec).__module__.partition(".")[0]
    if package in ("zarr", "numcodecs"):
        is_core = package == "zarr" and not codec.to_dict()["name"].startswith("numcodecs.")
        return ANY_ZARR if is_core else ZARR_PYTHON
    return _WITH + package


def _is_checksum(codec: Any) -> bool:
    return isinstance(codec, Codec) and bool(codec._traits.overhead)


def portability_rank(readers: str) -> int:
    """Return a number that is greater for more readers."""
    return {ANY_ZARR: 0, ZARR_PYTHON: -1}.get(readers, -2 - readers.count(","))


def parse_readers(given: Any) -> str | None:
    if given is None:
        return None
    if (readers := _SPELLINGS.get(given.lower() if isinstance(given, str) else "")) is None:
        raise ConfigError(f"readers must be {ANY_ZARR!r} (or 'any'), {ZARR_PYTHON!r} or None, not {given!r}")
    return readers
