"""Serializers: codecs that turn an array into bytes.

In the calls to `np.require` here, the flags `["C", "A"]` ask for the C-contiguous, aligned memory that the
native libraries need.
"""
