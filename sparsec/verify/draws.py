"""A random model is compared on one draw: the module holds its own, and onnxruntime reads it from tables."""

from collections import Counter
from collections.abc import Set

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sparsec.frontend.onnx import randomness
from sparsec.frontend.onnx.reading.order import all_nodes, names_read
from sparsec.frontend.onnx.source import Source
from sparsec.verify.editing import replace_nodes

_TABLE = 1 << 22  # numbers for a node whose shape only running tells
_MOST_TABLES = 16


def is_random(source: Source) -> bool:
    return any(node.op_type in randomness.OPERATORS for node in all_nodes(source.nodes))


def share_draws(model: onnx.ModelProto, source: Source) -> set[str]:
    """Replace random nodes by look-ups, and return their outputs. Those of functions, and Multinomial, stay."""
    opset, kinds = source.opsets.get("", 0), (*randomness.UNIFORM, *randomness.NORMAL, "Bernoulli")
    written = Counter(name for node in all_nodes(model.graph.node) for name in node.output)
    names = [node.output[0] for node in all_nodes(source.nodes) if node.op_type in kinds and opset >= 11]
    shared = set([name for name in names if written[name] == 1][:_MOST_TABLES])
    replace_nodes(model, lambda node: _look_up(node, opset) if shared & set(node.output) else [node])
    return shared


def left_to_chance(source: Source, shared: Set[str]) -> set[str]:
    """The values that depend on any other random node."""
    values: set[str] = set()
    for node in source.nodes:
        drawn = {inner.output[0] for inner in all_nodes([node]) if inner.op_type in randomness.OPERATORS}
        if drawn - shared or not values.isdisjoint(names_read(node)):
            values.update(node.output)
    return values


def _look_up(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def add(kind: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else add("Constant", value=numpy_helper.from_array(x)) for x in inputs]
        nodes.append(helper.make_node(kind, names, [f"{node.output[0]}.drawn.{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    shape = add("Shape", node.input[0]) if node.input else np.array(settings["shape"], np.int64)
    count = add("Size", node.input[0]) if node.input else np.array(np.prod(settings["shape"]), np.int64)
    places = add("Range", np.array(0), count, np.array(1))
    table = _table(node, settings, _TABLE if node.input else int(count)).astype(np.float32)
    values = add("Reshape", add("Gather", table, places), shape)
    if node.op_type == "Bernoulli":
        values = add("Less", values, add("Cast", node.input[0], to=onnx.TensorProto.FLOAT))
    if "dtype" in settings or not node.input or opset < 15:
        add("Cast", values, to=settings.get("dtype", onnx.TensorProto.FLOAT))
    else:
        add("CastLike", values, node.input[0])
    nodes[-1].output[0] = node.output[0]
    return nodes


def _table(node: onnx.NodeProto, settings: dict[str, float], length: int) -> np.ndarray:
    if node.op_type in randomness.NORMAL:
        standard = np.sqrt(-2 * np.log1p(-_fractions(node, 0, length))) * np.cos(
            2 * np.pi * _fractions(node, 1, length)
        )
        return standard * settings.get("scale", 1.0) + settings.get("mean", 0.0)
    low, high = settings.get("low", 0.0), settings.get("high", 1.0)
    return _fractions(node, 0, length) * (high - low) + low


def _fractions(node: onnx.NodeProto, use: int, length: int) -> np.ndarray:
    held = np.zeros(1, np.uint32)
    bits = randomness.random_bits(
        np.arange(length, dtype=np.uint32), (held, held), randomness.salt_of(node, use), np.uint32
    )
    return np.ldexp(bits.astype(np.float32), -randomness.FRACTION_BITS)
