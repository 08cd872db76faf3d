"""Turn the products that have a constant weight into `ops.Linear` and `ops.Convolution`, whatever the frontend."""

import math
from dataclasses import asdict, dataclass, field

import numpy as np
import tvm
from tvm import relax

from sparsec import ir, ops
from sparsec.ops.weights import StoredWeight
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.products import Product, product_at
from sparsec.passes.shapes import float_tensor, last_two_swapped, same_shape
from sparsec.passes.stacks import unstack
from sparsec.plan import Origin
from sparsec.sparsity.matrix import Matrix

Shared = dict[object, tuple[np.ndarray, Matrix]]  # by the values' place in memory, which the array keeps taken


@dataclass
class Findings:
    """What the pass saw, for the layer table and `analyze`."""

    module: tvm.IRModule | None = None  # as the pass left it, with each weight as the file has it
    # The products that are left to the default kernels, each with its weight's bytes and the reason.
    plain: list[tuple[Origin, int, str]] = field(default_factory=list)


def find_layers(findings: Findings | None = None) -> tvm.transform.Pass:
    shared: Shared = {}
    noted = findings or Findings()

    def rewrite(graph: Graph) -> None:
        unstack(graph)
        for var in graph:
            if (product := product_at(graph, var)) and product.refusal:
                size = math.prod(product.shape) * np.dtype(ir.dtype_of(product.operand)).itemsize
                noted.plain.append((_origin(product, _matrix_of(product, {})), size, product.refusal))
            elif product:
                graph.replace(var, _layer_call(graph, var, product, _matrix_of(product, shared)))
        for var, weight in graph.each(StoredWeight):
            graph.replace(var, _constant(weight, var))

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        noted.module = graph_pass("FindLayers", rewrite)(module)
        return noted.module.clone()

    return tvm.transform.module_pass(transform, opt_level=0, name="FindLayers")


def _matrix_of(product: Product, shared: Shared) -> Matrix:
    """Layers that share a weight share its Matrix, and so all that is worked out about it."""
    values = product.weight.values
    if isinstance(values, Matrix):
        return values
    values = values.reshape(product.shape[0] if product.convolve else math.prod(product.shape[:-1]), -1)
    if not isinstance(values, np.ndarray):
        return Matrix(values)
    key = (values.ctypes.data, values.shape, values.strides, values.dtype)
    if key not in shared:
        shared[key] = values, Matrix(values if values.dtype.kind == "f" else values.astype(np.float32))
    return shared[key][1]


def _origin(product: Product, matrix: Matrix) -> Origin:
    weight, shape = product.weight, product.shape if product.convolve or product.refusal else matrix.shape
    return Origin(weight.name, weight.operator, shape, matrix.sparsity, weight.position, product.dtype)


def _layer_call(graph: Graph, var: Var, product: Product, matrix: Matrix) -> relax.Expr:
    origin, x, outputs = _origin(product, matrix), product.operand, matrix.shape[0]
    if product.weight.scale != 1:
        matrix = matrix.scaled(np.full(outputs, product.weight.scale))
    if product.convolve:
        spec = ops.Convolution(origin=origin, weight=matrix, window=product.shape[2:], **asdict(product.convolve))
        return ir.call(spec, [x], var.ty)
    rank = x.ty.ndim
    swap = last_two_swapped(rank) if product.weight_first and rank > 1 else None
    if swap:
        x = graph.emit(relax.op.permute_dims(x, swap), var, var.name)
    shape = [*ir.shape_of(x)[:-1], outputs]
    layer = ops.Linear(
        origin=origin, weight=matrix, notes=product.weight.notes, usual_tokens=product.weight.usual_tokens
    )
    result = ir.call(layer, [x], float_tensor(*shape))
    if swap:
        result, shape = relax.op.permute_dims(graph.emit(result, var, var.name), swap), [shape[at] for at in swap]
    if same_shape(shape, ir.shape_of(var)):
        return result
    if any(isinstance(size, int) and size == 0 for size in shape):  # Relax's reshape reads a 0 as "unchanged"
        return relax.op.zeros(var.ty.shape, "float32")
    return relax.op.reshape(graph.emit(result, var, var.name), var.ty.shape)


def _constant(weight: StoredWeight, var: Var) -> relax.Expr:
    values = weight.values
    array = (
        values.dense() if isinstance(values, Matrix) else values if isinstance(values, np.ndarray) else values.toarray()
    )
    array = array.astype(ir.dtype_of(var), copy=False).reshape(ir.shape_of(var))
    return ir.constant(array if weight.scale == 1 else array * weight.scale)
