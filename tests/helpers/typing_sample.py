"""Checked by mypy in `.ci/run`, never run: the type hints as a user meets them.

Each `type: ignore` marks a mistake that must be reported. Strict mode fails on one that isn't needed.
"""

from collections.abc import Iterable
from typing import Self, assert_type

import numpy as np

import codecjar as cj


class Mine(cj.BytesBytesCodec, codec_name="typing.mine"):
    key: int = 1

    def encode_chunk(self, data: cj.BytesLike, spec: cj.ArraySpec) -> cj.BytesLike:
        return bytes(data)

    @classmethod
    def propose(cls, goal: cj.Goal) -> Iterable[Self]:
        return [cls(goal.spec.dtype.itemsize)]


assert_type(cj.Zlib(3).level, int)
assert_type(Mine(key=2).key, int)
cj.Delta(dtype=np.int32)
cj.Zlib(levle=3)  # type: ignore[call-arg]
Mine(key="two")  # type: ignore[arg-type]
cj.Zlib().level = 2  # type: ignore[misc]
cj.Zilb()  # type: ignore[attr-defined]

values = np.arange(9)
cj.create_array("a.zarr", data=values, chunks=(3,), codecs=[cj.Delta(), {"id": "zlib"}])
cj.create_array({}, data=values, codecs=cj.Pipeline([cj.Zstd()]))
cj.create_array({}, data=values, codecs=cj.suggest(values)[0])
cj.open_group(cj.open_group("g.zarr", mode="w")).create_array("a", data=values, codecs=cj.Zstd())
cj.open_array(cj.open_array("a.zarr", mode="a", shape=9, dtype="i4"), mode="r")
cj.create_array({}, data=values, compresors=None)  # type: ignore[call-arg]
cj.create_array({}, data=values, zarr_format=4)  # type: ignore[arg-type]
cj.open_array("a.zarr", mode="read")  # type: ignore[arg-type]
cj.open_array("a.zarr", cache=1)  # type: ignore[call-arg]
cj.open_group("g.zarr", consolidated=True)  # type: ignore[call-arg]
