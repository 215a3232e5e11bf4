"""An MkDocs hook that makes pages of the course (tutorials/) and of the gallery (models/).

It runs nothing. A lesson's text and pictures are those stored in its notebook.
"""

import ast
import base64
import html
import json
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def lesson(path: Path) -> Iterator[tuple[Path, str | bytes]]:
    """A notebook's pictures, and then its page."""
    blocks = []
    for number, cell in enumerate(json.loads(path.read_text("utf-8"))["cells"]):
        source = "".join(cell["source"])
        blocks.append(source if cell["cell_type"] == "markdown" else f"```python\n{source}\n```")
        for part, output in enumerate(cell.get("outputs", ())):
            if output["output_type"] == "stream":
                text = html.escape("".join(output["text"]).rstrip())
                blocks.append(f'<pre class="output {output["name"]}">{text}</pre>')
            else:
                picture = path.with_name(f"{path.stem}_{number}_{part}.png")
                yield picture, base64.b64decode(output["data"]["image/png"])
                caption = "".join(output["data"]["text/plain"])
                blocks.append(f"[![{caption}]({picture.name})]({picture.name})")
    yield path.with_suffix(".md"), "\n\n".join(blocks)


def model(path: Path) -> str:
    """A file of the gallery: its docstring as prose, and then its code."""
    source = path.read_text("utf-8")
    module = ast.parse(source)
    code = "\n".join(source.splitlines()[module.body[0].end_lineno :]).strip()
    about = ast.get_docstring(module)
    return f"# {path.name}\n\n{about}\n\n```python\n{code}\n```\n\n[All the models](README.md)"


def pages() -> Iterator[tuple[Path, str | bytes]]:
    for folder in ("tutorials", "models"):
        yield from ((path, path.read_text("utf-8")) for path in ROOT.glob(f"{folder}/*.md"))
    for folder in ("tutorials", "tutorials/solutions"):
        for path in ROOT.glob(f"{folder}/[0-9][0-9]_*.ipynb"):
            yield from lesson(path)
    yield from ((path.with_suffix(".md"), model(path)) for path in ROOT.glob("models/*.py"))


def on_files(files, config):
    for path, content in pages():
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), content=content))
    return files


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository. In the site, both folders lie inside docs/."""
    if page.file.generated_by:
        markdown = re.sub(r"(\]\([\w./]+)\.(?:ipynb|py)\)", r"\1.md)", markdown)
        return markdown.replace("../docs/", "../")
    return re.sub(r"\]\(\.\./((?:\.\./)*(?:tutorials|models)/)", r"](\1", markdown)
