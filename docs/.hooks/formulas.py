"""An MkDocs hook that typesets LaTeX as MathML, which a browser shows with no script or network."""

import html
import re

from math_core import LatexError, LatexToMathML

# What pymdownx.arithmatex leaves of $...$ and of $$...$$.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
CODE = re.compile(r"<(code|pre)\b.*?</\1>", re.DOTALL)


def typeset(page: str, name: str) -> str:
    """The HTML with its formulas as MathML. A formula that does not parse is an error."""
    converter = LatexToMathML(fancy_error=False)

    def mathml(match: re.Match[str]) -> str:
        tag, latex = match[1], html.unescape(match[2])
        try:
            formula = converter.convert_with_local_state(latex, displaystyle=tag == "div")
        except LatexError as error:
            raise ValueError(f"{name}: the formula {latex!r} does not parse: {error}") from None
        return f'<{tag} class="formula">{formula}</{tag}>'

    page = FORMULA.sub(mathml, page)
    if stray := re.search(r".*\$.*", CODE.sub("", page)):
        raise ValueError(
            f"{name}: a dollar sign belongs to no formula, in {stray[0]!r}. Give a displayed "
            "formula a paragraph of its own, with one $$ at each end."
        )
    return page


def on_page_content(content, page, **_):
    name = page.file.src_uri
    return typeset(content, name) if name.startswith("tutorials/") else content
