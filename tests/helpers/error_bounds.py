"""The error bounds of docs/guarantees.md, computed independently of the codecs' own code."""

from fractions import Fraction

import numpy as np

import codecjar as cj


def stated_bound(codec, array):
    """Return the documented maximum absolute error, as a scalar or per element. It is 0 if lossless."""
    size = np.abs(array.astype("f8"))
    if isinstance(codec, cj.BitRound):
        return size / 2 ** (codec.keepbits + 1)
    if isinstance(codec, cj.Quantize):
        return 0.5 * 10.0**-codec.digits
    if isinstance(codec, cj.FixedScaleOffset) and array.dtype.kind == "f":
        eps = 2 * float(np.finfo(array.dtype).eps)
        stored = np.dtype(codec.astype or array.dtype)
        half = 0.55 if stored.kind == "f" and stored.itemsize < array.itemsize else 0.5
        return half / abs(codec.scale) + eps * size + eps * abs(codec.offset)
    if isinstance(codec, cj.FixedScaleOffset):
        return 0 if abs(codec.scale) >= 1 else 0.5 / abs(codec.scale) + 1
    if isinstance(codec, cj.AsType) and array.dtype.kind == np.dtype(codec.encode_dtype).kind == "f":
        narrow = np.finfo(np.dtype(codec.encode_dtype))
        return np.maximum(size * float(narrow.eps), float(narrow.smallest_subnormal)) / 2
    if isinstance(codec, cj.ScaleOffset) and array.dtype.kind == "f":
        limits = np.finfo(array.dtype)
        underflow = float(limits.smallest_subnormal) * (1 + 1 / abs(codec.scale))
        return 2 * float(limits.eps) * size + 2 * float(limits.eps) * abs(codec.offset) + underflow
    if isinstance(codec, cj.CastValue):
        stored = np.dtype(codec.data_type)
        steps = 0.5 if "nearest" in codec.rounding else 1
        if stored.kind != "f":
            return steps if array.dtype.kind == "f" else 0
        if stored.itemsize >= array.itemsize * (1 if array.dtype.kind == "f" else 2):
            return 0
        return steps * np.maximum(
            size * float(np.finfo(stored).eps), float(np.finfo(stored).smallest_subnormal)
        )
    if isinstance(codec, cj.SPERR | cj.Round):
        return codec.max_error
    if isinstance(codec, cj.ZFPY):
        return max(codec.tolerance, 0) if max(codec.rate, codec.precision) < 0 else size.max(initial=0)
    return 0


@np.errstate(all="ignore")
def assert_within_bound(codec, array, result, fill_value=None):
    """Check the documented bound. NaN, infinities and a nonzero fill value must be kept exactly."""
    array, result = np.atleast_1d(array), np.atleast_1d(result)
    assert result.shape == array.shape
    if array.dtype.kind not in "iuf":
        np.testing.assert_array_equal(result, array)
        return
    exact = ~np.isfinite(array)
    if fill_value:
        exact |= array == fill_value
    np.testing.assert_array_equal(result[exact], array[exact])
    assert np.isfinite(result[~exact]).all()
    bound = np.broadcast_to(stated_bound(codec, np.where(np.isfinite(array), array, 0)), array.shape)
    array, result, bound = array[~exact], result[~exact], bound[~exact]
    if array.dtype.kind == "f":
        assert (np.abs(result.astype("f8") - array) <= bound).all()
    else:  # as Python numbers, which don't overflow
        assert all(
            abs(a - b) <= Fraction(c)
            for a, b, c in zip(array.tolist(), result.tolist(), bound.tolist(), strict=True)
        )
