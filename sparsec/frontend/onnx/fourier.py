"""The fast Fourier transform. A complex tensor is [2, length, columns]: its real parts, then its imaginary ones."""

import functools
from operator import add

import numpy as np
from tvm import relax, te, tirx

from sparsec import ir
from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.graph import Graph, select_entry
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import flip, join, padded, part, row_of
from sparsec.frontend.onnx.sizes import choose, expression, most
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import dtype_of
from sparsec.ir import Size
from sparsec.ops.algebra import Butterflies

_LARGEST_RADIX = 64  # a length with a larger prime factor goes through a convolution
_LARGEST_UNROLLED = 5
_ROOT_BLOCK = 32
_POWERS = [2**exponent for exponent in range(33)]


def transform(signal: Term, sign: int) -> Term:
    """Each column's sums of x[t] exp(sign 2 pi i k t / length)."""
    length = signal.shape[1]
    if isinstance(length, int):
        radices = _radices(length)
        return _by_convolution(signal, sign) if radices is None else _in_stages(signal, sign, radices)
    graph, (stages, room) = signal.graph, _power_of_two(signal.graph, length)
    (result,) = control.either(
        graph,
        expression(room - length),
        lambda: [_by_convolution(signal, sign).reshape(signal.shape).value],
        lambda: [_by_butterflies(signal, sign, stages).value],
    )
    return Term(graph, result).reshape(signal.shape)


def with_length(signal: Term, length: Size) -> Term:
    """Cut, or extended with zeros."""
    graph, zero = signal.graph, np.zeros((), dtype_of(signal.value))
    missing = graph.facts.simplify(length - signal.shape[1])
    fitted = padded(graph, signal.value, [0, 0, 0], [0, missing, 0], "constant", zero)
    return Term(graph, fitted).reshape([signal.shape[0], length, signal.shape[2]])


def _radices(length: int) -> list[int] | None:
    found = []
    for radix in (4, *range(2, _LARGEST_RADIX)):
        while length > 1 and length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length <= 1 else None


def _power_of_two(graph: Graph, least: Size) -> tuple[Size, Size]:
    """The exponent and the value of the first that is large enough."""
    (stages,) = graph.settle([sum(choose(least > power, 1, 0) for power in _POWERS[:-1])])
    return stages, graph.settle([select_entry(_POWERS, stages)])[0]


def _in_stages(signal: Term, sign: int, radices: list[int]) -> Term:
    rotations, done = _rotations(signal, sign), 1
    for radix in radices:
        signal = _stage(signal, rotations, radix, done)
        done *= radix
    return signal


def _by_butterflies(signal: Term, sign: int, stages: Size) -> Term:
    """For a length of two to the power `stages`, which only running tells."""
    graph, length, dtype = signal.graph, signal.shape[1], dtype_of(signal.value)
    whole = Term.of_size(graph, length, "float64") * sign
    (blocks,) = graph.settle([length // (2 * _ROOT_BLOCK) + 1])
    # A cosine is slow, so each root is the product of two from short lists.
    coarse = _root(Term(graph, count_up(graph, blocks)).cast("float64") * _ROOT_BLOCK / whole, "float64")
    fine = _root(Term(graph, np.arange(_ROOT_BLOCK, dtype=np.float64)) / whole, "float64")
    roots = _times(fine.reshape([2, 1, _ROOT_BLOCK]), coarse).cast(dtype).reshape([2, blocks * _ROOT_BLOCK])
    arguments = [graph.tensor(signal.value), expression(stages), graph.tensor(roots.value)]
    kind = relax.TensorType([expression(size) for size in (2, *signal.shape)], dtype)
    return Term(graph, row_of(graph, graph.emit(ir.call(Butterflies(), arguments, kind)), 0, 0))


def _stage(signal: Term, rotations: Term, radix: int, done: int) -> Term:
    """Join `radix` transforms of length `done` into one. This is Stockham's order, which needs no sorting."""
    graph, (_, length, columns) = signal.graph, signal.shape
    (left,) = graph.settle([length // most(done * radix, 1)])
    (width,) = graph.settle([left * columns])

    def element(index: list[tirx.Expr], source: te.Tensor, rotations: te.Tensor, left: tirx.Expr) -> tirx.Expr:
        result, high, low, column = index

        def term(tap: Size) -> tirx.Expr:
            angle = tap * (high * source.shape[1] + low) * left % rotations.shape[2]
            return add(*(rotations(result, given, angle) * source(given, low, tap, column) for given in (0, 1)))

        if radix <= _LARGEST_UNROLLED:
            return functools.reduce(add, map(term, range(radix)))
        tap = te.reduce_axis((0, expression(radix)))
        return te.sum(term(tap.var), axis=tap)

    tensors = [graph.tensor(term.value) for term in (signal.reshape([2, done, radix, width]), rotations)]
    joined = graph.generate("fourier", [2, radix, done, width], element, *tensors, expression(left))
    return Term(graph, joined).reshape(signal.shape)


def _rotations(signal: Term, sign: int) -> Term:
    """[2, 2, length]: the matrix that multiplies by each root of unity."""
    graph, length = signal.graph, signal.shape[1]
    turns = Term(graph, count_up(graph, length)).cast("float64") / Term.of_size(graph, length, "float64")
    quarters = np.array([[0, 0.25], [-0.25, 0]]).reshape(2, 2, 1)
    return _cosine(turns * sign + quarters, dtype_of(signal.value))


def _root(turns: Term, dtype: str) -> Term:
    """[2, count, 1]: the complex numbers at these shares of a full turn."""
    return _cosine(turns.reshape([*turns.shape, 1]) + np.array([0, -0.25]).reshape(2, 1, 1), dtype)


def _cosine(turns: Term, dtype: str) -> Term:
    """Exactly 0 at a right angle, so that the spectrum of a real signal starts with a real number."""
    value = (turns * (2 * np.pi)).apply("cos")
    return (value.apply("abs") < 1e-14).choose(0, value).cast(dtype)


def _by_convolution(signal: Term, sign: int) -> Term:
    """Bluestein's algorithm, which serves any length with transforms whose length is a power of two."""
    graph, (_, length, columns), dtype = signal.graph, signal.shape, dtype_of(signal.value)
    stages, room = _power_of_two(graph, 2 * length - 1)

    def fast(term: Term, sign: int) -> Term:
        return transform(term, sign) if isinstance(room, int) else _by_butterflies(term, sign, stages)

    def chirp(places: Term, sign: int) -> Term:
        period = Term.of_size(graph, most(2 * length, 1), "int64")
        turns = (places * places).apply("mod", period).cast("float64") / period.cast("float64")
        return _root(turns * sign, dtype)

    places = Term(graph, count_up(graph, room))
    kernel = chirp(places.apply("minimum", Term.of_size(graph, room, "int64") - places), -sign)
    twist = chirp(Term(graph, count_up(graph, length)), sign)
    both = fast(Term(graph, join(graph, [with_length(_times(signal, twist), room).value, kernel.value], 2)), -1)
    spectra = (Term(graph, part(graph, both.value, 2, *span)) for span in ((0, columns), (columns, 1)))
    convolved = with_length(fast(_times(*spectra), 1), length)
    return _times(convolved, twist) / Term.of_size(graph, room, dtype)


def _times(first: Term, second: Term) -> Term:
    graph: Graph = first.graph
    real, imaginary = (Term(graph, part(graph, second.value, 0, at, 1)) for at in (0, 1))
    signs = np.array([-1, 1], dtype_of(first.value)).reshape(2, 1, 1)
    return first * real + Term(graph, flip(graph, first.value, 0)) * (imaginary * signs)
