"""Results go to stdout; progress and messages go to stderr. Text from a model is never taken as markup or escapes."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sparsec import progress
from sparsec.tools.plain import plain
from sparsec.tools.words import fitted, printable

if TYPE_CHECKING:
    from rich.console import Console

_GAP = 2
_NARROWEST_NAME = 22
_READABLE_NAME = 28  # a name gives way to this width before another column wraps


def message(kind: str, text: str) -> None:
    print(f"{kind}: " + "\n".join(map(printable, text.splitlines())), file=sys.stderr)


def paragraph(text: str = "", bullet: str = "") -> None:
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    print(textwrap.fill(printable(text), _console().width - 1, break_on_hyphens=False, **indents))  # type: ignore[arg-type]


def bullets(texts: Iterable[str]) -> None:
    for number, text in enumerate(texts):
        if not number:
            print()
        paragraph(text, "- ")


def wrote(*files: object) -> None:
    if written := [str(file) for file in files if file]:
        paragraph(f"Wrote {', '.join(written)}.")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], wrapping: str = "") -> None:
    """The first column holds names, which may take several lines. A heading that starts with ">" is right-aligned.

    The column headed `wrapping` may take several lines.
    """
    from rich.table import Table
    from rich.text import Text

    console = _console()
    cells = [[printable(cell) for cell in row] for row in rows]
    titles = [heading.removeprefix(">") for heading in headings]
    widths = [max(len(row[column]) for row in (titles, *cells)) for column in range(len(titles))]
    excess = sum(widths) + _GAP * (len(widths) - 1) - console.width
    saved = max(min(excess, widths[0] - _READABLE_NAME), 0)
    widths[0] -= saved
    excess -= saved
    if excess > 0 and wrapping:
        column = titles.index(wrapping)
        longest_word = max(len(word) for row in (titles, *cells) for word in ["", *row[column].split()])
        saved = min(excess, widths[column] - longest_word)
        widths[column] -= saved
        excess -= saved
    if excess > 0:
        widths[0] = max(widths[0] - excess, min(widths[0], _NARROWEST_NAME))
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(titles))
    for heading, title, width in zip(headings, titles, widths, strict=True):
        grid.add_column(title, justify="right" if heading.startswith(">") else "left", max_width=width, overflow="fold")
    for name, *rest in cells:
        grid.add_row(*map(Text, (fitted(name, widths[0]), *rest)))
    with console.capture() as captured:
        console.print(grid)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def print_json(result: Any) -> None:
    print(json.dumps(plain(result), indent=2, allow_nan=False))


@contextmanager
def showing_progress() -> Iterator[None]:
    """A bar on a terminal; elsewhere, one line for each stage."""
    console = _console(stderr=True)
    if not console.is_interactive:
        seen = set()

        def log(stage: str, done: int, total: int) -> None:
            if stage not in seen:
                seen.add(stage)
                print(f"{printable(stage)} ...", file=sys.stderr)

        with progress.listening(log):
            yield
        return

    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)

        def update(stage: str, done: int, total: int) -> None:
            bar.tasks[0].total = total or None  # `update` cannot make the length unknown again
            bar.update(task, description=printable(stage), completed=done)

        with progress.listening(update):
            yield


def _console(stderr: bool = False) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, highlight=False)
    if console.no_color:
        console = Console(stderr=stderr, color_system=None)  # rich would still write bold
    if not console.is_terminal:
        console.width = 80
    return console
