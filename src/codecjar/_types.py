"""Names for the types of values that appear all over the package."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    JSON: TypeAlias = "bool | int | float | str | Sequence[JSON] | Mapping[str, JSON] | None"
else:  # `typing.get_type_hints` could not resolve the recursion from another module.
    JSON = bool | int | float | str | Sequence | Mapping | None
"""Any value that JSON can hold."""

JSONObject: TypeAlias = dict[str, JSON]
"""A metadata document, a codec's configuration, or attributes as they are stored."""

Element: TypeAlias = np.generic | bool | int | float | complex | str | bytes
"""One element of an array, such as its fill value."""
