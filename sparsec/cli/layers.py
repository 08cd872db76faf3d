"""Tables with a line for each layer."""

from collections.abc import Callable, Hashable, Sequence

from sparsec.cli import terminal
from sparsec.tools import words
from sparsec.tools.words import Item

_FOLD_FROM = 13  # a shorter list is clearer whole


def groups(items: Sequence[Item], alike: Callable[[Item], Hashable], unfold: bool) -> list[tuple[str, list[Item]]]:
    if unfold or len(items) < _FOLD_FROM:
        return [(item.name, [item]) for item in items]
    return words.fold(items, alike)


def zeros(sparsities: Sequence[float]) -> str:
    least, most = words.zeros(min(sparsities)), words.zeros(max(sparsities))
    return least if least == most else f"{least.removesuffix('%')}-{most}"


def print_table(
    headings: Sequence[str],
    grouped: Sequence[tuple[str, list[Item]]],
    cells: Callable[[list[Item]], Sequence[str]],
    reason: Callable[[Item], str] | None = None,
    wrapping: str = "",
) -> None:
    """`cells` gives the columns after the name. Reasons are too long for a column, and follow as numbered notes."""
    folded = any(len(group) > 1 for _, group in grouped)
    notes: dict[str, int] = {}
    rows = []
    for name, group in grouped:
        note = [str(notes.setdefault(reason(group[0]), len(notes) + 1))] if reason else []
        rows.append([name, *[str(len(group))] * folded, *cells(group), *note])
    terminal.table([headings[0], *[">n"] * folded, *headings[1:], *[">why"] * bool(reason)], rows, wrapping)
    if notes:
        print()
    for text, number in notes.items():
        terminal.paragraph(text, f"{number:>{len(str(len(notes)))}}  ")
