"""The results of `compare`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ArrayComparison:
    """How one array differs between the two sides of a comparison.

    Errors are in physical units, and are measured over the elements that have a value on both sides.

    Attributes:
        max_error: The largest absolute error. It is infinite if the shapes differ, or if any text or records
            differ.
        rms_error: The root mean square of the errors.
        changed: How many values differ.
        masks_changed: How many elements are missing on one side only.
        worst: The index of the largest error. If no value differs, it is the index of the first element that
            is missing on one side only, and if there is none, it is `None`.
        bound: The error that is allowed.
        differences: Descriptions of what else differs: the shape, the dtype, the dimensions or attributes.
        recorded_error: The bound that `convert` recorded on either side, if any. It is allowed only with
            `max_error="recorded"`.
    """

    __module__ = "codecjar"

    max_error: float = 0.0
    rms_error: float = 0.0
    changed: int = 0
    masks_changed: int = 0
    worst: tuple[int, ...] | None = None
    bound: float = 0.0
    differences: tuple[str, ...] = ()
    recorded_error: float | None = None

    @property
    def ok(self) -> bool:
        """Whether every error is within the bound, and nothing else differs."""
        return self.max_error <= self.bound and not self.masks_changed and not self.differences


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. An array that is in no group has the path `""`.

    Attributes:
        arrays: How each array that both sides have differs, by path.
        only_in_first: The paths of the arrays and groups that the second side lacks.
        only_in_second: The paths of the arrays and groups that the first side lacks.
        groups: Descriptions of how the attributes of groups differ, by path.
        not_compared: The name of everything that could not be compared, with the reason. An array that is
            listed here also counts as a difference. An attribute or a link does not.
        absent_steps: With `concat_dim`, for each source that the store doesn't hold in full, how many of its
            steps along that dimension the store lacks. This counts as a difference.
        covered_steps: With `concat_dim`, how many of the store's steps the sources have.
        store_steps: With `concat_dim`, how many steps the store has.
    """

    __module__ = "codecjar"

    arrays: dict[str, ArrayComparison] = field(default_factory=dict)
    only_in_first: tuple[str, ...] = ()
    only_in_second: tuple[str, ...] = ()
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    not_compared: tuple[str, ...] = ()
    absent_steps: dict[str, int] = field(default_factory=dict)
    covered_steps: int | None = None
    store_steps: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        Comparison.__init__(self, **state)  # supplies defaults for the fields that an older pickle lacks

    @property
    def coverage(self) -> float | None:
        """With `concat_dim`, the fraction of the store's steps that were compared with a source."""
        if self.covered_steps is None or self.store_steps is None:
            return None
        return self.covered_steps / self.store_steps if self.store_steps else 0.0

    @property
    def ok(self) -> bool:
        """Whether nothing differs except values, and each value is within its array's bound."""
        has_same_structure = not (
            self.only_in_first or self.only_in_second or self.groups or self.absent_steps
        )
        return has_same_structure and all(array.ok for array in self.arrays.values())
