"""Translates third-party codecs between zarr's formats 2 and 3.

A library such as imagecodecs may register one class with numcodecs for format 2, and another class with zarr
for format 3. If both have the same name, codecjar takes them for the same codec.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np
from zarr.registry import get_codec_class

from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, is_defined_by_metadata, is_numcodec
from codecjar.errors import ConfigError, MissingDependencyError
from codecjar.metadata.documents import require_codec
from codecjar.metadata.formats import plan_new_array
from codecjar.pipeline.binding import build_chain
from codecjar.spec import ArraySpec

_MAX_TRIAL_LENGTH = 64
"""`can_store` shortens each axis of its trial chunk to this length, so that the trial is quick."""


def is_third_party(codec: object) -> bool:
    """Say whether a codec object is no `Codec`, and cannot be rebuilt from its metadata either."""
    return not isinstance(codec, Codec | dict) and not is_defined_by_metadata(codec)


def has_third_party_codec(codecs: Sequence[object]) -> bool:
    """Say whether a list has a third-party codec. Here, any numcodecs codec counts as third-party too."""
    return any(is_third_party(codec) or is_numcodec(codec) for codec in codecs)


def translate_codec(codec: Any, zarr_format: int) -> Any:
    """Return a codec object that an array of this format can use, for a codec or its metadata.

    Raises:
        ConfigError: `codec` is no codec, or is a third-party codec that has no class for this format.
        MissingDependencyError: A third-party codec is of this format, but is not registered under its name.
    """
    if isinstance(codec, dict):
        name = str(codec.get("id", codec.get("name")))
        if name.startswith("imagecodecs_"):
            require_codec(name, 2 if "id" in codec else 3)
            if "id" in codec and not _has_codecjar_class(codec):
                codec = numcodecs.get_codec(codec)
    if zarr_format == 2 and is_numcodec(codec) and not _has_codecjar_class(codec):
        require_codec(codec.codec_id, 2)
        return codec
    if not (is_numcodec(codec) and is_third_party(codec)):
        codec = as_codec(codec)
    if not is_third_party(codec):
        return codec
    if is_numcodec(codec):
        return _build_by_name(codec.codec_id, codec.get_config(), zarr_format)
    metadata = codec.to_dict()
    if zarr_format == 3:
        require_codec(metadata["name"], 3)
        return codec
    return _build_by_name(metadata["name"], metadata.get("configuration") or {}, zarr_format)


def _build_by_name(name: str, config: dict[str, object], zarr_format: int) -> object:
    """Build the class that is registered under a name for a format, with as much of `config` as it takes."""
    try:
        require_codec(name, zarr_format)
    except MissingDependencyError:
        raise ConfigError(f"{name} has no counterpart in format {zarr_format}: give other codecs") from None
    cls = get_codec_class(name) if zarr_format == 3 else numcodecs.registry.codec_registry[name]
    # The two classes may have different parameters. If a setting that is dropped here matters, that shows
    # when the conversion checks each chunk.
    parameters = inspect.signature(cls).parameters
    return cls(**{key: value for key, value in config.items() if value is not None and key in parameters})


def _has_codecjar_class(codec: object) -> bool:
    try:
        return isinstance(as_codec(codec), Codec)
    except ConfigError:
        return False


def can_store(codecs: Sequence[object], spec: ArraySpec, zarr_format: int) -> bool:
    """Say whether a new array with chunks of `spec` could use these codecs.

    Third-party codecs do not declare what they accept, so this also encodes and decodes a small trial chunk.
    """
    trial_spec = ArraySpec([min(length, _MAX_TRIAL_LENGTH) for length in spec.shape], spec.dtype)
    try:
        chain = build_chain(plan_new_array(codecs, trial_spec, zarr_format))
        chain.decode(chain.encode(np.ones(trial_spec.shape, chain.spec.dtype)))
    except Exception:
        return False
    return True
