"""Spell a network's grids out as QuantizeLinear and DequantizeLinear nodes, and narrow its embedding tables."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from sparsec.frontend.onnx.source import Constant, Source
from sparsec.tools.compression.network import Network, with_inputs, without_unused
from sparsec.tools.pruning.grids import Grid, weight_steps
from sparsec.tools.pruning.sites import Site, attributes_of, readers_of
from sparsec.tools.pruning.tracing import stored

_SMALLEST_TABLE = 1 << 16  # values


def exported(network: Network) -> Source:
    source = network.source
    constants, sites = dict(source.constants), {site.output: site for site in network.grids}
    tables = set(narrowed_tables(source)) if network.grids else set()
    rounded: dict[tuple[str, Grid], str] = {}
    shared: dict[str, str] = {}  # images that a residual takes as bytes too
    nodes: list[onnx.NodeProto] = []
    for node in source.nodes:
        if site := sites.get(node.output[0]):
            activation, grid = site.weight.activation, network.grids[site]
            if (activation, grid) not in rounded:
                rounded[activation, grid] = name = f"{site.output}/input"
                nodes += _rounding(site, grid, name, constants)
                if site.shares_image:
                    shared.setdefault(activation, name)
            nodes.append(_weight(source, site, grid, constants))
            nodes.append(with_inputs(node, {0: rounded[activation, grid], 1: nodes[-1].output[0]}))
        elif node.op_type == "Gather" and node.input[0] in tables:
            nodes += _narrow_gather(source, node, constants)
        else:
            own = {at: shared[name] for at, name in enumerate(node.input) if name in shared and node.op_type == "Add"}
            nodes.append(with_inputs(node, own) if own else node)
    return without_unused(replace(source, nodes=tuple(nodes), constants=constants))


def narrowed_tables(source: Source) -> list[str]:
    return [
        name
        for name, nodes in readers_of(source.nodes).items()
        if (table := source.constants.get(name)) is not None
        and (table.ndim, table.dtype) == (2, np.float32)
        and table.size >= _SMALLEST_TABLE
        and all(node.op_type == "Gather" and not attributes_of(node).get("axis") for node in nodes)
        and np.isfinite(stored(source, name)).all()
    ]


def _rounding(site: Site, grid: Grid, name: str, constants: dict[str, Constant]) -> Iterator[onnx.NodeProto]:
    value, parameters = site.weight.activation, [f"{name}/scale", f"{name}/zero"]
    constants.update(zip(parameters, (np.array(grid.step, np.float32), np.array(grid.zero, np.uint8)), strict=True))
    if grid.smoothing is not None:
        after = len(site.window.sizes) if site.window else -1 - site.weight.feature_axis
        constants[f"{name}/smoothing"] = (1 / grid.smoothing).astype(np.float32).reshape(-1, *[1] * after)
        yield _node("Mul", [value, f"{name}/smoothing"], value := f"{name}/smoothed")
    yield _node("QuantizeLinear", [value, *parameters], f"{name}/levels")
    yield _node("DequantizeLinear", [f"{name}/levels", *parameters], name)


def _weight(source: Source, site: Site, grid: Grid, constants: dict[str, Constant]) -> onnx.NodeProto:
    matrix, view = site.weight.matrix(source), site.weight.view
    matrix = matrix * grid.columns(matrix.shape[1])
    steps, names = weight_steps(matrix), [f"{view.tensor}/{part}" for part in ("levels", "scale", "zero")]
    levels = site.tensor_from(source, np.rint(matrix / steps[:, None]), np.int8)
    constants.update(zip(names, (levels, steps, np.zeros(len(steps), np.int8)), strict=True))
    return _node("DequantizeLinear", names, f"{view.tensor}/rounded", axis=view.axes[0])


def _narrow_gather(source: Source, node: onnx.NodeProto, constants: dict[str, Constant]) -> Iterator[onnx.NodeProto]:
    """Only the rows that are read are widened, by any runtime."""
    (name, indices), (result,) = node.input, node.output
    table = stored(source, name)
    steps = np.maximum(np.abs(table).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    constants.update({f"{name}/levels": np.rint(table / steps).astype(np.int8), f"{name}/scale": steps})
    yield _node("Gather", [f"{name}/levels", indices], f"{result}/levels")
    yield _node("Gather", [f"{name}/scale", indices], f"{result}/scale")
    yield _node("Cast", [f"{result}/levels"], f"{result}/wide", to=onnx.TensorProto.FLOAT)
    yield _node("Mul", [f"{result}/wide", f"{result}/scale"], result)


def _node(operator: str, inputs: list[str], output: str, **attributes: int) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [output], output, None, None, None, **attributes)
