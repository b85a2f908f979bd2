"""Keeps the pickles of codecjar 0.1.0 and 0.2.0 loading although the modules that they name have moved.

A pickle refers to a function or a class by its module and its name. Since 0.3.0 that module is always
`codecjar` itself, which has every such name. So an old module needs only to be an alias of `codecjar`.
"""

import sys


def keep_old_modules(package: str, names: list[str]) -> None:
    """Make modules that a package no longer has importable. Its `__init__` calls this."""
    for name in names:
        sys.modules[f"{package}.{name}"] = sys.modules["codecjar"]


def moved_function(package: str, name: str) -> object:
    """Answer `__getattr__` for a package that used to be a module with one function of the same name."""
    if name != package.rpartition(".")[2]:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(sys.modules["codecjar"], name)
