"""Imports point down the table in docs/code.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "pyrofed"


def heights():
    """Each module or folder at the top of the package → its row, counted from the bottom."""
    table = (ROOT / "docs/code.md").read_text("utf-8").split("| Place |")[1].split("\n\n")[0]
    return {
        place: height
        for height, row in enumerate(reversed(table.splitlines()[2:]))
        for place in re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1])
    }


def imported(path):
    """The places that a file imports, also within functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, place, *_ = f"{prefix}{alias.name}.public".split(".")
                if package == "pyrofed" and place != "__version__":
                    yield place


def test_imports_point_down_the_map_of_the_code():
    height = heights()
    places = {
        path: path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for path in PACKAGE.rglob("*.py")
        if path.parent != PACKAGE or not path.name.startswith("__")
    }
    assert set(places.values()) == height.keys()
    upward = [
        f"{path.relative_to(ROOT)} imports {other}"
        for path, place in places.items()
        for other in imported(path)
        if height.get(other, height["public"]) > height[place]
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                graph[module] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
            elif isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
    # It raises a CycleError that lists the circle.
    assert paths.keys() <= set(TopologicalSorter(graph).static_order())
