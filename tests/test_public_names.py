"""The names that the package exports."""

import ast
import importlib
from pathlib import Path

import tensorprint as tp


def test_type_checkers_see_the_names_that_load():
    nodes = ast.walk(ast.parse(Path(tp.__file__).read_text()))
    imported = {
        alias.asname: node.module
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tensorprint")
        for alias in node.names
    }
    assert sorted(imported) == tp.__all__
    for name, module in imported.items():
        assert getattr(importlib.import_module(module), name) is getattr(tp, name)
