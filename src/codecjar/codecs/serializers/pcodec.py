"""`PCodec`: lossless compression made for numbers."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np

from codecjar._libraries import import_library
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
    """Pcodec, often the smallest lossless choice for numbers. Stored as `numcodecs.pcodec`.

    Takes integers, floats and dates of 2, 4 or 8 bytes. Needs the extra `pcodec`, in every reader too.

    Attributes:
        level: From 0 to 12.
        mode_spec: `"auto"` looks for structure such as a common multiple; `"classic"` doesn't.
        delta_spec: `"auto"`, `"no_op"`, `"try_consecutive"` or `"try_lookback"`.
        paging_spec: Always `"equal_pages_up_to"`.
        delta_encoding_order: From 0 to 7. `"try_consecutive"` needs it.
        equal_pages_up_to: The most elements in a page.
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
        if self.delta_spec == "none":  # numcodecs' older spelling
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
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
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
        standalone, result = self._standalone(), np.empty(spec.size, spec.dtype.newbyteorder("="))
        try:
            progress = standalone.simple_decompress_into(bytes(data), _as_numbers(result))
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's panic is no `Exception`, and has no module
                raise
            raise ValueError(str(error)) from error
        if not progress.finished:
            raise ValueError(f"it holds more than the {result.size} elements that belong")
        if progress.n_processed != result.size:
            raise ValueError(f"it holds {progress.n_processed} elements where {result.size} belong")
        return result.reshape(spec.shape)

    def _standalone(self) -> Any:
        self._traits.import_library()
        return import_library("pcodec.standalone")  # before pcodec 1.1 it is no attribute of the package


def _as_numbers(values: Array) -> Array:
    return values.view(np.int64) if values.dtype.kind in "mM" else values.view(values.dtype.str)
