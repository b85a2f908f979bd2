"""`Fletcher32`: the checksum of HDF5 and NetCDF-4."""

from typing import Any

import numcodecs
import numpy as np

from codecjar.codecs.checksums._checksum import Checksum, check_frame_size
from codecjar.core.buffers import BYTE
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike


class Fletcher32(
    Checksum,
    codec_name="fletcher32",
    stored_as="numcodecs.fletcher32",
    format_2_id="fletcher32",
    readers=ZARR_PYTHON,
    hdf5_argument="fletcher32",
):
    """HDF5's Fletcher-32, at the end. Stored as `numcodecs.fletcher32`.

    It cannot tell a 16-bit word of zeros from one of ones, and passes a chunk that is all zeros.
    """

    # numcodecs offers this sum only as a codec, which cannot take empty data.

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        return {} if spec.dtype.hasobject else {"fletcher32": True}  # HDF5 refuses it on variable-length data

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        whole = getattr(data, "obj", None)  # usually the array behind the view, which saves making another
        if type(whole) is not np.ndarray or whole.strides != (1,) or len(whole) != len(data):
            whole = np.frombuffer(data, BYTE)
        return _FLETCHER.encode(whole) if len(data) else bytes(4)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        view = check_frame_size(data, limit)
        if len(view) > 4:
            _FLETCHER.decode(np.frombuffer(view, BYTE))
        elif any(view):
            raise ValueError("the checksum of no data must be zero")
        return view[:-4]


_FLETCHER = numcodecs.Fletcher32()
