"""The HTML report. It needs no network, and its policy allows no script but its own."""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from sparsec.tools import words
from sparsec.tools.analysis.records import Analysis, LayerAnalysis
from sparsec.tools.kernel_times import KernelProfile, Profile
from sparsec.tools.output import write_text
from sparsec.tools.report.markup import Html, histogram, image, tag

Cell = str | tuple[float | None, Callable[[float], str] | str]  # text, or a number to sort by and its spelling

_BARS_SHOWN = 24


def write_page(path: str | os.PathLike[str], analysis: Analysis, profile: Profile | None = None) -> None:
    name = Path(analysis.model).name
    how = (
        f"measured on {words.count(profile.threads, 'thread')}, {profile.arch}"
        if profile
        else f"predicted {words.predicted_for(analysis.arch)}"
    )
    body = [
        tag("p", f"{words.shapes(analysis.input_shapes)} · times {how}", class_="note"),
        _headlines(analysis, profile),
        tag("ul", (tag("li", _with_code(remark)) for remark in analysis.advice), id="advice"),
        tag("div", _times(analysis, profile), _speedups(analysis, profile), class_="pair"),
        *([_what_if(analysis)] if analysis.what_if else []),
        _layers(analysis.layers),
        *([_kernels(profile)] if profile else []),
        _patterns(analysis.layers),
    ]
    write_document(path, name, body)


def write_document(path: str | os.PathLike[str], name: str, content: Sequence[Html]) -> None:
    style, script = (Html(files(__package__).joinpath(name).read_text()) for name in ("page.css", "sort.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{name} · sparsec"),
        tag("style", style),
    ]
    body = [tag("h1", name), *content, tag("script", script)]
    write_text(Path(path), "<!DOCTYPE html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n")


def _headlines(analysis: Analysis, profile: Profile | None) -> Html:
    figures = {
        "zeros": words.zeros(analysis.sparsity),
        "theoretical speed-up": words.times(analysis.theoretical_speedup),
    }
    if not profile:
        figures["predicted speed-up"] = words.times(analysis.predicted_speedup)
    elif profile.real_speedup and profile.overhead is not None:
        figures["real speed-up, over onnxruntime"] = words.times(profile.real_speedup)
        figures["overhead factor"] = words.figure(profile.overhead)
    figures["a call"] = words.duration((profile or analysis).seconds)
    figures[f"weights, from {words.size(analysis.dense_bytes)}"] = words.size(analysis.bytes)
    return headlines(figures)


def headlines(figures: Mapping[str, str]) -> Html:
    return tag("dl", (tag("div", tag("dt", label), tag("dd", value)) for label, value in figures.items()))


def _times(analysis: Analysis, profile: Profile | None) -> Html:
    timed: Sequence[KernelProfile | LayerAnalysis] = profile.kernels if profile else analysis.layers
    groups = _fold(timed, analysis)
    times = [(_counted(name, group), sum(item.seconds for item in group)) for name, group in groups]
    if not profile:
        times.append(("operators with no weights", analysis.other_seconds))
    times.sort(key=lambda item: -item[1])
    if len(rest := times[_BARS_SHOWN:]) > 1:
        times[_BARS_SHOWN:] = [(f"{len(rest)} more", sum(seconds for _, seconds in rest))]
    bars = _bars([(name, [seconds]) for name, seconds in times], words.duration)
    return _section("Time per layer", "Repeated layers are added together.", bars, id="times")


def _speedups(analysis: Analysis, profile: Profile | None) -> Html:
    layers = {layer.name: layer for layer in analysis.layers}
    if profile and any(kernel.real_speedup for kernel in profile.kernels):
        kind, timed = "real", [kernel for kernel in profile.kernels if kernel.real_speedup]
        groups = [
            (_counted(name, group), [layers[x] for k in group for x in k.layers if x in layers], _total(group))
            for name, group in _fold(timed, analysis)
        ]
    else:
        kind = "predicted"
        groups = [
            (_counted(name, group), group, (sum(x.seconds for x in group), sum(x.dense_seconds for x in group)))
            for name, group in _fold(analysis.layers, analysis)
        ]
    rows = [
        (name, [sum(x.dense_flops for x in group) / sparse, dense / seconds])
        for name, group, (seconds, dense) in sorted(groups, key=lambda item: -item[2][0])[:_BARS_SHOWN]
        if seconds and (sparse := sum(x.sparse_flops for x in group))
    ]
    legend = [tag("i", class_="bar pale"), "dense FLOPs ÷ sparse FLOPs", tag("i", class_="bar"), f"{kind}, over dense"]
    return _section(
        f"Theoretical against {kind} speed-up", tag("span", legend), _bars(rows, words.times), id="speedups"
    )


def _total(kernels: Sequence[KernelProfile]) -> tuple[float, float]:
    """Their time, and that of their dense counterparts."""
    return sum(kernel.seconds for kernel in kernels), sum(k.seconds * (k.real_speedup or 0) for k in kernels)


def _what_if(analysis: Analysis) -> Html:
    rows: Iterable[dict[str, Cell]] = (
        {
            "pattern": answer.pattern,
            "zeros": (answer.sparsity, words.zeros),
            "time": (answer.seconds, words.duration),
            "speed-up": (answer.predicted_speedup, words.times),
            "bytes": (answer.bytes, words.size),
        }
        for answer in analysis.what_if
    )
    return _section("What if", "The model as sparsec prune would leave it.", table(rows), id="what-if")


def _layers(layers: Sequence[LayerAnalysis]) -> Html:
    rows: Iterable[dict[str, Cell]] = (
        {
            "layer": layer.name,
            "shape": (math.prod(layer.shape), words.shape(layer.shape)),
            "zeros": (layer.sparsity, words.zeros),
            "pattern": layer.pattern,
            "format": layer.format,
            "next best": layer.runner_up or "",
            "bytes": (layer.bytes, words.size),
            "indices": (layer.index_bytes / max(layer.bytes, 1), "{:.0%}".format),
            "predicted": (layer.seconds, words.duration),
            "fused": " ".join(layer.fused),
            "reason": layer.reason,
        }
        for layer in layers
    )
    return _section("Layers", "Click a heading to sort.", table(rows), id="layers")


def _kernels(profile: Profile) -> Html:
    rows: Iterable[dict[str, Cell]] = (
        {
            "kernel": kernel.name,
            "format": kernel.format or "",
            "time": (kernel.seconds, words.duration),
            "share": (kernel.share, "{:.1%}".format),
            "GFLOP/s": (kernel.flops_per_second, words.billions),
            "GB/s": (kernel.bytes_per_second, words.billions),
            "of the limit": (kernel.share_of_limit, "{:.0%}".format),
            "theoretical": (kernel.theoretical_speedup, words.times),
            "real": (kernel.real_speedup, words.times),
            "overhead": (kernel.overhead, words.figure),
        }
        for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    )
    note = "real = theoretical ÷ (1 + overhead)."
    if limits := profile.limits:
        note += f" This machine reaches {words.billions(limits.flops_per_second)} GFLOP/s on a dense product, and "
        note += f"reads {words.billions(limits.bytes_per_second)} GB/s from memory."
    return _section("Kernels", note, table(rows), id="kernels")


def _patterns(layers: Sequence[LayerAnalysis]) -> Html:
    def card(layer: LayerAnalysis) -> Html:
        picture = layer.picture
        views = {
            "corner": image(picture.corner, "the non-zeros of the first rows and columns"),
            "whole": image(picture.density / max(picture.density.max(), 1e-9), "where the non-zeros gather"),
            f"rows: 0–{layer.longest_row:,}": histogram(picture.row_lengths, "a histogram of the row lengths"),
        }
        facts = f"{words.shape(layer.shape)} · {words.zeros(layer.sparsity)} zeros · {layer.pattern} · {layer.format}"
        figures = (tag("figure", view, tag("figcaption", label)) for label, view in views.items())
        return tag("article", _name("h3", layer.name), tag("p", facts, class_="note"), tag("div", figures))

    note = "The first 48 rows and columns, weight by weight; the whole matrix, stronger where it is denser; and "
    note += "how many rows have each number of non-zeros."
    cards = tag("div", (card(layer) for layer in layers if math.prod(layer.shape)), class_="cards")
    return _section("Patterns", note, cards, id="patterns")


def _section(title: str, note: str, content: Html, id: str) -> Html:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), content, id=id)


def _with_code(text: str) -> Iterable[str]:
    return (tag("code", part) if number % 2 else part for number, part in enumerate(text.split("`")))


def _fold(items: Iterable[words.Item], analysis: Analysis) -> list[tuple[str, list[words.Item]]]:
    """Layers, or the kernels that are named after them, fold only with those of the same shape."""
    shapes = {layer.name: layer.shape for layer in analysis.layers}
    return words.fold(items, lambda item: shapes.get(item.name))


def _counted(name: str, group: Sequence[object]) -> str:
    return name if len(group) == 1 else f"{words.without_operator(name)} ×{len(group)}"


def _name(element: str, name: str) -> Html:
    """Cut at its start when it is too long, since names differ towards their ends."""
    return tag(element, tag("bdi", words.without_operator(name)), class_="name", title=name)


def _bars(rows: Sequence[tuple[str, Sequence[float]]], spell: Callable[[float], str]) -> Html:
    """The last value of a row is the solid bar."""
    largest = max((value for _, values in rows for value in values), default=0) or 1
    cells = []
    for name, values in rows:
        bars = (
            tag("div", tag("i", class_=shade, style=f"width:{82 * value / largest:.1f}%"), spell(value))
            for value, shade in zip(values, ("bar pale", "bar")[-len(values) :], strict=True)
        )
        cells += [_name("div", name), tag("div", bars)]
    return tag("div", cells, class_="bars")


def table(rows: Iterable[dict[str, Cell]]) -> Html:
    def cell(heading: str, value: Cell) -> Html:
        if isinstance(value, str):
            return tag("td", value, class_=heading if heading in ("layer", "kernel", "reason") else None)
        number, spell = value
        key = "" if number is None else min(number, 1e308)
        text = "" if number is None else spell if isinstance(spell, str) else spell(number)
        return tag("td", text, class_="number", data_sort=key)

    listed = list(rows)
    headings = (
        tag("th", tag("button", heading), class_=None if isinstance(value, str) else "number", scope="col")
        for row in listed[:1]
        for heading, value in row.items()
    )
    body = (tag("tr", (cell(*item) for item in row.items())) for row in listed)
    return tag("div", tag("table", tag("thead", tag("tr", headings)), tag("tbody", body)), class_="scroll")
