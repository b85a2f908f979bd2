"""Checked by mypy in `.ci/run`, never run: the type hints as a user meets them.

Each `type: ignore` marks a mistake that must be reported. Strict mode fails on one that isn't needed.
"""

from typing import assert_type

import numpy as np

import codecjar as cj


class Mine(cj.BytesBytesCodec, codec_name="typing.mine"):
    key: int = 1


assert_type(cj.Zlib(3).level, int)
assert_type(Mine(key=2).key, int)
cj.Delta(dtype=np.int32)
cj.Zlib(levle=3)  # type: ignore[call-arg]
Mine(key="two")  # type: ignore[arg-type]
cj.Zlib().level = 2  # type: ignore[misc]
cj.Zilb()  # type: ignore[attr-defined]
