"""Codecs as a line of Python, written and parsed. The line is never evaluated."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from zarr.codecs import BytesCodec

from codecjar._zarr_compat import enum_text
from codecjar.codecs import registry
from codecjar.codecs.base import Codec
from codecjar.codecs.flavours import is_numcodec, portable
from codecjar.codecs.params import thaw
from codecjar.errors import ConfigError
from codecjar.pipeline.value import Pipeline


def spell(pipeline: Pipeline, prefix: str = "") -> str:
    """Return the codecs, separated by commas, with only the arguments that differ from the defaults."""

    def one(codec: Any) -> str:
        if not isinstance(codec, Codec):
            return repr(portable(codec))
        values = ((field, getattr(codec, field.name)) for field in dataclasses.fields(codec))
        arguments = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{prefix}{type(codec).__name__}({', '.join(arguments)})"

    return ", ".join(map(one, pipeline))


def brief(pipeline: Pipeline) -> str:
    """Return the codecs with only their short arguments, for a label."""

    def one(codec: Any) -> str:
        fields = dataclasses.fields(codec) if isinstance(codec, Codec) else ()
        values = [value for field in fields if (value := getattr(codec, field.name)) != field.default]
        shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
        shown = [text for text in shown if len(text) <= 10]
        return type(codec).__name__ + f"({', '.join(shown)})" * bool(shown)

    return ", ".join(map(one, pipeline))


def describe(codecs: Sequence[Any]) -> tuple[str, ...]:
    """Spell an array's codecs of any flavour, apart from the plain serializer."""

    def one(codec: Any) -> str:
        if isinstance(codec, Codec):
            return spell(Pipeline(codec))
        return repr(codec.get_config() if is_numcodec(codec) else thaw(codec.to_dict()))

    return tuple(
        one(codec) for codec in codecs if type(codec) is not BytesCodec or enum_text(codec.endian) == "big"
    )


def parse(text: str) -> Pipeline:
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
