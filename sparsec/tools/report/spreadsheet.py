"""Records as CSV, with a column for each field."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparsec.tools import words
from sparsec.tools.output import write_text
from sparsec.tools.plain import plain

_STARTS_A_FORMULA = ("=", "+", "-", "@")


def write_csv(path: str | os.PathLike[str], records: Sequence[object]) -> None:
    rows = [_columns(plain(record)) for record in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    write_text(Path(path), text.getvalue())


def _columns(record: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in record.items():
        if name == "shape":
            row[name] = words.shape(value)
        elif name == "input_shapes":
            row[name] = ",".join(f"{port}:{words.shape(sizes)}" for port, sizes in value.items())
        elif name == "formats":
            row |= {f"{cost['format']}_{figure}": cost[figure] for cost in value for figure in ("bytes", "seconds")}
        elif isinstance(value, dict):
            row |= {f"{name}_{part}": item for part, item in _columns(value).items()}
        else:
            row[name] = " ".join(value) if isinstance(value, list) else value
    return row


def _inert(value: object) -> object:
    """A spreadsheet takes a leading apostrophe to mean text."""
    if not isinstance(value, str):
        return value
    text = words.printable(value)
    return f"'{text}" if text.lstrip().startswith(_STARTS_A_FORMULA) else text
