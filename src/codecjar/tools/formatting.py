"""Formats sizes, codecs and their readers for people, and parses codecs and readers from text.

The *readers* of a codec are the software that can decode it without codecjar, as text: `ANY_ZARR`,
`ZARR_PYTHON`, "zarr-python with <library>", or the name of another implementation.
"""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from zarr.codecs import BytesCodec

from codecjar._zarr_compat import enum_value
from codecjar.codecs.serializers.round import Round
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import CodecLike, is_numcodec, to_picklable_codec
from codecjar.core.params import thaw
from codecjar.core.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.errors import ConfigError
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import is_extension_dtype

_SIZE_UNITS = "B", "kB", "MB", "GB", "TB", "PB"
_MAX_LABEL_ARGUMENT_LENGTH = 10

_ZARR_PYTHON_WITH = f"{ZARR_PYTHON} with "
_READER_ALIASES: dict[str, str | None] = {
    "plugins": None,
    **dict.fromkeys((ANY_ZARR, "any", "any zarr"), ANY_ZARR),
    **dict.fromkeys((ZARR_PYTHON, "zarr", "stock", "stock zarr"), ZARR_PYTHON),
}


def escape_unprintable(text: str) -> str:
    """Replace control characters, line breaks and the like, which a terminal would obey, with escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_size(nbytes: float | None) -> str:
    """Format a size in decimal units with three significant digits. An unknown size is a dash."""
    if nbytes is None:
        return "-"
    power = 0
    # From 999.5 on, three digits would round up to 1000, so the next unit is used.
    while power < len(_SIZE_UNITS) - 1 and nbytes >= 999.5 * 1000**power:
        power += 1
    return f"{nbytes / 1000**power:.3g} {_SIZE_UNITS[power]}"


def format_pipeline(pipeline: Pipeline, prefix: str = "") -> str:
    """Return the codecs as Python code, separated by commas, without the arguments that are defaults.

    `prefix`, such as `"cj."`, goes before the name of each of codecjar's classes.
    """

    def format_codec(codec: CodecLike) -> str:
        if not isinstance(codec, Codec):
            return repr(to_picklable_codec(codec))
        arguments = (f"{name}={value!r}" for name, value in _non_default_arguments(codec).items())
        return f"{prefix}{type(codec).__name__}({', '.join(arguments)})"

    return ", ".join(map(format_codec, pipeline))


def format_pipeline_label(pipeline: Pipeline) -> str:
    """Return the codecs briefly, for a table or a plot."""
    return shorten_codecs(describe_codecs(pipeline.codecs))


def shorten_codecs(descriptions: Sequence[str]) -> str:
    """Join the results of `describe_codecs`, without the arguments that are long or usually inferred."""
    return ", ".join(map(_shorten_codec, descriptions))


def _shorten_codec(description: str) -> str:
    try:
        (codec,) = _parse_codecs(ast.parse(description, mode="eval").body)
    except (SyntaxError, ValueError, TypeError):  # It is a name already, such as that of a netCDF filter.
        return description
    if isinstance(codec, dict):
        return str(codec.get("name", codec.get("id")))
    assert isinstance(codec, Codec)
    fields, changed = dataclasses.fields(codec), _non_default_arguments(codec)
    arguments = []
    for field in fields:
        if field.name in changed and field.default is not None:
            value = changed[field.name]
            text = f"{value:.4g}" if isinstance(value, float) else str(value)
            if len(text) <= _MAX_LABEL_ARGUMENT_LENGTH:
                arguments.append(text if field is fields[0] else f"{field.name}={text}")
    name = type(codec).__name__
    return f"{name}({', '.join(arguments)})" if arguments else name


def _non_default_arguments(codec: Codec) -> dict[str, object]:
    return {
        field.name: value
        for field in dataclasses.fields(codec)
        if (value := getattr(codec, field.name)) != field.default
    }


def describe_codecs(codecs: Sequence[object]) -> tuple[str, ...]:
    """Return the text for each of an array's codecs, from any library. The default serializer is left out."""

    def describe(codec: Any) -> str:
        if isinstance(codec, Codec):
            return format_pipeline(Pipeline(codec))
        return repr(codec.get_config() if is_numcodec(codec) else thaw(codec.to_dict()))

    return tuple(
        describe(codec)
        for codec in codecs
        if type(codec) is not BytesCodec or enum_value(codec.endian) == "big"
    )


def parse_pipeline(text: str) -> Pipeline:
    """Parse codecs such as `Shuffle(), Zstd(level=5)`, perhaps in a list or a `cj.Pipeline(...)`.

    The text is never evaluated. It may only call codecs' constructors, with literal arguments.
    """
    try:
        match ast.parse(text.strip()).body:
            case [ast.Expr(value=node)] | [ast.Assign(value=node)]:
                return Pipeline(_parse_codecs(node))
            case []:
                raise ConfigError("it is empty; for no codecs, give []")
            case _:
                raise ConfigError("it must be a single line")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ConfigError(
            f'cannot read the codecs: {reason}. Write them like "Shuffle(), Zstd(level=5)"'
        ) from error


def _parse_codecs(node: ast.expr) -> list[CodecLike]:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [codec for item in items for codec in _parse_codecs(item)]
        case ast.Dict():  # a codec's stored metadata
            return [_parse_literal(node)]
        case ast.Call(
            func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="cj" | "codecjar"), attr=name)
        ):
            if name == "Pipeline" and len(node.args) == 1 and not node.keywords:
                return _parse_codecs(node.args[0])
            # Reversed, so that the first of several classes with the same name wins.
            classes = {cls.__name__: cls for cls in reversed(registry.all_classes())}
            if name not in classes:
                raise ConfigError(f"{name} is none of {', '.join(classes)}")
            keywords = {str(keyword.arg): _parse_literal(keyword.value) for keyword in node.keywords}
            return [classes[name](*map(_parse_literal, node.args), **keywords)]
    raise ConfigError(f"{ast.unparse(node)} is not a call to a codec")


def _parse_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ConfigError(f"{ast.unparse(node)} is not a plain number, string, list or dict") from None


def common_readers(codecs: Sequence[object], zarr_format: int = 3) -> str:
    """Return the readers of an array with these codecs, by joining what each codec requires."""
    required = set(map(_readers_of_codec, codecs)) - {ANY_ZARR}
    # In format 2, other libraries support one compressor, and no checksum but gzip's own.
    stored = [codec for codec in codecs if not isinstance(codec, Round)]
    if zarr_format == 2 and (len(stored) > 1 or any(map(_adds_checksum, stored))):
        required.add(ZARR_PYTHON)
    with_library = {name for name in required if name.startswith(_ZARR_PYTHON_WITH)}
    parts = []
    if with_library:
        libraries = sorted(name.removeprefix(_ZARR_PYTHON_WITH) for name in with_library)
        parts.append(_ZARR_PYTHON_WITH + ", ".join(libraries))
    elif ZARR_PYTHON in required:
        parts.append(ZARR_PYTHON)
    parts += sorted(required - with_library - {ZARR_PYTHON})
    return " and ".join(parts) or ANY_ZARR


def array_readers(codecs: Sequence[object], dtype: np.dtype, zarr_format: int) -> str:
    """Return the readers of an array, who must know its data type as well as its codecs."""
    readers = common_readers(codecs, zarr_format)
    return f"{readers} that supports {dtype.name}" if is_extension_dtype(dtype) else readers


def _readers_of_codec(codec: Any) -> str:
    if isinstance(codec, Codec):
        return codec._traits.readers
    package = type(codec).__module__.partition(".")[0]
    if package in ("zarr", "numcodecs"):
        is_core = package == "zarr" and not codec.to_dict()["name"].startswith("numcodecs.")
        return ANY_ZARR if is_core else ZARR_PYTHON
    return _ZARR_PYTHON_WITH + package


def _adds_checksum(codec: object) -> bool:
    """Return whether a codec is a compressor with its checksum on, or a checksum, which adds a fixed size."""
    if getattr(codec, "checksum", False):
        return True
    return isinstance(codec, Codec) and bool(codec._traits.overhead)


def portability_rank(readers: str) -> int:
    """Return a sort key that is greater the more software can read the data."""
    if readers == ANY_ZARR:
        return 0
    if readers == ZARR_PYTHON:
        return -1
    return -2 - readers.count(",")  # lower still for each further library that a reader must install


def plugin_libraries() -> list[str]:
    """Return the libraries that a reader may need for the codecs that `readers="plugins"` allows."""
    readers = (codec_class._traits.readers for codec_class in registry.built_in_classes().values())
    return sorted(
        {text.removeprefix(_ZARR_PYTHON_WITH) for text in readers if text.startswith(_ZARR_PYTHON_WITH)}
    )


def parse_readers(readers: object, *, default: str | None) -> str | None:
    """Normalise the user's `readers` argument to `ANY_ZARR`, `ZARR_PYTHON`, or `None` for no restriction."""
    if readers is None:
        return default
    if isinstance(readers, str) and readers.lower() in _READER_ALIASES:
        return _READER_ALIASES[readers.lower()]
    raise ConfigError(
        f"readers must be {ANY_ZARR!r} (or 'any'), {ZARR_PYTHON!r} or 'plugins', not {readers!r}"
    )
