"""Lets pickles from codecjar 0.1.0 and 0.2.0 load, although the modules that they name have moved.

A pickle refers to a function or a class by its module and its name. Since 0.3.0 that module is always the
top-level `codecjar`, which exposes every such name. So each old module only has to be an alias of `codecjar`.
"""

import sys


def keep_old_modules(package: str, names: list[str]) -> None:
    """Make each of a package's former modules importable, as an alias of `codecjar`.

    The package calls this from its `__init__.py`, which Python runs before it looks for a module inside.
    """
    for name in names:
        sys.modules[f"{package}.{name}"] = sys.modules["codecjar"]


def moved_function(package: str, name: str) -> object:
    """Implement `__getattr__` for a package that used to be a module with a function of the same name.

    For example, an old pickle may name the function `convert` in `codecjar.tools.convert`.
    """
    if name != package.rpartition(".")[2]:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(sys.modules["codecjar"], name)
