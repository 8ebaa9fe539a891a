"""What a page is made of, and its HTML. Every text is escaped, and nothing is fetched."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from eval.analysis.verdicts import Verdict
from eval.report import plots


class Table(NamedTuple):
    header: Sequence[str]
    groups: Sequence[Sequence[Sequence[str]]]  # groups of rows, with a rule between them
    caption: str = ""
    words: int = 1  # how many of the first columns hold words, not figures
    wraps: bool = False


class Figure(NamedTuple):
    name: str  # the stem of its PNG and PDF files
    caption: str
    draw: Callable[[plots.Plot], None]
    title: str = ""  # drawn above it; by default the page's


class Quotes(NamedTuple):
    """Texts shown exactly as they are, each under a label."""

    title: str
    texts: Sequence[tuple[str, str]]


class Folded(NamedTuple):
    """Blocks that stay hidden until the reader opens their title."""

    title: str
    blocks: Sequence["Block"]


Block = str | Table | Figure | Quotes | Folded


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
    folded: bool = False


class Page(NamedTuple):
    title: str
    verdict: list[str]  # a headline, and then a few short lines
    figures: Sequence[Figure]  # the main ones, which the page opens with
    sections: Sequence[Section]
    tables: Sequence[Table]  # for the terminal
    verdicts: Sequence[Verdict] = ()  # for verdict.json
    findings: dict[str, Any] | None = None  # what a finished search, sweep or tuning found


def render(page: Page) -> tuple[str, dict[str, bytes]]:
    """The HTML, and the files of the figures in it, by name."""
    figures: dict[str, bytes] = {}
    palette = plots.new_palette()

    def embedded(figure: Figure) -> str:
        canvas = plots.drawn(figure.draw, palette)
        png, pdf = plots.as_png_and_pdf(canvas, figure.title or page.title)
        figures.update({f"{figure.name}.png": png, f"{figure.name}.pdf": pdf})
        return f"data:image/png;base64,{b64encode(png).decode()}"

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"embedded": embedded, "kind": lambda block: type(block).__name__}
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    sections = [section for section in page.sections if section.blocks]
    return template.render(page=page, sections=sections), figures
