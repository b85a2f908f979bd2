"""One of our codecs where zarr's format 2 wants one of numcodecs', and numcodecs has none."""

from collections.abc import Mapping
from typing import Any

import numcodecs.abc
import numpy as np
import zarr.abc.codec

from codecjar.core import buffers, registry
from codecjar.errors import MissingDependencyError


class NumcodecsAdapter(numcodecs.abc.Codec):  # type: ignore[misc]
    """Holds a stored configuration. Our engine only reads that; for zarr's own, this runs the codec."""

    __module__ = "codecjar"

    codec_id = ""  # zarr takes only a class with an id for a codec

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.codec_id, self._config = config["id"], dict(config)

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    def __repr__(self) -> str:
        return f"NumcodecsAdapter({self._config!r})"

    def _codec(self) -> Any:
        return registry.find_by_format_2_id(self.codec_id).from_dict(self._config)

    def encode(self, buf: Any) -> Any:
        codec = self._codec()
        if not isinstance(buf, np.ndarray) or isinstance(codec, zarr.abc.codec.BytesBytesCodec):
            raise self._cannot()
        # zarr takes what it decodes to be in memory order.
        return codec._encode_in_format_2(buf.T if np.isfortran(buf) else buf)

    def decode(self, buf: Any, out: Any = None) -> Any:
        codec = self._codec()
        try:
            result = codec.decode_unaided(buffers.as_flat_bytes(buf))
        except Exception as error:
            buffers.raise_decoding_error(error, codec._display_name, None)
        if result is None:
            raise self._cannot()
        return numcodecs.compat.ndarray_copy(result, out)

    def _cannot(self) -> MissingDependencyError:
        readers = registry.find_by_format_2_id(self.codec_id)._traits.readers
        return MissingDependencyError(f"{self.codec_id} needs codecjar's engine here, or else {readers}")


StandIn = NumcodecsAdapter  # the name in pickles from codecjar 0.2.0
