"""Presents a codecjar codec as a numcodecs codec, which is the only kind that zarr's format 2 accepts."""

from collections.abc import Mapping
from typing import Any

import numcodecs.abc
import numpy as np
import zarr.abc.codec

from codecjar.core import buffers, registry
from codecjar.errors import MissingDependencyError
from codecjar.spec import Array, BytesLike


class NumcodecsAdapter(numcodecs.abc.Codec):  # type: ignore[misc]
    """A numcodecs codec for a format 2 id that numcodecs itself has no class for.

    codecjar's engine only reads the adapter's configuration. zarr's own pipeline calls `encode` and
    `decode`, which run the codecjar codec if that can work without being told the chunk's shape and dtype.

    Args:
        config: The codec's format 2 metadata, including its `"id"`.
    """

    __module__ = "codecjar"

    codec_id = ""  # zarr accepts an object as a numcodecs codec only if its class has this attribute.

    def __init__(self, config: Mapping[str, object]) -> None:
        self.codec_id = str(config["id"])
        self._config = dict(config)

    def get_config(self) -> dict[str, object]:
        return dict(self._config)

    def __repr__(self) -> str:
        return f"NumcodecsAdapter({self._config!r})"

    def _codec_class(self) -> Any:
        return registry.find_by_format_2_id(self.codec_id)

    def encode(self, buf: Array | BytesLike) -> object:
        codec = self._codec_class().from_dict(self._config)
        if not isinstance(buf, np.ndarray) or isinstance(codec, zarr.abc.codec.BytesBytesCodec):
            raise self._needs_engine_error()
        # zarr takes the decoded elements to be in memory order, so they must be encoded in that order.
        return codec._encode_in_format_2(buf.T if np.isfortran(buf) else buf)

    def decode(self, buf: Array | BytesLike, out: Array | BytesLike | None = None) -> object:
        codec = self._codec_class().from_dict(self._config)
        try:
            result = codec.decode_unaided(buffers.as_flat_bytes(buf))
        except Exception as error:
            buffers.raise_decoding_error(error, codec._display_name, limit=None)
        if result is None:
            raise self._needs_engine_error()
        return numcodecs.compat.ndarray_copy(result, out)

    def _needs_engine_error(self) -> MissingDependencyError:
        readers = self._codec_class()._traits.readers
        return MissingDependencyError(f"{self.codec_id} needs codecjar's engine here, or else {readers}")


StandIn = NumcodecsAdapter  # Pickles from codecjar 0.2.0 use this name.
