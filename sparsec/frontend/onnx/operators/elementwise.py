"""Arithmetic, comparison, logic and conversion."""

import functools

import numpy as np
from tvm import relax, tirx

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.values import DTYPES, Value, dense, dtype_named, is_constant, is_float

_DIRECT = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Sqrt", "Exp", "Log", "Erf", "Add", "Equal", "Where")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Greater", "Less", "Sigmoid")},
    **{name: name.lower() for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", "IsNaN")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    "Neg": "negative",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


@operator(*_DIRECT)
def direct(node: Node) -> Value:
    if node.attribute("broadcast", 0) and node.attribute("axis", None) is not None:
        raise UnsupportedError("broadcasts along an axis, as opsets before 7 did. Convert the model to a newer opset")
    return node.graph.apply(_DIRECT[node.type], *node.values())


@operator(*_VARIADIC)
def variadic(node: Node) -> Value:
    graph, values = node.graph, node.values()
    result = functools.reduce(functools.partial(graph.apply, _VARIADIC[node.type]), values)
    return graph.apply("divide", result, len(values)) if node.type == "Mean" else result


@operator("Identity")
def identity(node: Node) -> Value:
    return node.inputs[0]


@operator("Dropout")
def dropout(node: Node) -> Value:
    graph = node.graph
    if node.has(2):
        inactive = graph.apply("equal", node.optional(1, np.float32(0.5).reshape(())), 0)
        (allowed,) = graph.sizes(graph.apply("logical_or", graph.apply("logical_not", node.value(2)), inactive))
        graph.facts.require(allowed > 0, "training_mode to be off, as sparsec compiles only for inference")
    kept = np.ones((), "bool" if node.opset >= 10 else node.dtype(0))
    return node.value(0), graph.broadcast_to(kept, node.shape(0)) if node.wants(1) else None


@operator("Cast", "CastLike")
def cast(node: Node) -> Value:
    dtype = dtype_named(node.attribute("to")) if node.type == "Cast" else node.dtype(1)
    if dtype.startswith("float8") or dtype == "object":
        raise UnsupportedError(f"converts to {dtype.replace('object', 'string')}, which sparsec cannot compute with")
    return node.graph.cast(node.value(0), dtype)


@operator("BitCast")
def bit_cast(node: Node) -> Value:
    source, target = node.dtype(0), dtype_named(node.attribute("to"))
    if target not in DTYPES[1:] or source == "bool" or np.dtype(source).itemsize != np.dtype(target).itemsize:
        raise UnsupportedError(f"reinterprets bits as {target}. That works between integers, float32 and float64")
    return node.graph.map("bit_cast", lambda x: tirx.reinterpret(target, x), node.value(0))


@operator("Reciprocal")
def reciprocal(node: Node) -> Value:
    return node.graph.apply("divide", 1, node.value(0))


@operator("Pow")
def power(node: Node) -> Value:
    graph, dtype = node.graph, node.dtype(0)
    working = dtype if is_float(node.value(0)) else "float64"
    return graph.cast(graph.apply("power", *(graph.cast(value, working) for value in node.values())), dtype)


@operator("Mod")
def modulo(node: Node) -> Value:
    graph, values = node.graph, node.values()
    truncated = node.attribute("fmod", 0)
    if not is_float(values[0]) or all(map(is_constant, values)):
        return graph.apply("mod" if truncated else "floor_mod", *values)

    def remainder(dividend: tirx.Expr, divisor: tirx.Expr) -> tirx.Expr:
        rest, zero = tirx.fmod(dividend, divisor), tirx.const(0, node.dtype(0))
        if truncated:
            return rest
        moved = tirx.Select(tirx.NE(rest < zero, divisor < zero), rest + divisor, rest)
        return tirx.Select(tirx.EQ(rest, zero), tirx.copysign(zero, divisor), moved)

    return graph.map("mod", remainder, *values)


@operator("BitShift")
def bit_shift(node: Node) -> Value:
    """A shift by the type's width or more, or by a negative count, pushes every bit out."""
    dtype, left = node.dtype(0), node.choice("direction", ("LEFT", "RIGHT")) == "LEFT"
    zero, last = tirx.const(0, dtype), tirx.const(np.dtype(dtype).itemsize * 8 - 1, dtype)

    def shift(x: tirx.Expr, count: tirx.Expr) -> tirx.Expr:
        inside = tirx.And(count >= zero, count <= last)
        count = tirx.Select(inside, count, last)
        if not left and dtype.startswith("int"):
            return x >> count
        return tirx.Select(inside, x << count if left else x >> count, zero)

    return node.graph.map("bit_shift", shift, *node.values())


@operator("Round")
def round_to_even(node: Node) -> Value:
    value = node.value(0)
    return np.rint(dense(value)) if is_constant(value) else node.graph.map("round", tirx.nearbyint, value)


@operator("Sign")
def sign(node: Node) -> Value:
    graph, x = node.graph, node.value(0)
    negative = x if node.dtype(0).startswith("uint") else graph.apply("where", graph.apply("less", x, 0), -1, x)
    return graph.apply("where", graph.apply("greater", x, 0), 1, negative)


@operator("IsInf")
def is_infinite(node: Node) -> Value:
    graph, x = node.graph, node.value(0)
    limits = [
        limit for side, limit in (("positive", np.inf), ("negative", -np.inf)) if node.attribute(f"detect_{side}", 1)
    ]
    tests = [graph.apply("equal", x, limit) for limit in limits]
    if not tests:
        return graph.broadcast_to(np.array(False), node.shape(0))
    return functools.reduce(functools.partial(graph.apply, "logical_or"), tests)


@operator("Log1p", "Expm1")
def near_zero(node: Node) -> Value:
    """The C library's versions keep their precision near 0."""
    dtype = node.dtype(0)
    function = node.type.lower() + "f" * (dtype == "float32")
    return node.graph.map(function, lambda x: tirx.call_pure_extern(dtype, function, x), node.value(0))


@operator("Clip")
def clip(node: Node) -> Value:
    graph, x = node.graph, node.value(0)
    low, high = node.optional(1, node.attribute("min", None)), node.optional(2, node.attribute("max", None))
    limits = [-np.inf if low is None else low, np.inf if high is None else high]
    if isinstance(x, relax.Expr) and is_float(x) and all(isinstance(limit, float | np.ndarray) for limit in limits):
        low, high = (float(np.asarray(limit).item()) for limit in limits)
        if low <= high:
            return graph.emit(relax.op.clip(graph.tensor(x), low, high))
    for name, limit in (("maximum", low), ("minimum", high)):
        if limit is not None:
            x = graph.apply(name, x, limit)
    return x
