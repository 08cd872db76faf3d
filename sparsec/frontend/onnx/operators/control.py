"""If, Loop and Scan."""

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.operators.slicing import flip, row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import most, product, spell, unequal
from sparsec.frontend.onnx.values import TensorList, Value, dense, is_constant, symbolic
from sparsec.ir import Size

_ENDLESS = 2**40
_LONGEST_UNROLLED = 4096


@operator("If")
def if_(node: Node) -> Value:
    graph, facts = node.graph, node.graph.facts
    then, otherwise = (
        lambda name=name: node.scope.run_subgraph(node, node.attribute(name)) for name in ("then_branch", "else_branch")
    )
    (flag,) = graph.sizes(graph.cast(_single(node, node.value(0)), "int64"))
    if isinstance(taken := facts.decide(unequal(flag, 0)), bool):
        return then() if taken else otherwise()
    known, forks = facts.mark(), len(facts.forks)
    try:
        return control.either(graph, flag, then, otherwise)
    except control.RanksDiffer:
        facts.forget_since(known)
        del facts.forks[forks:]
    # PyTorch writes this for squeeze(axis) of a dynamic size.
    usual = facts.for_large_sizes(flag) != 0
    need = "to take its other branch, as no program of the module suits the ranks that this one gives"
    return then() if facts.fork(node.proto.output[0], unequal(flag, 0), usual, need) else otherwise()


@operator("Loop")
def loop(node: Node) -> Value:
    graph, body = node.graph, node.attribute("body")
    count = most(graph.sizes(_single(node, node.value(0)))[0], 0) if node.has(0) else _ENDLESS
    going = _single(node, node.optional(1, np.array(True)))
    initial = [node.value(index) for index in range(2, len(node.inputs))]

    def step(number: Size, carried: list[Value]) -> list[Value]:
        condition, *rest = node.scope.run_subgraph(node, body, [symbolic([number], ()), *carried])
        return [_single(node, condition), *rest]

    if any(isinstance(value, TensorList) for value in initial):
        return _unroll(count, [going, *initial], step)[1:]
    if not node.has(1) or (is_constant(going) and dense(going) and _keeps_going(node)):
        if not node.has(0):
            raise ModelError("never ends")
        return control.repeat(graph, count, initial, lambda number, carried: step(number, [going, *carried])[1:])
    return control.repeat(graph, count, [going, *initial], step, conditional=True)[1:]


def _keeps_going(node: Node) -> bool:
    """Whether the body hands its condition on as it is, or gives a constant true."""
    body = node.attribute("body")
    sources = {inner.output[0]: inner.input[0] for inner in body.node if inner.op_type == "Identity"}
    name = body.output[0].name
    while name in sources:
        name = sources[name]
    value = node.scope.values.get(name)
    return name == body.input[1].name or (is_constant(value) and bool(dense(value).all()))


def _unroll(count: Size, carried: list[Value], step: control.Step) -> list[Value]:
    """A sequence's length is known when compiling, so the loop that builds one must be too."""
    for number in range(_LONGEST_UNROLLED):
        if not isinstance(count, int) or not is_constant(carried[0]):
            break
        if number == count or not dense(carried[0]):
            return carried
        carried = list(step(number, carried))[: len(carried)]
    raise UnsupportedError(f"carries a sequence, so it needs a fixed number of steps, below {_LONGEST_UNROLLED}")


@operator("Scan")
def scan(node: Node) -> Value:
    graph, body, count = node.graph, node.attribute("body"), node.attribute("num_scan_inputs")
    if node.opset < 9:
        raise UnsupportedError("has a batch axis, as only opset 8 had. Convert the model to a newer opset")
    initial, scanned = node.values()[:-count], node.values()[-count:]
    axes = node.attribute("scan_input_axes", [0] * count)
    axes = [from_front(axis, len(graph.shape(value))) for axis, value in zip(axes, scanned, strict=True)]
    backwards = node.attribute("scan_input_directions", [0] * count)
    length = graph.shape(scanned[0])[axes[0]]
    for value, axis in zip(scanned, axes, strict=True):
        length = graph.facts.unify(length, graph.shape(value)[axis], f"inputs that all have {spell(length)} steps")

    def step(number: Size, carried: list[Value]) -> list[Value]:
        places = [length - 1 - number if back else number for back in backwards]
        rows = [row_of(graph, *entry) for entry in zip(scanned, axes, places, strict=True)]
        return node.scope.run_subgraph(node, body, carried + rows)

    results = control.repeat(graph, length, initial, step)
    stacks = results[len(initial) :]
    settings = (node.attribute(f"scan_output_{name}", [0] * len(stacks)) for name in ("axes", "directions"))
    for index, (stack, axis, back) in enumerate(zip(stacks, *settings, strict=True), len(initial)):
        order = list(range(1, len(graph.shape(stack))))
        order.insert(from_front(axis, len(order) + 1), 0)
        results[index] = graph.transpose(flip(graph, stack, 0) if back else stack, order)
    return results


def _single(node: Node, value: Value) -> Value:
    node.graph.facts.unify(product(node.graph.shape(value)), 1, "a single value as a condition or a count")
    return node.graph.reshape(value, [])
