"""`pack`, `Packed` and `dumps`: large arrays, compressed for the trip."""

import io
import itertools
import json
import operator
import pickle
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from codecjar._array_likes import as_lossless_array, has_own_pickling
from codecjar.codecs.compressors.blosc import Blosc
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core.buffers import BYTE, as_flat_bytes
from codecjar.core.coerce import split_by_role
from codecjar.errors import ConfigError
from codecjar.pipeline.pipeline import Pipeline, check_out_array
from codecjar.spec import Array, ArraySpec, BytesLike, is_extension_dtype
from codecjar.transport import blocks as blockwise
from codecjar.transport.sharing import SharedArray, as_plain_view
from codecjar.validation.applicable import select_applicable_codecs
from codecjar.validation.plan import Scope
from codecjar.validation.validate import validate_codecs

_VERSION = 1
_FASTER, _SMALLER = Pipeline(Blosc("lz4", 9)), Pipeline([Shuffle(), Zstd(-1)])
_WORTH_A_TRIAL = 4 << 20
_SMALLEST_PACKED = 1 << 16


@dataclass(frozen=True, init=False, repr=False)
class Packed:
    """A compressed array, made by `pack`: an immutable value that pickles under every protocol.

    Under protocol 5 its blocks can travel out of band. `numpy.asarray` unpacks it.

    Attributes:
        spec: The shape and dtype of the array.
        pipeline: The codecs that each block went through.
        blocks: The encoded blocks.
    """

    __module__ = "codecjar"

    spec: ArraySpec
    pipeline: Pipeline
    blocks: tuple[BytesLike, ...] = field(hash=False)
    _checksums: bytes
    _header: str
    _extras: dict[str, Any] = field(compare=False)

    @property
    def nbytes(self) -> int:
        """The size of the blocks, a mask's included."""
        mask = self._extras.get("mask")
        return sum(map(len, self.blocks)) + (0 if mask is None else int(mask.nbytes))

    def unpack(self, *, out: Array | None = None) -> Array:
        """Return the array, writable, with the type that it had.

        Args:
            out: An array of that shape and dtype to fill and return; a masked one if the packed one was.

        Raises:
            CorruptDataError: It was damaged on the way.
        """
        extras = self._extras
        if out is not None:
            check_out_array(out, self.spec)
            if "fill_value" in extras and not isinstance(out, np.ma.MaskedArray):
                raise ConfigError("this array has a mask, which out cannot hold: pass a masked array")
        if "pickled" in extras:
            array: Array = pickle.loads(self._decode(ArraySpec(extras["pickled"], BYTE), None).data)
        else:
            array = self._decode(self.spec, None if out is None else np.asarray(out)).view(
                extras.get("type", np.ndarray)
            )
        mask = extras["mask"].unpack() if "mask" in extras else np.ma.nomask
        if out is None:
            if "fill_value" not in extras:
                return array
            return np.ma.MaskedArray(
                array, mask, fill_value=extras["fill_value"], hard_mask=extras["hard_mask"]
            )
        if "pickled" in extras:
            out[...] = array
        elif isinstance(out, np.ma.MaskedArray):
            hard = out.hardmask
            out.soften_mask().mask = mask
            out = out.harden_mask() if hard else out
        return out

    def _decode(self, spec: ArraySpec, out: Array | None) -> Array:
        blockwise.check_header(
            self._header, blockwise.build_header(spec, self.pipeline, _spelled(self._extras))
        )
        order, edges = self._extras["order"], self._extras["block"]
        out = np.empty(spec.shape, spec.dtype, order) if out is None else out
        blockwise.decode(
            self.blocks, self._checksums, self.pipeline, edges, self._header, out.T if order == "F" else out
        )
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ConfigError("a packed array has no values to view: allow a copy, or call unpack")
        return self.unpack() if dtype is None else self.unpack().astype(dtype, copy=False)

    def __sizeof__(self) -> int:
        """dask goes by this when it places data and spills it."""
        return object.__sizeof__(self) + self.nbytes + len(self._checksums) + len(self._header)

    def __repr__(self) -> str:
        return f"<Packed {self.spec.dtype} {self.spec.shape} in {self.nbytes:,} bytes>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = {item.name.lstrip("_"): getattr(self, item.name) for item in fields(self)}
        wrap: Any = pickle.PickleBuffer if operator.index(protocol) >= 5 else bytes
        return Packed, (), {**state, "blocks": [wrap(block) for block in self.blocks], "version": _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ConfigError("this array was packed by a newer codecjar: upgrade codecjar here")
        vars(self).update({item.name: state[item.name.lstrip("_")] for item in fields(self)})
        vars(self)["blocks"] = tuple(map(as_flat_bytes, state["blocks"]))


def pack(array: Any, codecs: Any = None) -> Packed:
    """Compress an array of any size, layout and dtype, in parallel blocks.

    Args:
        array: Any array that NumPy can pickle.
        codecs: By default, fast lossless ones. Checksums are added in any case.

    Raises:
        ConfigError: The codecs cannot take this array.
        DataLossError: A value would not come back, or would change as a list or a table became one array.
    """
    array, pipeline = as_plain_view(as_lossless_array(array, "pack")), Pipeline(codecs)
    spec, extras = ArraySpec.of(array), dict[str, Any]()
    filters, serializer, _ = split_by_role(pipeline.codecs)
    if _needs_pickle(array) and not (type(array) is np.ndarray and serializer is not None):
        if filters or serializer is not None:
            raise ConfigError(
                f"this {type(array).__name__} of {array.dtype} is pickled first: give compressors only"
            )
        array = np.frombuffer(pickle.dumps(array, 5), BYTE)
        extras["pickled"] = array.size
    elif isinstance(array, np.ma.MaskedArray):
        extras.update(fill_value=_chosen_fill_value(array), hard_mask=array.hardmask)
        if array.mask is not np.ma.nomask:
            extras["mask"] = pack(array.mask)
        array = as_plain_view(array.data)
    if type(array) is not np.ndarray:
        extras["type"] = type(array)
    order = "F" if np.isfortran(array) else "C"
    values = np.asarray(array).T if order == "F" else np.asarray(array)
    edges = blockwise.choose_block_shape(values.shape, values.itemsize)
    if not _suits_blocks(pipeline, values, edges):
        edges = tuple(max(length, 1) for length in values.shape)
    extras.update(order=order, block=edges)
    pipeline = _default_for(values) if codecs is None else pipeline
    header = json.dumps(
        blockwise.build_header(ArraySpec.of(array), pipeline, _spelled(extras)), separators=(",", ":")
    )
    blocks, checksums = blockwise.encode(values, pipeline, edges, header)
    packed = Packed()
    vars(packed).update(spec=spec, pipeline=pipeline, blocks=blocks, _checksums=checksums, _header=header)
    vars(packed)["_extras"] = extras
    return packed


def _suits_blocks(pipeline: Pipeline, values: Array, edges: tuple[int, ...]) -> bool:
    """Say whether to pack in blocks. Codecs such as `Reshape` may suit only the whole array's shape."""

    def takes(shape: tuple[int, ...]) -> bool:
        with suppress(ConfigError):
            return (
                validate_codecs(pipeline.codecs, ArraySpec(shape, values.dtype)).first_error(Scope.ENCODING)
                is None
            )
        return False

    if edges == values.shape or not pipeline.codecs:
        return True
    lengths = ({edge, length % edge or edge} for length, edge in zip(values.shape, edges, strict=True))
    return all(map(takes, itertools.product(*lengths))) or not takes(values.shape)


def _chosen_fill_value(array: Any) -> Any:
    """Return it, or `None` for NumPy's default, which may not fit the dtype or even compare with it."""
    if array._fill_value is None:  # asking for `fill_value` would set it
        return None
    default = np.ma.zeros(0, array.dtype).fill_value
    is_comparable = is_extension_dtype(array._fill_value.dtype) == is_extension_dtype(
        np.asarray(default).dtype
    )
    return None if is_comparable and np.array_equal(array.fill_value, default) else array.fill_value


def _spelled(extras: dict[str, Any]) -> dict[str, Any]:
    """Return the extras as JSON values that change if they do."""
    result = dict(extras)
    if "type" in extras:
        result["type"] = True
    if "mask" in extras:
        result["mask"] = extras["mask"]._checksums.hex()
    if extras.get("fill_value") is not None:
        result["fill_value"] = repr(np.asarray(extras["fill_value"]).tolist())
    return result


def _default_for(array: Array) -> Pipeline:
    """Choose LZ4, which is half as fast again, if it does nearly as well as zstd on a few samples."""
    if array.nbytes < _WORTH_A_TRIAL:
        return _SMALLER
    count = max(1, (1 << 16) // array.itemsize)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat
    samples = [
        flat[start : start + count] for start in np.linspace(0, array.size - count, 4, dtype=int).tolist()
    ]
    faster, smaller = (
        sum(len(pipeline.encode(sample)) for sample in samples) for pipeline in (_FASTER, _SMALLER)
    )
    return _FASTER if faster <= 1.18 * smaller else _SMALLER


def _needs_pickle(array: Array) -> bool:
    """Say whether there is more to the array than its type, its memory and a mask."""
    if type(array) is np.ma.MaskedArray:
        return _needs_pickle(array.data)
    return array.dtype.hasobject or has_own_pickling(as_plain_view(array))


def dumps(obj: Any, codecs: Any = None) -> bytes:
    """Pickle any object, with its arrays of 64 KiB or more packed. Plain `pickle.loads` reads the result.

    Args:
        obj: Anything that pickles.
        codecs: As for `pack`. A filter or serializer is skipped for an array whose dtype it refuses.

    Raises:
        DataLossError: A value would not come back.
    """
    buffer = io.BytesIO()
    _PackingPickler(buffer, None if codecs is None else Pipeline(codecs)).dump(obj)
    return buffer.getvalue()


class _PackingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, pipeline: Pipeline | None) -> None:
        super().__init__(file, 5)
        self._pipeline = pipeline

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, np.ndarray):
            return NotImplemented
        if isinstance(obj, SharedArray):  # a reference would not outlive its owner
            obj = as_plain_view(obj)
        # Objects stay in this pickle, so that shared ones stay shared and arrays among them are packed.
        if obj.nbytes < _SMALLEST_PACKED or (obj.dtype.hasobject and obj.dtype.kind != "T"):
            read_only = type(obj) is np.ndarray and not obj.flags.writeable and not obj.dtype.hasobject
            return obj.copy("K").__reduce_ex__(5) if read_only else NotImplemented
        return operator.methodcaller("unpack"), (pack(obj, self._codecs_for(obj)),)

    def _codecs_for(self, array: Array) -> list[Any] | None:
        if self._pipeline is None:
            return None
        if _needs_pickle(array):
            return select_applicable_codecs(split_by_role(self._pipeline.codecs)[2], ArraySpec(1, BYTE))
        return select_applicable_codecs(self._pipeline.codecs, ArraySpec(array.shape, array.dtype))
