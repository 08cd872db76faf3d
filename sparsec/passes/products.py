"""Recognise the products that have a constant weight. The compiler, its layer table and `prune` all ask here."""

import math
from dataclasses import dataclass, replace

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops.weights import Convolve, StoredWeight
from sparsec.passes.graph import Graph, Var, graphs_of
from sparsec.passes.shapes import before_swap, last_two_swapped
from sparsec.sparsity.matrix import Matrix

_CONVOLUTIONS = {"nn.conv1d": "W", "nn.conv2d": "HW", "nn.conv3d": "DHW"}  # with the axes of their images
_MOST_MATRICES, _SMALLEST_MATRIX = 512, 64  # beyond these, a stack is a table whose entries happen to be matrices


@dataclass(frozen=True, eq=False)
class Choice:
    """A gather along a table's first axis."""

    table: relax.Expr
    indices: relax.Expr
    shape: list[ir.Size]  # of the result's axes that the indices give


@dataclass(frozen=True, eq=False)
class Product:
    weight: StoredWeight  # its values are [*stack, outputs, inputs], or [outputs, inputs, *window]
    shape: tuple[int, ...]  # of those values
    operand: relax.Expr  # what the weight multiplies
    weight_first: bool = False
    convolve: Convolve | None = None
    choice: Choice | None = None  # of a matrix of the stack for each of the operand's

    @property
    def dtype(self) -> str:
        """As the file stores the weight."""
        return "int8" if isinstance(self.weight.values, Matrix) else str(self.weight.values.dtype)

    @property
    def refusal(self) -> str | None:
        """Why it cannot be a layer."""
        if (dtype := ir.dtype_of(self.operand)) != "float32":
            return f"the sparse kernels do not take {dtype}"
        if not self.convolve and math.prod(self.shape[:-2]) > 1:
            return "its weight is a stack of matrices that are too dense, small or many to be layers of their own"
        return None

    @property
    def can_be_unstacked(self) -> bool:
        if self.convolve or isinstance(self.weight.values, Matrix) or ir.dtype_of(self.operand) != "float32":
            return False
        return 1 < math.prod(self.shape[:-2]) <= _MOST_MATRICES and math.prod(self.shape[-2:]) >= _SMALLEST_MATRIX


def products_of(module: tvm.IRModule) -> list[Product]:
    """Of a module as a frontend gave it, in the file's order."""
    found = (product for graph in graphs_of(module) for var in graph if (product := product_at(graph, var)))
    return sorted(found, key=lambda product: product.weight.position)


def product_at(graph: Graph, var: Var) -> Product | None:
    if graph.operator(var) == "matmul":
        left, right = graph.arguments(var)
        return _matrix_product(graph, var, left, right, False) or _matrix_product(graph, var, right, left, True)
    if convolve := graph.spec(var, Convolve) or _convolve_of(graph, var):
        image, kernel = graph.arguments(var)
        if weight := _weight_of(graph, var, kernel):
            return Product(weight, _fixed_shape(kernel), image, convolve=convolve)
    return None


def choice_of(graph: Graph, var: relax.Expr) -> Choice | None:
    operator = graph.operator(var)
    if operator not in ("take", "gather_nd") or not isinstance(graph.arguments(var)[1].ty, relax.TensorType):
        return None
    (table, indices), attributes = graph.arguments(var), graph.attributes(var)
    shape = ir.shape_of(indices)
    if operator == "take":
        return Choice(table, indices, shape) if attributes.axis == 0 and attributes.mode == "fast" else None
    return Choice(table, indices, shape[:-1]) if attributes.batch_dims == 0 and shape[-1] == 1 else None


def _matrix_product(graph: Graph, var: Var, operand: relax.Expr, constant: relax.Expr, first: bool) -> Product | None:
    source = before_swap(graph, constant)
    swapped, constant = (False, constant) if source is None else (True, source)
    choice = choice_of(graph, constant)
    if not (weight := _weight_of(graph, var, choice.table if choice else constant)):
        return None
    values = weight.values
    if isinstance(values, Matrix):
        assert first != swapped, "a Matrix has its outputs first"
    elif values.ndim == 1:
        values = values.reshape(1, -1)
    elif first == swapped:
        values = values.transpose(last_two_swapped(values.ndim))
    product = Product(replace(weight, values=values), tuple(map(int, values.shape)), operand, first, choice=choice)
    return (
        product
        if not choice or (len(product.shape) == 3 and operand.ty.ndim >= 2 and product.can_be_unstacked)
        else None
    )


def _weight_of(graph: Graph, product: Var, operand: relax.Expr) -> StoredWeight | None:
    """A plain constant's layer is named after the product's variable."""
    if (values := ir.array_of(operand)) is None or not values.size:
        return graph.spec(operand, StoredWeight)
    operator = "MatMul" if graph.operator(product) == "matmul" else "Conv"
    return StoredWeight(values, product.name, operator, graph.position(product))


def _convolve_of(graph: Graph, var: Var) -> Convolve | None:
    if not (image := _CONVOLUTIONS.get(graph.operator(var) or "")):
        return None
    attributes = graph.attributes(var)
    layouts = map(str, (attributes.data_layout, attributes.kernel_layout, attributes.out_layout))
    if list(layouts) != [f"NC{image}", f"OI{image}", f"NC{image}"]:
        return None
    strides, dilations, pads = (
        tuple(map(int, sizes)) for sizes in (attributes.strides, attributes.dilation, attributes.padding)
    )
    return Convolve(strides, dilations, int(attributes.groups), pads)


def _fixed_shape(tensor: relax.Expr) -> tuple[int, ...]:
    return tuple(map(int, ir.shape_of(tensor)))
