"""Choose sizes for dynamic dimensions. A file does not say which ones work, so there are several guesses."""

import ast
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparsec.frontend.onnx.source import Port
from sparsec.verify.uses import Uses

Declared = Mapping[str, Sequence[int | str | None]]
Shapes = dict[str, tuple[int, ...]]

_ARITHMETIC: dict[type, Callable[[Any, Any], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
_LENGTHS = (64, 256, 512, 1024, 4096, 16000)
_MOST_SEARCHED = 6  # distinct dynamic sizes
_MOST_CORNERS = 6


@dataclass(frozen=True)
class Sizes:
    batch: int
    length: int
    past: int  # positions already in a decoder's cache
    image: int
    step: int = 0  # how much dimensions of different names differ, so that a mix-up between them shows


LARGE = Sizes(batch=2, length=37, past=5, image=64, step=1)  # more tokens than one panel holds
SMALL = Sizes(batch=1, length=7, past=3, image=96, step=1)
TYPICAL = Sizes(batch=1, length=128, past=0, image=224)


def guesses(uses: Uses, declared: Declared, first: Sizes) -> Iterator[Shapes]:
    """Distinct sets of input shapes, likeliest first."""
    if uses.positional_sizes:
        first = replace(first, image=uses.positional_sizes[0], step=0)
    even = replace(first, step=0)
    others = [
        even,
        replace(even, length=first.length // 3, image=224),
        replace(even, length=1, image=256),
        replace(even, batch=1),
        replace(even, batch=1, past=0, image=224),
        *(replace(even, length=size, image=size) for size in (8, 32, 128, 384, 512)),
        Sizes(first.batch, first.batch, first.batch, first.batch),
        Sizes(1, 1, 1, 1),
    ]
    seen = []
    for shapes in itertools.chain(
        (choose(uses, declared, sizes) for sizes in (first, *others)), _searched(uses, declared, first.batch)
    ):
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def corners(uses: Uses, declared: Declared, usual: Shapes) -> Iterator[Shapes]:
    """Sizes that a module's usual program may refuse: each has one dynamic size of 1."""
    ports = [_with_rank(port, declared.get(port.name), uses) for port in uses.source.inputs]
    axes = [(port.name, axis) for port in ports for axis in _open_axes(port, declared)]
    for name, axis in axes[::-1][:_MOST_CORNERS]:
        if usual[name][axis] != 1:
            yield usual | {name: (*usual[name][:axis], 1, *usual[name][axis + 1 :])}


def _searched(uses: Uses, declared: Declared, batch: int) -> Iterator[Shapes]:
    """For sizes whose roles were misjudged: one or two are long, and the rest are the batch."""
    ports = [_with_rank(port, declared.get(port.name), uses) for port in uses.source.inputs]
    sizes = defaultdict(list)
    for port in ports:
        for axis in sorted(set(_open_axes(port, declared)) - uses.forced_sizes(port).keys(), reverse=True):
            sizes[(port.shape or ())[axis] or (port.name, axis)].append((port.name, axis))
    if len(sizes) > _MOST_SEARCHED:
        return
    base = choose(uses, declared, Sizes(batch, batch, batch, batch))
    for count in (1, 2):
        for length in _LENGTHS if count == 1 else _LENGTHS[:2]:
            for chosen in itertools.combinations(sizes.values(), count):
                long = {place for places in chosen for place in places}
                yield {
                    name: tuple(length if (name, axis) in long else size for axis, size in enumerate(shape))
                    for name, shape in base.items()
                }


def _open_axes(port: Port, declared: Declared) -> list[int]:
    given = {axis for axis, size in enumerate(declared.get(port.name, ())) if isinstance(size, int)}
    return [axis for axis, size in enumerate(port.shape or ()) if not isinstance(size, int) and axis not in given]


def choose(uses: Uses, declared: Declared, sizes: Sizes) -> Shapes:
    """`declared` overrides the file's shapes, and a size that it gives to a named dimension holds everywhere."""
    ports = [_with_rank(port, declared.get(port.name), uses) for port in uses.source.inputs]
    known: dict[str, int] = {}
    shapes: dict[str, list[Any]] = {}
    for port in ports:
        shapes[port.name] = shape = list(port.shape or ())
        given = {axis: size for axis, size in enumerate(declared.get(port.name, ())) if isinstance(size, int)}
        for axis, size in (uses.forced_sizes(port) | given).items():
            if axis < len(shape) and not isinstance(name := shape[axis], int):
                shape[axis] = size
                if name:
                    known[name] = size

    # Masks and formulas come last, since they follow from the other sizes.
    open_axes = [(port, axis) for port in ports for axis in range(len(shapes[port.name]))]
    open_axes = [(port, axis) for port, axis in open_axes if not isinstance(shapes[port.name][axis], int)]
    open_axes.sort(key=lambda at: (is_mask(at[0]), not str(shapes[at[0].name][at[1]]).isidentifier()))
    counts: dict[str, int] = {}
    for port, axis in open_axes:
        name = shapes[port.name][axis]
        if name not in known:
            role = _role(uses, port, axis)
            found = _total_length(ports, shapes) if role == "total" else _evaluate(name, known)
            if found is None:
                role = "length" if role == "total" else role
                spread = {"length": 2, "image": 32}.get(role, 0) * sizes.step * bool(name)
                found = getattr(sizes, role) + spread * min(counts.get(role, 0), 3)
                counts[role] = counts.get(role, 0) + 1
            known[name] = found
        shapes[port.name][axis] = known[name] if name else known.pop(name)
    return {name: tuple(shape) for name, shape in shapes.items()}


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def past_length(ports: Sequence[Port], shapes: Mapping[str, Sequence[Any]]) -> int | None:
    """None unless the model takes a cache."""
    for port in ports:
        if _is_cache(port) and isinstance(size := shapes[port.name][-2], int):
            return size
    return None


def _with_rank(port: Port, declared: Sequence[int | str | None] | None, uses: Uses) -> Port:
    if port.shape is not None:
        return port
    ranks = (rank for rank in (4, 3) if uses.forced_sizes(replace(port, shape=(None,) * rank)).keys() == {1})
    return replace(port, shape=(None,) * (next(ranks, 2) if declared is None else len(declared)))


def _is_cache(port: Port) -> bool:
    name = port.name.lower()
    return len(port.shape or ()) > 2 and bool(re.search("past|cache", name)) and not re.search("encoder|cross", name)


def _is_state(port: Port) -> bool:
    """A recurrent layer's is [layers, batch, features]."""
    return bool(re.search(r"state|hidden|^[hc]\d*$", port.name.lower())) and "encoder" not in port.name.lower()


def _role(uses: Uses, port: Port, axis: int) -> str:
    shape = port.shape or ()
    name = str(shape[axis] or "").lower()
    if "batch" in name:
        return "batch"
    if is_mask(port) and axis == len(shape) - 1 > 0 and "encoder" not in f"{name} {port.name}":
        return "total"
    if axis == 0 and not re.search("seq|len|time", name):
        return "batch"
    if not name and (axis, len(shape)) == (1, 3) and isinstance(shape[0], int) and _is_state(port):
        return "batch"
    if _is_cache(port) and axis == len(shape) - 2:
        return "past"
    return "image" if axis in uses.image_axes(port) else "length"


def _total_length(ports: Sequence[Port], shapes: Mapping[str, Sequence[Any]]) -> int | None:
    """What a mask covers: the cached positions and the new ones."""
    for port in ports:
        shape = shapes[port.name]
        if len(shape) in (2, 3) and not (is_mask(port) or _is_cache(port) or "encoder" in port.name):
            return (past_length(ports, shapes) or 0) + shape[1] if isinstance(shape[1], int) else None
    return None


def _evaluate(formula: str | None, known: Mapping[str, int]) -> int | None:
    """Exporters name dimensions with formulas, such as "2*s0 + 1"."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return known[ast.unparse(node)]

    try:
        size = value(ast.parse((formula or "")[:200], mode="eval").body)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
    return size if size >= 0 else None
