"""Run lessons and solutions, and write each one's notebook with its text and figures.

    python tutorials/build.py            # everything
    python tutorials/build.py 03 07      # these lessons and their solutions
    python tutorials/build.py --changed  # keep the outputs of a file whose code is the same

The cells run in this process and not in a Jupyter kernel. That keeps progress bars and local paths
out of the notebooks, and shares compiled models between lessons. Cells show results by `print`.
"""

import argparse
import base64
import io
import os
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import jupytext
import matplotlib.pyplot as plt
import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_output
from PIL import Image

HERE = Path(__file__).parent
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def caption(figure: plt.Figure) -> str:
    """What stands for the figure where it cannot be seen: its titles and its axes' labels."""
    texts = (text for ax in figure.axes for text in (ax.title, ax.yaxis.label, ax.xaxis.label))
    words = dict.fromkeys(" ".join(text.get_text().split()) for text in texts)
    return "Figure: " + "; ".join(filter(None, words))


def picture(figure: plt.Figure) -> NotebookNode:
    """A figure as a PNG with a palette, which is a third of the size."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, dpi=80, bbox_inches="tight")
    image = Image.open(full).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
    image.save(small, "png", optimize=True)
    png = base64.b64encode(small.getvalue()).decode()
    return new_output("display_data", {"image/png": png, "text/plain": caption(figure)})


def run_cell(source: str, variables: dict[str, Any]) -> list[NotebookNode]:
    """The cell's warnings, text and figures."""
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()) as printed:
        warnings.filterwarnings("ignore", ".*non-interactive")
        exec(source, variables)
    doubts = "".join(dict.fromkeys(f"{w.category.__name__}: {w.message}\n" for w in caught))
    streams = {"stderr": doubts, "stdout": printed.getvalue()}
    outputs = [new_output("stream", name=name, text=text) for name, text in streams.items() if text]
    outputs += [picture(plt.figure(number)) for number in plt.get_fignums()]
    plt.close("all")
    return outputs


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def build(script: Path, reuse: bool = False) -> None:
    """Write the script's notebook. With `reuse`, unchanged code is not run again."""
    notebook, target = jupytext.read(script), script.with_suffix(".ipynb")
    notebook.metadata = {"jupytext": {"formats": "ipynb,py:percent"}, "kernelspec": KERNEL}
    cells = code_cells(notebook)
    old = code_cells(nbformat.read(target, 4)) if reuse and target.exists() else []
    if [cell.source for cell in old] == [cell.source for cell in cells]:
        outputs = [cell.outputs for cell in old]
    else:
        variables = {"__name__": "__main__"}
        outputs = [run_cell(cell.source, variables) for cell in cells]
    for count, (cell, shown) in enumerate(zip(cells, outputs, strict=True), 1):
        cell.execution_count, cell.outputs = count, shown
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {}  # Random ids would fill every diff.
    nbformat.write(nbformat.from_dict(notebook), target)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run lessons and write their notebooks.")
    parser.add_argument("lessons", nargs="*", type=int, help="their numbers; by default, all")
    parser.add_argument("--changed", action="store_true", help="run only files with changed code")
    arguments = parser.parse_args()
    plt.switch_backend("agg")
    for script in sorted(HERE.rglob("[0-9][0-9]_*.py"), key=lambda path: path.name):
        if not arguments.lessons or int(script.name[:2]) in arguments.lessons:
            start = sum(os.times()[:4])  # With child processes, such as the compiler.
            build(script, reuse=arguments.changed)
            print(
                f"{script.relative_to(HERE)}: {sum(os.times()[:4]) - start:.0f} CPU s", flush=True
            )


if __name__ == "__main__":
    main()
