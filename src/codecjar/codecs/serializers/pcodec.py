"""`PCodec`: lossless compression that is designed for numbers."""

from collections.abc import Iterator
from types import ModuleType
from typing import Literal, Self

import numpy as np

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.traits import Goal
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike


class PCodec(
    ArrayBytesCodec,
    codec_name="pcodec",
    stored_as="numcodecs.pcodec",
    format_2_id="pcodec",
    readers="zarr-python with pcodec",
    needs="pcodec>=1.0.4",
    extra="pcodec",
    encoding_only=(
        "level",
        "mode_spec",
        "delta_encoding_order",
        "delta_spec",
        "paging_spec",
        "equal_pages_up_to",
    ),
):
    """Lossless compression with Pcodec, which is often the smallest lossless choice for numbers.

    It takes integers, floats, dates and durations of 2, 4 or 8 bytes, and needs no compressor after it.

    It is stored as `numcodecs.pcodec`, which zarr-python reads if pcodec is installed. codecjar needs that
    library too: install `codecjar[pcodec]`.

    Attributes:
        level: From 0 (fastest) to 12 (smallest).
        mode_spec: `"auto"` looks for structure in the values, such as a common factor. `"classic"` does not.
        delta_spec: The delta encoding: `"auto"`, `"no_op"`, `"try_consecutive"` or `"try_lookback"`.
        paging_spec: How to split a chunk into pages. The only choice is `"equal_pages_up_to"`.
        delta_encoding_order: How many times to take consecutive differences, from 0 to 7. It is required with
            `"try_consecutive"`, and not allowed with `"no_op"` or `"try_lookback"`.
        equal_pages_up_to: The maximum number of elements in a page.

    Raises:
        ConfigError: An argument is invalid, or the dtype is not supported.
        MissingDependencyError: pcodec is not installed.
        CorruptDataError: On reading, a chunk cannot be decompressed.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.arange(1000), serializer=cj.PCodec(), compressors=None)
        >>> array[:3]
        array([0, 1, 2])
    """

    level: int = 8
    mode_spec: Literal["auto", "classic"] = "auto"
    delta_spec: Literal["auto", "no_op", "none", "try_consecutive", "try_lookback"] = "auto"
    paging_spec: Literal["equal_pages_up_to"] = "equal_pages_up_to"
    delta_encoding_order: int | None = None
    equal_pages_up_to: int = 262144

    def __post_init__(self) -> None:
        params.check_integer(self, "level", 0, 12)
        params.check_choice(self, "mode_spec", ("auto", "classic"))
        if self.delta_spec == "none":  # the name in older versions of numcodecs
            params.set_fields(self, delta_spec="no_op")
        params.check_choice(self, "delta_spec", ("auto", "no_op", "try_consecutive", "try_lookback"))
        params.check_choice(self, "paging_spec", ("equal_pages_up_to",))
        params.check_integer(
            self, "delta_encoding_order", 0, 7, optional=self.delta_spec != "try_consecutive"
        )
        if self.delta_encoding_order is not None and self.delta_spec in ("no_op", "try_lookback"):
            params.raise_invalid(self, "delta_encoding_order", f"None with delta_spec={self.delta_spec!r}")
        params.check_integer(self, "equal_pages_up_to", 1, 1 << 24)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "level", 0, 12)
        params.clamp_stored(config, "equal_pages_up_to", 1, 1 << 24)
        params.parse_numbers(config, "delta_encoding_order")

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before or goal.has_lossy_before:
            yield cls()

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iufmM" or spec.dtype.itemsize not in (2, 4, 8):
            message = f"PCodec needs numbers or dates of 2, 4 or 8 bytes, not {spec.dtype}: use Zstd instead"
            raise ConfigError(message, codec=self._display_name)

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return 2 * spec.nbytes + 256 * (spec.size // self.equal_pages_up_to) + (1 << 20)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        return (6 << 20) + spec.nbytes if encoding else 0

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        pcodec = self._traits.import_library()
        if self.delta_encoding_order is None:
            delta = getattr(pcodec.DeltaSpec, self.delta_spec)()
        else:
            delta = pcodec.DeltaSpec.try_consecutive(self.delta_encoding_order)
        config = pcodec.ChunkConfig(
            compression_level=self.level,
            mode_spec=getattr(pcodec.ModeSpec, self.mode_spec)(),
            delta_spec=delta,
            paging_spec=pcodec.PagingSpec.equal_pages_up_to(self.equal_pages_up_to),
        )
        values = np.require(data, data.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
        result: BytesLike = self._standalone().simple_compress(_as_numbers(values), config)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        standalone = self._standalone()
        result = np.empty(spec.size, spec.dtype.newbyteorder("="))
        try:
            progress = standalone.simple_decompress_into(bytes(data), _as_numbers(result))
        except BaseException as error:
            # Damaged data can make the Rust code panic. That exception is not an `Exception`, and its class
            # cannot be imported, so only its name identifies it.
            if type(error).__name__ != "PanicException":
                raise
            raise ValueError(str(error)) from error
        if not progress.finished:
            raise ValueError(f"it holds more than the expected {result.size} elements")
        if progress.n_processed != result.size:
            raise ValueError(f"it holds {progress.n_processed} elements instead of {result.size}")
        return result.reshape(spec.shape)

    def _standalone(self) -> ModuleType:
        """Import `pcodec.standalone`, which is not an attribute of the package before pcodec 1.1."""
        self._traits.import_library()  # checks the version, and names the extra to install
        standalone: ModuleType = import_library("pcodec.standalone")
        return standalone


def _as_numbers(values: Array) -> Array:
    """View an array with a dtype that pcodec accepts. Dates and durations become int64."""
    return values.view(np.int64) if values.dtype.kind in "mM" else values.view(values.dtype.str)
