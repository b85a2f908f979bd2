"""Codecs as users would write them, on codecjar's base classes and on zarr's."""

import asyncio
import os
from dataclasses import dataclass, field, replace

import numpy as np
import zarr.abc.codec
import zarr.dtype
from zarr.registry import register_codec

import codecjar as cj


class Xor(cj.BytesBytesCodec, codec_name="tests.xor"):
    key: int = 0x5A
    tags: tuple = ()
    options: dict = field(default_factory=dict)

    def encode_chunk(self, data, spec):
        return np.frombuffer(data, "u1") ^ np.uint8(self.key)

    def decode_chunk(self, data, spec, *, limit, out=None):
        return self.encode_chunk(data, spec)


class Widen(cj.ArrayArrayCodec, codec_name="tests.widen"):
    """Stores int64, and declares that through codecjar's `encoded_spec`."""

    def encoded_spec(self, spec):
        return cj.ArraySpec(spec.shape, "i8")

    def encode_chunk(self, data, spec):
        return data.astype("i8")

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data.astype(spec.dtype)


class WidenZarrsWay(cj.ArrayArrayCodec, codec_name="tests.widen2"):
    """Stores int64, and declares that through zarr's `resolve_metadata`."""

    encode_chunk, decode_chunk = Widen.encode_chunk, Widen.decode_chunk

    def resolve_metadata(self, chunk_spec):
        return replace(chunk_spec, dtype=zarr.dtype.Int64())


class Keep(cj.ArrayArrayCodec, codec_name="tests.keep"):
    """Changes nothing, but returns a new `ArraySpec` for its output."""

    def encoded_spec(self, spec):
        return cj.ArraySpec(spec.shape, spec.dtype, spec.fill_value)

    def encode_chunk(self, data, spec):
        return data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data


class Negated(cj.ArrayArrayCodec, codec_name="tests.negated"):
    def encode_chunk(self, data, spec):
        return -data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return -data


class Snap(Keep, codec_name="tests.snap"):
    """Rounds to multiples of `step`, in the data's own dtype."""

    step: float = 4

    def error_bound(self, data, spec):
        return self.step / 2

    def encode_chunk(self, data, spec):
        return np.round(data / self.step) * self.step if self.step else data


class Steps(cj.ArrayArrayCodec, codec_name="tests.steps"):
    """Stores multiples of 4 as integers, so it cannot hold NaN or a sentinel that is no such multiple."""

    def error_bound(self, data, spec):
        return 2

    def encoded_spec(self, spec):
        return replace(spec, dtype="i4")

    def encode_chunk(self, data, spec):
        with np.errstate(invalid="ignore"):
            return np.round(data / 4).astype("i4")

    def decode_chunk(self, data, spec, *, limit, out=None):
        return (data * 4).astype(spec.dtype)


class Creep(cj.ArrayBytesCodec, codec_name="tests.creep"):
    """Keeps its bound, but moves every value again each time that it is encoded."""

    def error_bound(self, data, spec):
        return 2

    def encode_chunk(self, data, spec):
        return (data + 1).tobytes()

    def decode_chunk(self, data, spec, *, limit, out=None):
        return np.frombuffer(data, spec.dtype)


@dataclass(frozen=True, slots=True)
class Reversed(cj.ArrayBytesCodec, codec_name="tests.reversed"):
    note: str = ""

    def encode_chunk(self, data, spec):
        return data.tobytes()[::-1]

    def decode_chunk(self, data, spec, *, limit, out=None):
        return np.frombuffer(bytes(data)[::-1], spec.dtype)


@dataclass(frozen=True)
class AsyncOnly(zarr.abc.codec.BytesBytesCodec):
    """A third-party codec that has only zarr's async interface."""

    is_fixed_size = True

    def to_dict(self):
        return {"name": "tests.async_only"}

    @classmethod
    def from_dict(cls, data):
        return cls()

    def compute_encoded_size(self, input_byte_length, chunk_spec):
        return input_byte_length

    async def _encode_single(self, chunk_data, chunk_spec):
        data = await asyncio.to_thread(chunk_data.to_bytes)
        return chunk_spec.prototype.buffer.from_bytes(data[::-1])

    _decode_single = _encode_single


register_codec("tests.async_only", AsyncOnly)


class DiesOnce(cj.BytesBytesCodec, codec_name="tests.dies_once"):
    """Kills the first worker that encodes with it.

    `tombstone` is the path of a file that records the kill. `client` is the id of the test's own process,
    which is spared.
    """

    tombstone: str = ""
    client: int = 0

    def encode_chunk(self, data, spec):
        if os.getpid() != self.client and not os.path.exists(self.tombstone):
            os.close(os.open(self.tombstone, os.O_CREAT))
            os.kill(os.getpid(), 9)
        return data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data
