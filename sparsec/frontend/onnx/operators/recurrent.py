"""LSTM, GRU and RNN. One layer projects all the inputs, and a loop holds the layer that reads the state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.products import multiply, swap_last
from sparsec.frontend.onnx.operators.slicing import flip, join, part, row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import spell, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size

Activation = Callable[[Term], Term]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_FACTORS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}


@operator(*_GATES)
def recurrent(node: Node) -> Value:
    graph, direction = node.graph, node.choice("direction", ("forward", "reverse", "bidirectional"))
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if [node.rank(index) for index in range(3)] != [3, 3, 3]:
        raise ModelError("needs an input and weights of rank 3")
    size = node.shape(2)[2]
    graph.facts.require(size >= 1, "at least one hidden unit")
    for index in (1, 2):
        need = f"weights for {len(backwards)} directions of {spell(size)} units, not {spell_shape(node.shape(index))}"
        graph.facts.unify(node.shape(index)[0], len(backwards), need)
        graph.facts.unify(node.shape(index)[1], _GATES[node.type] * size, need)
    activations, count = list(_activations(node, len(backwards))), len(_USUAL_ACTIVATIONS[node.type])
    runs = [
        _Direction(node, number, back, size, activations[number * count : (number + 1) * count]).run()
        for number, back in enumerate(backwards)
    ]
    stack, *states = (
        join(graph, [graph.reshape(x, [*graph.shape(x)[:-2], 1, *graph.shape(x)[-2:]]) for x in results], -3)
        for results in zip(*runs, strict=True)
    )
    if node.attribute("layout", 0):
        return graph.transpose(stack, [2, 0, 1, 3]), *(graph.transpose(state, [1, 0, 2]) for state in states)
    return stack, *states


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    usual = _USUAL_ACTIVATIONS[node.type] * directions
    names = node.attribute("activations", None) or usual
    if len(names) < len(usual):
        raise ModelError(f"needs {len(usual)} activations, but has {len(names)}")
    given = {factor: iter(node.attribute(f"activation_{factor}", [])) for factor in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _FACTORS}
    for written in names:
        if (name := spellings.get(written.lower())) is None:
            raise UnsupportedError(f"has the activation {written!r}, which sparsec does not know")
        yield _activation(node, name, {key: next(given[key], usual) for key, usual in _FACTORS[name].items()})


def _activation(node: Node, name: str, factors: dict[str, float]) -> Activation:
    if name == "Affine":
        return lambda x: x * factors["alpha"] + factors["beta"]
    if name == "ScaledTanh":
        return lambda x: (x * factors["beta"]).apply("tanh") * factors["alpha"]
    return lambda x: Term(node.graph, node.convert(name, x.value, **factors))


@dataclass(frozen=True)
class _Direction:
    node: Node
    number: int
    backwards: bool
    size: Size
    activations: list[Activation]

    def run(self) -> list[Value]:
        """Every step's hidden state, and then the last states."""
        node, graph = self.node, self.node.graph
        projected = self._product("input", Term(graph, self._steps_first(0)), 1, 0, _GATES[node.type])
        if node.has(3):
            projected += self._bias()
        length, batch, width = projected.shape
        row = [batch, 1, self.size]
        initial = [
            graph.reshape(self._initial(index, batch), row) for index in ((5, 6) if node.type == "LSTM" else (5,))
        ]
        lengths = None
        if node.has(4):
            lengths = Term(graph, graph.expect(node.value(4), [batch], "lengths")).cast("int64").reshape([batch, 1, 1])

        cells: dict[str, Callable[..., list[Term]]] = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}

        def step(number: Size, carried: list[Value]) -> list[Value]:
            place = length - 1 - number if self.backwards else number
            old = [Term(graph, state) for state in carried]
            given = Term(graph, row_of(graph, projected.value, 0, place)).reshape([batch, 1, width])
            new = cells[node.type](given, *old)
            if lengths is None:
                return [state.value for state in (*new, new[0])]
            active = lengths > Term.of_size(graph, place, "int64")
            return [active.choose(*pair).value for pair in (*zip(new, old, strict=True), (new[0], 0))]

        *states, stack = control.repeat(graph, length, initial, step)
        if lengths is not None:
            states = [(lengths > 0).choose(state, 0).value for state in states]
        stack = graph.reshape(flip(graph, stack, 0) if self.backwards else stack, [length, batch, self.size])
        return [stack, *(graph.reshape(state, [batch, self.size]) for state in states)]

    def _plain(self, given: Term, hidden: Term) -> list[Term]:
        return [self._activate(0, self._product("state", hidden, 2, 0, 1) + given)]

    def _gru(self, given: Term, hidden: Term) -> list[Term]:
        resets_after = self.node.attribute("linear_before_reset", 0)
        recalled = self._product("state", hidden, 2, 0, 3 if resets_after else 2)
        update, reset = (self._activate(0, self._gate(recalled, at) + self._gate(given, at)) for at in (0, 1))
        if not resets_after:
            memory = self._product("reset state", reset * hidden, 2, 2, 1)
        elif self.node.has(3):
            memory = reset * (self._gate(recalled, 2) + self._gate(self._own(3), 5))
        else:
            memory = reset * self._gate(recalled, 2)
        return [(1 - update) * self._activate(1, memory + self._gate(given, 2)) + update * hidden]

    def _lstm(self, given: Term, hidden: Term, cell: Term) -> list[Term]:
        gates = self._product("state", hidden, 2, 0, 4) + given

        def opening(at: int, seen: Term) -> Term:
            gate = self._gate(gates, at)
            return self._activate(0, gate + self._gate(self._own(7), at) * seen if self.node.has(7) else gate)

        admitted = opening(0, cell)
        kept = 1 - admitted if self.node.attribute("input_forget", 0) else opening(2, cell)
        cell = kept * cell + admitted * self._activate(1, self._gate(gates, 3))
        return [opening(1, cell) * self.activations[2](cell), cell]

    def _activate(self, which: int, value: Term) -> Term:
        limit = self.node.attribute("clip", None)
        return self.activations[which](value if limit is None else value.clip(-limit, limit))

    def _bias(self) -> Term:
        """Both of the file's, except the one that a GRU's reset gate is to scale."""
        graph, gates, both = self.node.graph, _GATES[self.node.type], self._own(3)
        graph.facts.unify(both.shape[0], 2 * gates * self.size, "two biases for each gate")
        if self.node.attribute("linear_before_reset", 0):
            shared = self._gate(both, 0, 2) + self._gate(both, 3, 2)
            return Term(graph, join(graph, [shared.value, self._gate(both, 2).value], 0))
        return self._gate(both, 0, gates) + self._gate(both, gates, gates)

    def _product(self, role: str, value: Term, index: int, first: int, count: int) -> Term:
        graph = self.node.graph
        weight = part(graph, self._own(index).value, 0, first * self.size, count * self.size)
        layer = self.node.renamed(f"reverse {role}" if self.number else role)
        return Term(graph, multiply(layer, value.value, swap_last(graph, weight), inputs=(0, index)))

    def _gate(self, value: Term, first: int, count: int = 1) -> Term:
        """Of a vector, or of [batch, 1, gates * size], whose cut then fuses with the arithmetic on it."""
        graph, (*leading, width) = self.node.graph, value.shape
        if not leading:
            return Term(graph, part(graph, value.value, 0, first * self.size, count * self.size))
        return Term(
            graph, part(graph, value.reshape([leading[0], width // self.size, self.size]).value, 1, first, count)
        )

    def _own(self, index: int) -> Term:
        """This direction's part of an input."""
        node = self.node
        node.graph.facts.require(node.shape(index)[0] > self.number, f"{node.proto.input[index]!r} for each direction")
        return Term(node.graph, row_of(node.graph, node.value(index), 0, self.number))

    def _initial(self, index: int, batch: Size) -> Value:
        node, graph = self.node, self.node.graph
        if not node.has(index):
            return graph.broadcast_to(np.zeros((), node.dtype(0)), [batch, self.size])
        states = graph.expect(self._steps_first(index), [node.shape(1)[0], batch, self.size], "an initial state")
        return row_of(graph, states, 0, self.number)

    def _steps_first(self, index: int) -> Value:
        node = self.node
        return node.graph.transpose(node.value(index), [1, 0, 2] if node.attribute("layout", 0) else [0, 1, 2])
