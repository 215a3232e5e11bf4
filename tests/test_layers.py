"""Imports run down the list of layers, never up; and the public names all exist."""

import ast
from pathlib import Path

import pytest

import pyrouq as uq

LAYERS = [
    {"__main__"},
    {"cli"},
    {"estimators"},
    {"reporting"},
    {"plots"},
    {"checks"},
    {"posthoc"},
    {"fitting"},
    {"inference"},
    {"gp", "program"},
    {"bnn"},
    {"supervised"},
    {"prediction", "compiler"},
    {"heads"},
    {"protocols"},
    {"data"},
    {"core"},
    {"errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ROOT = Path(uq.__file__).parent


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            paths = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (path.split(".")[1] for path in paths if path.startswith("pyrouq."))


def imports():
    for file in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        part = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for other in set(imported_parts(file)) & (DEPTH.keys() - {part}):
            yield part, other, str(file.relative_to(ROOT))


def test_imports_only_run_down():
    assert [(file, other) for part, other, file in imports() if DEPTH[other] <= DEPTH[part]] == []


def test_methods_know_no_model_and_no_head():
    known = {other for part, other, _ in imports() if part == "inference"}
    assert "protocols" in known
    assert not known & {"bnn", "gp", "heads", "supervised", "program"}


@pytest.mark.parametrize("name", uq.__all__)
def test_each_public_name_exists_and_is_documented(name):
    assert getattr(uq, name).__doc__
