"""The course runs, says true things about its output, and has notebooks that match its scripts."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jupytext
import markdown
import matplotlib.pyplot as plt
import pytest
import torch

from tests import tutorial_claims

ROOT = Path(__file__).parents[1]
COURSE = ROOT / "tutorials"
LESSONS = sorted(COURSE.glob("[0-9][0-9]_*.py"))
SCRIPTS = LESSONS + [COURSE / "solutions" / lesson.name for lesson in LESSONS]


def short(script):
    return str(script.relative_to(COURSE).with_suffix(""))


def assert_marks(script, printed):
    """A solution's three answers are right, and a lesson's are still to be given."""
    verdict = "no answer yet." if script in LESSONS else "right."
    wanted = [f"Exercise {int(script.name[:2])}.{part}: {verdict}" for part in (1, 2, 3)]
    assert re.findall(r"^Exercise \d.*", printed, re.MULTILINE) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(SCRIPTS, key=lambda path: path.name), ids=short)
def test_it_runs_and_its_claims_hold(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(COURSE)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    with torch.random.fork_rng():
        variables = SimpleNamespace(**runpy.run_path(str(script)))
    assert_marks(script, capsys.readouterr().out)
    kind = "lesson" if script in LESSONS else "solution"
    claims = getattr(tutorial_claims, f"{kind}_{script.name[:2]}")(variables)
    assert not [claim for claim, holds in claims if not holds]


@pytest.mark.slow
def test_the_solutions_find_the_course_from_their_own_folder():
    code = "from course import DATA, check; check('6.1', ess=3600); print(DATA)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=COURSE / "solutions", text=True
    )
    assert printed.splitlines() == ["Exercise 6.1: right.", str(COURSE.resolve() / "data")]


@pytest.mark.parametrize("script", SCRIPTS, ids=short)
def test_a_notebook_is_its_script_executed(script):
    path = script.with_suffix(".ipynb")
    written, built = (jupytext.read(file).cells for file in (script, path))
    assert [(c.cell_type, c.source) for c in built] == [(c.cell_type, c.source) for c in written], (
        "Run: python tutorials/build.py --changed"
    )
    printed = ""
    for cell in built:
        if cell.cell_type == "code":
            pictures = sum("image/png" in output.get("data", ()) for output in cell.outputs)
            text = "".join(output.get("text", "") for output in cell.outputs)
            assert pictures == cell.source.count("plt.show()")
            assert text or "print(" not in cell.source
            printed += text
    assert not re.search(r"/\w+/\S+\.py", printed), "An output holds a local path."
    assert_marks(script, printed)
    assert path.stat().st_size < 400_000


@pytest.fixture(scope="module")
def render():
    """Markdown as HTML with MathML, as the manual's site makes it."""
    typeset = runpy.run_path(str(ROOT / "docs/.hooks/formulas.py"))["typeset"]
    extensions = ["tables", "pymdownx.arithmatex"]
    settings = {"pymdownx.arithmatex": {"generic": True}}
    return lambda text: typeset(
        markdown.markdown(text, extensions=extensions, extension_configs=settings), "the page"
    )


@pytest.mark.parametrize("script", SCRIPTS, ids=short)
def test_every_formula_renders(script, render):
    cells = jupytext.read(script).cells
    text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    page, displayed = render(text), re.findall(r"\$\$(.*?)\$\$", text, re.DOTALL)
    assert page.count('<math display="block">') == len(displayed)
    assert 2 * page.count("<math>") == text.replace("$$", "").count("$")
    # On a git host and in Jupyter, such a line would start a list or a quotation.
    assert not any(re.search(r"\n\s*[-+*>=]+ *$|\n\s*[-+*>] ", one, re.M) for one in displayed)


@pytest.mark.parametrize(
    "text, fault",
    [
        ("$$a\n= b\n$$+ c.$$", "dollar|parse"),
        ("The sum $a + b is large.", "dollar"),
        ("We have\n$$a = b.$$", "dollar"),
        (r"$$\frac{a}{b$$", "parse"),
        (r"The $\sigmaa$ is small.", "parse"),
        (r"$$\left(a + b$$", "parse"),
        ("So $a_b_c$.", "parse"),
    ],
)
def test_a_broken_formula_is_refused(text, fault, render):
    with pytest.raises(ValueError, match=fault):
        render(text)


def test_the_outlines_list_every_lesson_and_links_lead_somewhere():
    outline, plan = COURSE / "README.md", COURSE / "teaching.md"
    for page, scripts in {outline: SCRIPTS, plan: LESSONS}.items():
        for script in scripts:
            assert f"({short(script)}.ipynb)" in page.read_text(encoding="utf-8")
    for page in [outline, plan, *SCRIPTS]:
        for link in re.findall(r"\]\(([\w./]+\.(?:md|ipynb|py))", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
