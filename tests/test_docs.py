"""Run the ``python`` blocks of the README and of each page of the manual, as a reader would.

A page's blocks run in order, in one namespace and one empty folder. A block that cannot run here,
such as one that needs a cluster, is fenced ``py``, and need only parse.

One page: ``pytest "tests/test_docs.py::test_page_runs[heads]"``.
"""

import inspect
import re
import textwrap
from functools import reduce
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest
import torch

import pyrouq as uq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """The page's blocks, compiled so that a traceback shows the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        if fence[2] == language:
            above = "\n" * text.count("\n", 0, fence.start(3))
            yield compile(above + textwrap.dedent(fence[3]), str(page), "exec")


def pages_with(language):
    found = [page for page in PAGES if f"```{language}\n" in page.read_text(encoding="utf-8")]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.stem)


def run(page):
    namespace = {"__name__": "__main__"}
    try:
        with torch.random.fork_rng(), pyro.get_param_store().scope():
            # A page that builds a net without a seed must not pass or fail by chance.
            torch.manual_seed(0)
            for block in blocks(page, "python"):
                exec(block, namespace)
    finally:
        plt.close("all")
    return namespace


@pytest.mark.slow
@pages_with("python")
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYROUQ_DATA", raising=False)
    assert set(run(page)) > {"__name__", "__builtins__"}, "no block was found"


@pages_with("py")
def test_blocks_that_cannot_run_parse(page):
    assert list(blocks(page, "py"))


def test_blocks_share_names_and_fail_at_their_own_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 0\n```\n\n```py\na = 1\n```\n\n  ```python\n  1 / a\n  ```\n")
    with pytest.raises(ZeroDivisionError) as raised:
        run(page)
    assert (raised.traceback[-1].path, raised.traceback[-1].lineno + 1) == (page, 10)


def named(path):
    """What ``uq.<path>`` is."""
    return reduce(getattr, path.split("."), uq)


def public_names(module=uq, prefix=""):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_names(value, f"{prefix}{name}.")
        elif not prefix or getattr(uq, name, None) is not value:
            yield prefix + name


def test_the_reference_has_exactly_the_public_names():
    text = "".join(
        page.read_text(encoding="utf-8") for page in PAGES if page.parent.name == "reference"
    )
    listed = re.findall(r"^::: pyrouq\.(\S+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(public_names())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_names_and_keywords_in_the_prose_exist(page):
    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    for path, arguments in re.findall(r"\buq\.(\w+(?:\.\w+)*)(\([^()`]*)?", prose):
        value = named(path)
        if keywords := set(re.findall(r"(\w+)=", arguments)):
            known = inspect.signature(value).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
            assert takes_any or keywords <= set(known), f"uq.{path}{arguments})"
