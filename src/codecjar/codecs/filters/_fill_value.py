"""Passing an array's fill value through a filter."""

from contextlib import suppress

import numpy as np

from codecjar._types import Element
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import ArraySpec


def encode_fill_or_none(codec: ArrayArrayCodec, spec: ArraySpec) -> Element | None:
    """Return the encoded fill value, or `None` if there is no fill value or the filter cannot store it."""
    if spec.fill_value is not None:
        # An existing array must open even if its fill value would be refused for a new array.
        with suppress(ConfigError, DataLossError):
            codec.check_spec(spec)
            encoded: Element = codec.encode_chunk(np.full(1, spec.fill_value, spec.dtype), spec)[0]
            return encoded
    return None
