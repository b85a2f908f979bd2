"""The public functions are documented in full, and the examples in all docstrings run."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import codecjar as cj

PACKAGE = Path(cj.__file__).parent
FUNCTIONS = [value for name in cj.__all__ if inspect.isfunction(value := getattr(cj, name))]


def docstrings_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                docstring = ast.get_docstring(node) or ""
                if ">>>" in docstring:
                    yield pytest.param(module, docstring, id=f"{module}.{getattr(node, 'name', '')}")


@pytest.mark.parametrize(("module", "docstring"), list(docstrings_with_examples()))
def test_an_example_in_a_docstring_runs(module, docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(vars(importlib.import_module(module)))
    test = doctest.DocTestParser().get_doctest(docstring, names, module, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("function", [*FUNCTIONS, cj.testing.check_codec], ids=lambda each: each.__name__)
def test_a_public_function_documents_its_arguments_and_its_result(function):
    signature, docstring = inspect.signature(function), inspect.getdoc(function)
    documented = re.findall(r"^    \**(\w+):", docstring, re.M)
    assert [name for name in signature.parameters if name not in documented] == []
    assert ("Returns:" in docstring) == (signature.return_annotation is not None)
