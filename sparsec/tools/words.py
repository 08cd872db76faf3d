"""Figures and lists of layers, as the terminal, the report and the advice spell them."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Protocol, TypeVar


class Named(Protocol):
    @property
    def name(self) -> str: ...


Item = TypeVar("Item", bound=Named)


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot move the cursor or reverse the text after it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_operator(name: str) -> str:
    """PyTorch ends a layer's name with its operator, which says nothing new."""
    return re.sub(r"(?<=.)/(MatMul|Gemm|Conv)$", "", name)


def fitted(name: str, width: int) -> str:
    """No word is cut. Those before the first number go, as they tell no layers apart, and the rest takes more lines."""
    if len(name) <= width:
        return name
    parts = re.split(r"(?<=[/.])(?=[^\d*])", without_operator(name))
    while len(parts) > 1 and len("".join(parts)) > width and not re.search(r"[\d*]", parts[0]):
        del parts[0]
    lines = parts[:1]
    for part in parts[1:]:
        if len(lines[-1] + part) <= width:
            lines[-1] += part
        else:
            lines.append(f" {part}")
    return "\n".join(lines)


def together(names: Sequence[str]) -> str:
    """The names of merged layers, with what they share said once: "attention/{query,key,value}/MatMul"."""
    if len(set(names)) < 2:
        return "".join(set(names))
    parts = [re.split(r"(?<=[/.])|(?=[/.])", name) for name in names]
    start = _shared(parts)
    end = _shared([some[start:][::-1] for some in parts])
    middles = ",".join("".join(some[start : len(some) - end]) for some in parts)
    return "".join([*parts[0][:start], "{", middles, "}", *parts[0][len(parts[0]) - end :]])


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def flops(count: float) -> str:
    return _scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def times(ratio: float) -> str:
    return f"{figure(ratio)}x" if math.isfinite(ratio) else "unbounded"


def billions(rate: float) -> str:
    return figure(rate / 1e9)


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def zeros(sparsity: float) -> str:
    """Only a layer that is all zeros reads 100%."""
    return f"{min(sparsity, 0.999):.1%}" if 0.99 < sparsity < 1 else f"{sparsity:.0%}"


def shape(sizes: Iterable[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in sizes) or "scalar"


def shapes(by_name: Mapping[str, Sequence[int]]) -> str:
    """Inputs of one shape are named together."""
    names: dict[str, list[str]] = {}
    for name, sizes in by_name.items():
        names.setdefault(shape(sizes), []).append(name)
    listed = {sizes: ", ".join(some) if len(some) <= 3 else f"{len(some)} inputs" for sizes, some in names.items()}
    return "; ".join(f"{some} of {sizes}" for sizes, some in listed.items()) or "no inputs"


def predicted_for(arch: str) -> str:
    return f"on {arch}" if arch.startswith("sm_") else f"on one {arch} thread"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def fold(items: Iterable[Item], alike: Callable[[Item], Hashable]) -> list[tuple[str, list[Item]]]:
    """Group the items that are `alike` and whose names differ only in numbers, which become "*" in the group's name."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault((tuple(re.split(r"\d+", item.name)), alike(item)), []).append(item)
    return [(_common_name([item.name for item in group]), group) for group in groups.values()]


def _shared(lists: Sequence[Sequence[str]]) -> int:
    """How many leading items they all have in common."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _common_name(names: Sequence[str]) -> str:
    pieces = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= 1000
    return f"{value:.0f} {unit}" if unit in ("B", "FLOP") else f"{figure(value)} {unit}"
