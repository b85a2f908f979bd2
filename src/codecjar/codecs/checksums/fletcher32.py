"""`Fletcher32`: the checksum of HDF5 and NetCDF-4."""

import numcodecs
import numpy as np

from codecjar.codecs.checksums._checksum import Checksum, check_frame_size
from codecjar.core.buffers import BYTE
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike

# numcodecs offers this checksum only as a whole codec, and that codec cannot take empty data.
_NUMCODECS_FLETCHER32 = numcodecs.Fletcher32()


class Fletcher32(
    Checksum,
    codec_name="fletcher32",
    stored_as="numcodecs.fletcher32",
    format_2_id="fletcher32",
    readers=ZARR_PYTHON,
    hdf5_argument="fletcher32",
):
    """Appends HDF5's Fletcher-32 checksum to each chunk. The data is unchanged.

    Use it for chunks that HDF5 or NetCDF-4 must read too. Otherwise prefer `CRC32C`: Fletcher-32 cannot tell
    the 16-bit word 0x0000 from 0xFFFF, and it accepts a chunk that has been overwritten with zeros.

    It is stored as `numcodecs.fletcher32`, which zarr-python reads without codecjar.

    Raises:
        CorruptDataError: On reading, the checksum does not match.
    """

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        return {} if spec.dtype.hasobject else {"fletcher32": True}  # HDF5 refuses it on variable-length data

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        # `data` is usually a memoryview of a whole array of bytes. Reusing that array saves making another.
        array = getattr(data, "obj", None)
        if type(array) is not np.ndarray or array.strides != (1,) or len(array) != len(data):
            array = np.frombuffer(data, BYTE)
        return _NUMCODECS_FLETCHER32.encode(array) if len(data) else bytes(4)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        view = check_frame_size(data, limit)
        if len(view) > 4:
            _NUMCODECS_FLETCHER32.decode(np.frombuffer(view, BYTE))
        elif any(view):
            raise ValueError("the data is empty, but its checksum is not zero")
        return view[:-4]
