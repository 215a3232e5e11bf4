"""Imports run down the list of layers, never up or in a circle; public names are documented."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import pyrouq as uq
from tests.test_docs import named, public_names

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
    {"beliefs", "noisy_inputs"},
    {"prediction", "compiler"},
    {"heads"},
    {"protocols"},
    {"data"},
    {"core"},
    {"errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ROOT = Path(uq.__file__).parent


def module_name(file):
    return ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(file): file.read_text(encoding="utf-8") for file in ROOT.rglob("*.py")}


def imported(source, modules):
    """Every module that it imports: at the top, in a function, or only for its types."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def import_graph(sources):
    """The top package is left out: it imports lazily, and gives the others only its version."""
    modules = sources.keys() - {"pyrouq"}
    return {name: set(imported(sources[name], modules)) & modules for name in modules}


def imports():
    for name, others in import_graph(SOURCES).items():
        part = name.split(".")[1]
        yield from ((part, o.split(".")[1], name) for o in others if o.split(".")[1] != part)


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph(SOURCES)
    assert "pyrouq.fitting.state" in graph["pyrouq.fitting.result"]
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "back",
    [
        "from pyrouq.a.b import name",
        "def later():\n    from pyrouq.a import b",
        "if TYPE_CHECKING:\n    import pyrouq.a.b",
    ],
)
def test_a_circle_is_seen_however_it_is_written(back):
    graph = import_graph({"pyrouq.a.b": "from pyrouq.a import c", "pyrouq.a.c": back})
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_imports_only_run_down():
    assert [(file, other) for part, other, file in imports() if DEPTH[other] <= DEPTH[part]] == []


def test_methods_know_no_model_and_no_head():
    known = {other for part, other, _ in imports() if part == "inference"}
    assert "protocols" in known
    assert not known & {"bnn", "gp", "heads", "supervised", "program"}


@pytest.mark.parametrize("path", list(public_names()))
def test_each_public_name_has_a_docstring_of_its_own(path):
    value = named(path)
    text = vars(value).get("__doc__") if isinstance(value, type) else value.__doc__
    # A dataclass with no docstring is given its signature as one.
    assert text and not text.startswith(f"{value.__name__}(")
    assert text.splitlines()[0].endswith((".", "?"))


def test_no_module_uses_the_cached_property_that_can_deadlock():
    files = Path(__file__).parents[1].glob("pyrouq/**/*.py")
    assert not [f for f in files if re.search("functools import .*cached_pr", f.read_text("utf-8"))]
