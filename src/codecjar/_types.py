"""Names for the types of values that appear all over the package."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

JSON: TypeAlias = "bool | int | float | str | Sequence[JSON] | Mapping[str, JSON] | None"
"""Any value that JSON can hold."""

JSONObject: TypeAlias = dict[str, JSON]
"""A metadata document, a codec's configuration, or attributes as they are stored."""

Element: TypeAlias = np.generic | bool | int | float | complex | str | bytes
"""One element of an array, such as its fill value."""
