"""The course runs, says true things about its output, and has notebooks that match its scripts."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jupytext
import matplotlib.pyplot as plt
import pytest
import torch

from tests import tutorial_claims

COURSE = Path(__file__).parents[1] / "tutorials"
LESSONS = sorted(COURSE.glob("[0-9][0-9]_*.py"))
SCRIPTS = LESSONS + [COURSE / "solutions" / lesson.name for lesson in LESSONS]


def short(script):
    return str(script.relative_to(COURSE).with_suffix(""))


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS, ids=short)
def test_a_lesson_and_its_solution_run_and_their_claims_hold(lesson, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    false = []
    for kind, script in {"lesson": lesson, "solution": COURSE / "solutions" / lesson.name}.items():
        with torch.random.fork_rng():
            variables = SimpleNamespace(**runpy.run_path(str(script)))
        claims = getattr(tutorial_claims, f"{kind}_{lesson.name[:2]}")(variables)
        false += [f"{kind}: {claim}" for claim, holds in claims if not holds]
    assert not false


@pytest.mark.parametrize("script", SCRIPTS, ids=short)
def test_a_notebook_is_its_script_executed(script):
    path = script.with_suffix(".ipynb")
    written, built = (jupytext.read(file).cells for file in (script, path))
    assert [(c.cell_type, c.source) for c in built] == [(c.cell_type, c.source) for c in written], (
        "Run: python tutorials/build.py --changed"
    )
    for cell in built:
        if cell.cell_type == "code":
            pictures = sum("image/png" in output.get("data", ()) for output in cell.outputs)
            text = "".join(output.get("text", "") for output in cell.outputs)
            assert pictures == cell.source.count("plt.show()")
            assert text or "print(" not in cell.source
            assert not re.search(r"/\w+/\S+\.py", text), "An output holds a local path."
    assert path.stat().st_size < 400_000


def test_the_outline_lists_every_lesson_and_links_lead_somewhere():
    outline = COURSE / "README.md"
    assert len(LESSONS) == 12
    for script in SCRIPTS:
        assert f"({short(script)}.ipynb)" in outline.read_text(encoding="utf-8")
    for page in [outline, *SCRIPTS]:
        for link in re.findall(r"\]\(([\w./]+\.(?:md|ipynb|py))", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
