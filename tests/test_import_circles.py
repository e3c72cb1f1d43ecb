"""import-linter holds the layers. This holds what is within each."""

import ast
from pathlib import Path

import numpy
from scipy.sparse.csgraph import connected_components

import dynchain


def imported_by(path, modules):
    """Inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{x.name}") in modules else node.module for x in node.names)


def test_only_variables_and_their_graph_import_each_other():
    root = Path(dynchain.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    imports = [set(imported_by(path, paths)) for path in paths.values()]
    _, circles = connected_components(numpy.array([[x in each for x in paths] for each in imports]), True, "strong")
    in_circles = {name for name, size in zip(paths, numpy.bincount(circles)[circles]) if size > 1}
    assert in_circles == {f"dynchain.core.{x}" for x in ("variable", "variable_node", "function_node", "backward_pass")}
