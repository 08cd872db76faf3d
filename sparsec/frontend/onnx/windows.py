"""Where a sliding window lands: the attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparsec.errors import ModelError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.sizes import choose, most, spell, spell_shape
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size


@dataclass(frozen=True)
class Window:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[Any, ...]  # all the beginnings, then all the ends; symbolic under auto_pad with a dynamic image
    output: tuple[Size, ...]
    overhangs: bool  # whether ceil_mode may add a position that reaches beyond the padding


def steps_of(node: Node, rank: int) -> tuple[tuple[int, ...], tuple[int, ...], list[Size]]:
    """Strides, dilations and explicit pads."""
    strides, dilations = (tuple(node.attribute(name, None) or [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", None) or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ModelError(f"has strides, dilations or pads that do not suit {rank} image dimensions")
    if min(strides + dilations) < 1 or min(pads) < 0:
        raise ModelError("needs positive strides and dilations, and pads that are not negative")
    return strides, dilations, pads


def padding_mode(node: Node) -> str:
    return node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")) or "NOTSET"


def slide(node: Node, image: Sequence[Size], sizes: Sequence[int]) -> Window:
    facts, rank = node.graph.facts, len(sizes)
    if len(image) != rank or rank == 0 or min(sizes) < 1:
        raise ModelError(f"cannot slide a window of {list(sizes)} over an image of {spell_shape(image)}")
    strides, dilations, pads = steps_of(node, rank)
    mode = padding_mode(node)
    output, overhangs = [], False
    for axis, (length, stride) in enumerate(zip(image, strides, strict=True)):
        span = (sizes[axis] - 1) * dilations[axis] + 1
        if mode.startswith("SAME"):
            count = (length + stride - 1) // stride
            total = facts.simplify(most((count - 1) * stride + span - length, 0))
            pads[axis] = facts.simplify((total + (mode == "SAME_LOWER")) // 2)
            pads[rank + axis] = facts.simplify(total - pads[axis])
            output.append(count)
            continue
        if mode == "VALID":
            pads[axis] = pads[rank + axis] = 0
        room = length + pads[axis] + pads[rank + axis] - span
        count = floored = room // stride + 1
        if node.attribute("ceil_mode", 0) and stride > 1:
            count = (room + stride - 1) // stride + 1
            count = choose((count - 1) * stride >= length + pads[axis], count - 1, count)
            overhangs |= facts.decide(count > floored) is not False
        facts.require_positive(count, f"an image that holds its window of {span}, but is given {spell(length)}")
        output.append(count)
    return Window(tuple(sizes), strides, dilations, tuple(pads), tuple(node.graph.settle(output)), overhangs)


def convolution_window(node: Node, value: Value, weight: Sequence[Size]) -> tuple[Window, Value]:
    """Check a convolution's input against its weight's shape. Returns the input with the agreed shape."""
    graph, groups = node.graph, node.attribute("group", 1)
    shape = graph.shape(value)
    if len(shape) != len(weight) or len(shape) < 3:
        raise ModelError(f"has a weight of {spell_shape(weight)} for an input of {spell_shape(shape)}")
    sizes = node.attribute("kernel_shape", None) or list(weight[2:])
    graph.facts.require(all(isinstance(size, int) for size in sizes), "a kernel of fixed size")
    for declared, found in zip(sizes, weight[2:], strict=True):
        graph.facts.unify(declared, found, f"a weight that suits its kernel_shape {sizes}")
    graph.facts.require(groups > 0, "at least one group")
    graph.facts.unify(weight[0] % groups, 0, f"output channels that divide into {groups} groups")
    need = f"{spell(weight[1] * groups)} input channels to match its weight, but is given {spell(shape[1])}"
    shape[1] = graph.facts.unify(shape[1], weight[1] * groups, need)
    return slide(node, shape[2:], sizes), graph.reshape(value, shape)
