"""The page of `sparsec compress`."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from sparsec.tools import words
from sparsec.tools.compression.records import Attempt, Compression
from sparsec.tools.report.markup import Html, tag
from sparsec.tools.report.page import Cell, headlines, table, write_document

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 640, 320, 60, 40, 14


def write_compression_page(path: str | os.PathLike[str], model: str, result: Compression) -> None:
    figures = {
        "speed-up, over onnxruntime": words.times(result.speedup) if math.isfinite(result.speedup) else "not measured",
        f"score, from {result.original_score:.4g}": f"{result.score:.4g}",
        "zeros": words.zeros(result.sparsity),
        f"file, from {words.size(result.original_file_bytes)}": words.size(result.file_bytes),
    }
    attempts: Iterable[dict[str, Cell]] = (
        {
            "method": attempt.method,
            "zeros": (attempt.sparsity, words.zeros),
            "score": (attempt.score, "{:.4g}".format),
            "speed-up": (attempt.speedup, words.times),
            "after": (attempt.seconds, words.duration),
            "verdict": result.verdict(at),
        }
        for at, attempt in enumerate(result.attempts)
    )
    layers: Iterable[dict[str, Cell]] = (
        {
            "layer": layer.name,
            "weights": (layer.weights, "{:,}".format),
            "shape": words.shape(layer.shape),
            "zeros": (layer.sparsity, words.zeros),
            "pattern": layer.pattern,
            "type": layer.number_type,
            "reason": layer.reason,
        }
        for layer in result.layers
    )
    body = [
        tag(
            "p",
            f"Chosen for {result.arch}. The score is {result.metric}. Times are measured on one thread.",
            class_="note",
        ),
        headlines(figures),
        tag("ul", (tag("li", remark) for remark in result.advice), id="advice"),
        tag("h2", "Score against speed"),
        tag(
            "p",
            f"Hollow points do not keep {result.keep:.1%} of the score, which the line marks, with a margin.",
            class_="note",
        ),
        tag("div", _plot(result), table(attempts), class_="pair"),
        tag("h2", "Layers"),
        table(layers),
    ]
    write_document(path, Path(model).name, body)


def _plot(result: Compression) -> Html:
    shown = [(at, attempt) for at, attempt in enumerate(result.attempts) if math.isfinite(attempt.score)]
    floor = result.original_score - (1 - result.keep) * abs(result.original_score)
    across = _ticks([0, *(attempt.speedup for _, attempt in shown)])
    up = _ticks([floor, *(attempt.score for _, attempt in shown)])

    def x(speedup: float) -> str:
        return f"{np.interp(speedup, across[[0, -1]], (_LEFT, _WIDTH - _EDGE)):.1f}"

    def y(score: float) -> str:
        return f"{np.interp(score, up[[0, -1]], (_HEIGHT - _BOTTOM, _EDGE)):.1f}"

    def level(score: float, **style: str) -> Html:
        return tag("line", x1=_LEFT, x2=_WIDTH - _EDGE, y1=y(score), y2=y(score), **style)

    def point(at: int, attempt: Attempt) -> Html:
        title = tag("title", f"{attempt.method}: {attempt.score:.4g} at {words.times(attempt.speedup)}")
        fill, radius = "var(--ink)" if attempt.accepted else "var(--page)", 8 if at == result.chosen else 4.5
        return tag(
            "circle", title, cx=x(attempt.speedup), cy=y(attempt.score), r=radius, fill=fill, stroke="var(--ink)"
        )

    parts = [
        *(level(tick, stroke="var(--line)") for tick in up),
        *(tag("text", f"{tick:.6g}", x=_LEFT - 6, y=y(tick), dy=4, text_anchor="end") for tick in up),
        *(tag("text", f"{tick:g}×", x=x(tick), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle") for tick in across),
        tag("text", "speed-up over onnxruntime with the original", x=_WIDTH / 2, y=_HEIGHT - 4, text_anchor="middle"),
        level(floor, stroke="var(--text)", stroke_dasharray="5 4"),
        *(point(*pair) for pair in shown),
    ]
    box = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "fill": "var(--note)", "font_size": 12}
    return tag("svg", parts, role="img", aria_label="The score of each attempt against its speed", **box)


def _ticks(values: Sequence[float]) -> np.ndarray:
    """Round numbers that enclose the values."""
    span = (max(values) - min(values)) or abs(max(values)) / 100
    power = 10 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    first = math.floor(min(values) / step)
    return step * np.arange(first, max(math.ceil(max(values) / step), first + 1) + 1)
