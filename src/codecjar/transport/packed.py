"""`pack`, `Packed` and `dumps`, which compress large arrays for sending to another process or machine.

This module reduces any array to plain values and a few *extras*, such as its mask or its subclass. The
module `blocks` encodes the values. docs/transport.md specifies the format of the pickle.

A pickle has no checksum, so a `Packed` also holds a *header*: JSON text that repeats the shape, dtype, codecs
and extras, and that the blocks' checksums cover. `unpack` detects damage to those values by comparing them
with the header.
"""

import io
import itertools
import json
import operator
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, SupportsIndex, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from codecjar._array_likes import as_lossless_array, has_own_pickling
from codecjar.codecs.compressors.blosc import Blosc
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core.buffers import BYTE, as_flat_bytes
from codecjar.core.codec import Codec
from codecjar.core.coerce import AnyCodec, CodecLike, split_by_role
from codecjar.errors import ConfigError
from codecjar.pipeline.pipeline import Pipeline, check_out_array
from codecjar.spec import Array, ArraySpec, BytesLike, Shape, is_extension_dtype
from codecjar.transport import blocks as blockwise
from codecjar.transport.sharing import SharedArray, as_plain_view
from codecjar.validation.applicable import select_applicable_codecs
from codecjar.validation.plan import Scope
from codecjar.validation.validate import validate_codecs

_FORMAT_VERSION = 1
_MIN_PACKED_BYTES = 1 << 16
"""`dumps` pickles a smaller array in the ordinary way."""

# `_choose_default_pipeline` chooses between these two by compressing samples.
_FASTER_PIPELINE = Pipeline(Blosc("lz4", 9))
_SMALLER_PIPELINE = Pipeline([Shuffle(), Zstd(-1)])
_MIN_SAMPLED_ARRAY_BYTES = 4 << 20
_SAMPLE_BYTES = 1 << 16
_SAMPLE_COUNT = 4
_MAX_SIZE_RATIO = 1.18
"""The faster pipeline is chosen if its samples are at most this many times the size of the other's."""

_ArrayClass: TypeAlias = type[Array]


class _Extras(TypedDict, total=False):
    """How to rebuild an array from its blocks. The keys are part of the stored format.

    Attributes:
        order: The array's memory order. With "F", the blocks hold the transposed array. Always present.
        block: The block shape. Always present.
        pickled: Present if the blocks hold a pickle of the array. It is that pickle's size in bytes.
        type: The array's class, if that is a subclass of `ndarray`. For a masked array, its data's class.
        fill_value: Present for every masked array. It is `None` for NumPy's default.
        hard_mask: Whether a masked array's mask is hard.
        mask: A masked array's mask, unless that is `nomask`.
    """

    order: Literal["C", "F"]
    block: Shape
    pickled: int
    type: _ArrayClass
    fill_value: Any
    hard_mask: bool
    mask: "Packed"


@dataclass(frozen=True, init=False, repr=False)
class Packed:
    """A compressed array, made by `pack`. It is immutable, and pickles under every protocol.

    Under protocol 5 its blocks can be sent out of band. Call `unpack` or `numpy.asarray` to get the array.

    Attributes:
        spec: The shape and dtype of the array.
        pipeline: The codecs that each block went through.
        blocks: The encoded blocks.
    """

    __module__ = "codecjar"

    # In the pickled state, each field has its name without the leading underscore.
    spec: ArraySpec
    pipeline: Pipeline
    blocks: tuple[BytesLike, ...] = field(hash=False)
    _checksums: bytes
    _header: str
    _extras: _Extras = field(compare=False)

    @property
    def nbytes(self) -> int:
        """The compressed size in bytes, including that of the mask if there is one."""
        mask = self._extras.get("mask")
        return sum(map(len, self.blocks)) + (0 if mask is None else mask.nbytes)

    def unpack(self, *, out: Array | None = None) -> Array:
        """Decompress the array.

        Args:
            out: An array of the same shape and dtype, to fill in place of a new one. It must be a masked
                array if the packed array was.

        Returns:
            `out`, or a new writable array with the original type, dtype, shape, mask and Fortran order.

        Raises:
            ConfigError: `out` cannot hold this array.
            CorruptDataError: The packed array has been damaged.
        """
        extras = self._extras
        is_masked = "fill_value" in extras
        is_pickled = "pickled" in extras
        if out is not None:
            check_out_array(out, self.spec)
            if is_masked and not isinstance(out, np.ma.MaskedArray):
                raise ConfigError("this array has a mask, which out cannot hold: pass a masked array")

        if is_pickled:
            array: Array = pickle.loads(self._decode(ArraySpec(extras["pickled"], BYTE), out=None).data)
        else:
            values = self._decode(self.spec, out=None if out is None else np.asarray(out))
            array = values.view(extras.get("type", np.ndarray))
        mask = extras["mask"].unpack() if "mask" in extras else np.ma.nomask

        if out is None:
            if not is_masked:
                return array
            return np.ma.MaskedArray(
                array, mask, fill_value=extras["fill_value"], hard_mask=extras["hard_mask"]
            )
        if is_pickled:
            out[...] = array
        elif isinstance(out, np.ma.MaskedArray):
            # Assigning to a hard mask cannot unmask an element, so soften the mask meanwhile.
            was_hard = out.hardmask
            out.soften_mask().mask = mask
            if was_hard:
                out = out.harden_mask()
        return out

    def _decode(self, spec: ArraySpec, out: Array | None) -> Array:
        """Check the header, and decode the blocks into `out`, or into a new array with this spec."""
        expected_header = blockwise.build_header(spec, self.pipeline, _extras_for_header(self._extras))
        blockwise.check_header(self._header, expected_header)
        order = self._extras["order"]
        if out is None:
            out = np.empty(spec.shape, spec.dtype, order)
        target = out.T if order == "F" else out
        blockwise.decode(
            self.blocks, self._checksums, self.pipeline, self._extras["block"], self._header, target
        )
        return out

    def _set_fields(self, **values: object) -> None:
        """Initialise a new instance. There is no `__init__`, as stored pickles call `Packed()`."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ConfigError("a packed array has no values to view: allow a copy, or call unpack")
        return self.unpack() if dtype is None else self.unpack().astype(dtype, copy=False)

    def __sizeof__(self) -> int:
        """Count the data too, as dask uses this size to decide where to keep an object, and when to spill."""
        return object.__sizeof__(self) + self.nbytes + len(self._checksums) + len(self._header)

    def __repr__(self) -> str:
        return f"<Packed {self.spec.dtype} {self.spec.shape} in {self.nbytes:,} bytes>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        state = {item.name.lstrip("_"): getattr(self, item.name) for item in fields(self)}
        # Only protocol 5 can pickle a buffer without copying it.
        wrap = pickle.PickleBuffer if operator.index(protocol) >= 5 else bytes
        state["blocks"] = [wrap(block) for block in self.blocks]
        state["version"] = _FORMAT_VERSION
        return Packed, (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _FORMAT_VERSION:
            raise ConfigError("this array was packed by a newer codecjar: upgrade codecjar here")
        values = {item.name: state[item.name.lstrip("_")] for item in fields(self)}
        values["blocks"] = tuple(map(as_flat_bytes, state["blocks"]))
        self._set_fields(**values)


def pack(array: object, codecs: Codec | CodecLike | Iterable[Codec | CodecLike] | None = None) -> Packed:
    """Compress an array of any size, layout and dtype. Blocks of it are compressed in parallel.

    Args:
        array: Any array that NumPy can pickle, including masked arrays and other subclasses. A list, a table
            or another array-like object is converted to an array first.
        codecs: A codec, a list of codecs or a `Pipeline`. The default is fast and lossless. Checksums are
            added in any case.

    Returns:
        The compressed array, which can be pickled.

    Raises:
        ConfigError: The codecs cannot encode this array.
        DataLossError: A value would not survive the codecs, or the conversion of `array` to a single dtype.

    Examples:
        >>> import pickle
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = np.arange(100_000).reshape(100, 1000)
        >>> packed = cj.pack(array)
        >>> packed.nbytes < array.nbytes
        True
        >>> np.array_equal(pickle.loads(pickle.dumps(packed)).unpack(), array)
        True
    """
    original = as_plain_view(as_lossless_array(array, "pack"))
    pipeline = Pipeline(codecs)
    spec = ArraySpec.of(original)
    data, extras = _split_off_extras(original, pipeline)

    # The transpose of a Fortran-ordered array is C-ordered, so its blocks are contiguous.
    extras["order"] = "F" if np.isfortran(data) else "C"
    values = np.asarray(data).T if extras["order"] == "F" else np.asarray(data)
    block_shape = blockwise.choose_block_shape(values.shape, values.itemsize)
    if not _can_use_blocks(pipeline, values, block_shape):
        block_shape = blockwise.as_single_block(values.shape)
    extras["block"] = block_shape

    if codecs is None:
        pipeline = _choose_default_pipeline(values)
    header_contents = blockwise.build_header(ArraySpec.of(data), pipeline, _extras_for_header(extras))
    header = json.dumps(header_contents, separators=(",", ":"))
    blocks, checksums = blockwise.encode(values, pipeline, block_shape, header)
    packed = Packed()
    packed._set_fields(
        spec=spec, pipeline=pipeline, blocks=blocks, _checksums=checksums, _header=header, _extras=extras
    )
    return packed


def _split_off_extras(array: Array, pipeline: Pipeline) -> tuple[Array, _Extras]:
    """Return the array whose elements are to be encoded, and the extras that turn it back into `array`."""
    extras: _Extras = {}
    filters, serializer, _ = split_by_role(pipeline.codecs)
    # The user's serializer may be able to encode a plain array of objects or strings without pickle.
    is_left_to_serializer = type(array) is np.ndarray and serializer is not None
    if _needs_pickle(array) and not is_left_to_serializer:
        if filters or serializer is not None:
            raise ConfigError(
                f"pack must pickle this {type(array).__name__} of {array.dtype} before compressing it, so no "
                "filter or serializer can apply: give compressors only"
            )
        array = np.frombuffer(pickle.dumps(array, protocol=5), BYTE)
        extras["pickled"] = array.size
    elif isinstance(array, np.ma.MaskedArray):
        extras["fill_value"] = _non_default_fill_value(array)
        extras["hard_mask"] = array.hardmask
        if array.mask is not np.ma.nomask:
            extras["mask"] = pack(array.mask)
        array = as_plain_view(array.data)
    if type(array) is not np.ndarray:
        extras["type"] = type(array)
    return array, extras


def _can_use_blocks(pipeline: Pipeline, values: Array, block_shape: Shape) -> bool:
    """Return whether the array may be split into blocks of this shape.

    It may, unless the codecs accept the whole array but refuse one of its blocks, as `Reshape` can. If they
    refuse the whole array too, the result is `True`, and encoding the blocks then raises the error.
    """

    def accepts(shape: Shape) -> bool:
        try:
            plan = validate_codecs(pipeline.codecs, ArraySpec(shape, values.dtype))
            return plan.first_error(Scope.ENCODING) is None
        except ConfigError:
            return False

    if block_shape == values.shape or not pipeline.codecs:
        return True
    # Along each axis a block has the full length, or the remainder if it is the last.
    lengths_by_axis = (
        {block_length, length % block_length or block_length}
        for length, block_length in zip(values.shape, block_shape, strict=True)
    )
    return all(map(accepts, itertools.product(*lengths_by_axis))) or not accepts(values.shape)


def _non_default_fill_value(array: "np.ma.MaskedArray") -> object:
    """Return a masked array's fill value, or `None` if it is NumPy's default.

    The default is not stored, because it may not fit the dtype, or even be comparable with it.
    """
    # Reading the public `fill_value` of an array that has none would set it in the caller's array.
    fill_value = array._fill_value  # type: ignore[attr-defined]
    if fill_value is None:
        return None
    default = np.ma.zeros(0, array.dtype).fill_value
    # Compare the two only if both or neither have an extension dtype, such as bfloat16.
    is_comparable = is_extension_dtype(fill_value.dtype) == is_extension_dtype(np.asarray(default).dtype)
    if is_comparable and np.array_equal(array.fill_value, default):
        return None
    return array.fill_value


def _extras_for_header(extras: _Extras) -> dict[str, object]:
    """Return the extras for the header, with a JSON stand-in for each value that JSON cannot hold."""
    result: dict[str, object] = dict(extras)
    if "type" in extras:
        result["type"] = True
    if "mask" in extras:
        result["mask"] = extras["mask"]._checksums.hex()
    if extras.get("fill_value") is not None:
        result["fill_value"] = repr(np.asarray(extras["fill_value"]).tolist())
    return result


def _choose_default_pipeline(array: Array) -> Pipeline:
    """Choose LZ4, which is about 1.5 times as fast, if it compresses a few samples nearly as well as zstd."""
    if array.nbytes < _MIN_SAMPLED_ARRAY_BYTES:
        return _SMALLER_PIPELINE
    sample_length = max(1, _SAMPLE_BYTES // array.itemsize)
    # `reshape` would copy all of a strided array, whereas a slice of `flat` copies only the sample.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat
    starts = np.linspace(0, array.size - sample_length, _SAMPLE_COUNT, dtype=int).tolist()
    samples = [flat[start : start + sample_length] for start in starts]
    faster_nbytes = sum(len(_FASTER_PIPELINE.encode(sample)) for sample in samples)
    smaller_nbytes = sum(len(_SMALLER_PIPELINE.encode(sample)) for sample in samples)
    return _FASTER_PIPELINE if faster_nbytes <= _MAX_SIZE_RATIO * smaller_nbytes else _SMALLER_PIPELINE


def _needs_pickle(array: Array) -> bool:
    """Return whether an array consists of more than its type, the bytes of its elements and a mask."""
    if type(array) is np.ma.MaskedArray:
        return _needs_pickle(array.data)
    return array.dtype.hasobject or has_own_pickling(as_plain_view(array))


def dumps(obj: object, codecs: Codec | CodecLike | Iterable[Codec | CodecLike] | None = None) -> bytes:
    """Pickle any object, and compress its arrays of 64 KiB or more as `pack` does.

    Args:
        obj: Anything that can be pickled.
        codecs: As for `pack`. A filter or serializer is skipped for each array that it does not accept.

    Returns:
        A pickle that plain `pickle.loads` reads, wherever codecjar is installed. The arrays come back
        unpacked.

    Raises:
        DataLossError: A value would not survive the codecs.

    Examples:
        >>> import pickle
        >>> import numpy as np
        >>> import codecjar as cj
        >>> message = cj.dumps({"name": "ramp", "values": np.arange(100_000)})
        >>> int(pickle.loads(message)["values"][-1])
        99999
    """
    buffer = io.BytesIO()
    _PackingPickler(buffer, None if codecs is None else Pipeline(codecs)).dump(obj)
    return buffer.getvalue()


class _PackingPickler(pickle.Pickler):
    """Pickles each large array as a call of `Packed.unpack`. A `pipeline` of `None` means the default."""

    def __init__(self, file: io.BytesIO, pipeline: Pipeline | None) -> None:
        super().__init__(file, protocol=5)
        self._pipeline = pipeline

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, np.ndarray):
            return NotImplemented
        if isinstance(obj, SharedArray):  # Pickle its values, as a reference would expire with its owner.
            obj = as_plain_view(obj)
        # An array of Python objects stays in this pickle, so that its elements keep their identity and any
        # arrays among them are packed. Variable-length strings (kind "T") also set `hasobject`.
        if obj.nbytes < _MIN_PACKED_BYTES or (obj.dtype.hasobject and obj.dtype.kind != "T"):
            if type(obj) is np.ndarray and not obj.flags.writeable and not obj.dtype.hasobject:
                # Protocol 5 would keep the array read-only, whereas unpacked arrays are writable.
                return obj.copy("K").__reduce_ex__(5)
            return NotImplemented
        return operator.methodcaller("unpack"), (pack(obj, self._select_codecs(obj)),)

    def _select_codecs(self, array: Array) -> Sequence[AnyCodec] | None:
        """Return those of the pipeline's codecs that accept an array, or `None` for the default codecs."""
        if self._pipeline is None:
            return None
        if _needs_pickle(array):
            _, _, compressors = split_by_role(self._pipeline.codecs)
            return select_applicable_codecs(compressors, ArraySpec(1, BYTE))
        return select_applicable_codecs(self._pipeline.codecs, ArraySpec(array.shape, array.dtype))
