"""The gates of a mixture of experts: which have exact zeros, and what those zeros make needless."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations

from tvm import relax
from tvm.relax import op

from sparsec import ir
from sparsec.ops import Layer
from sparsec.passes.graph import Graph, Var
from sparsec.passes.products import Product, product_at
from sparsec.passes.shapes import features_of, is_view, reshaped, same_size, tokens_of, ungrouped
from sparsec.passes.slices import sliced_axis
from sparsec.passes.tokenwise import tensors_of

# A router that gives exact zeros has one of these between its layer and its gates.
_SELECTIONS = {"topk", "argsort", "sort", "argmax", "where", "one_hot", "scatter_elements", "scatter_nd", "nn.relu"}
_SELECTIONS |= {"equal", "greater", "greater_equal", "less", "less_equal"}
_KEEP_ZERO = {"nn.relu", "nn.leakyrelu", "nn.silu", "nn.gelu", "nn.gelu_tanh", "tanh", "negative", "square"}


def selects(graph: Graph, gate: relax.Expr) -> bool:
    seen, pending = set(), [gate]
    while pending:
        var = pending.pop()
        value, layer = graph.value(var), graph.spec(var, Layer) or product_at(graph, var)
        if var in seen or value is None or layer:
            continue
        if graph.operator(var) in _SELECTIONS:
            return True
        seen.add(var)
        pending.extend(relax.analysis.free_vars(value))
    return False


def gate_results(graph: Graph) -> None:
    """Llama 4 gates its experts' inputs. Without a bias, zeros in are zeros out, which a gate on the results can say.

    Such a mixture is then routed like any other.
    """
    order = list(graph)
    gated = {var: pair for var in order if (pair := rows_and_gate(graph, var))}
    readers = Counter(ungrouped(graph, rows) for rows, _ in gated.values())
    for var, (rows, gate) in gated.items():
        products = _products_of_zeros(graph, var, order) if graph.value(var) is not None else []
        if not products:
            continue
        last, product = products[-1]
        if (len(product.shape) == 3 or readers[ungrouped(graph, rows)] > 1) and selects(graph, gate):
            _gate(graph, last, gate)


def rows_and_gate(graph: Graph, var: relax.Expr) -> tuple[relax.Expr, relax.Expr] | None:
    for rows, gate in permutations(graph.arguments(var)) if graph.operator(var) == "multiply" else ():
        if features_of(rows) and features_of(gate) == 1 and same_size(tokens_of(gate), tokens_of(var)):
            return rows, gate
    return None


def _products_of_zeros(graph: Graph, start: Var, order: Sequence[Var]) -> list[tuple[Var, Product]]:
    """Those whose rows are zero wherever the start's are."""
    zeros, reached, products = {start}, set(graph.users(start)), []
    for var in (var for var in order if var in reached):
        if graph.operator(var) == "split":
            reached.update(graph.users(var))
        elif features_of(var) and same_size(tokens_of(var), tokens_of(start)) and _is_zero(graph, var, zeros):
            zeros.add(var)
            reached.update(graph.users(var))
            if product := product_at(graph, var):
                products.append((var, product))
    return products


def _is_zero(graph: Graph, var: Var, zeros: set[Var]) -> bool:
    """For an operator that has as many rows as the zeros have."""
    if product := product_at(graph, var):
        return product.operand in zeros and not (product.weight_first or product.convolve or product.choice)
    if part := sliced_axis(graph, var):
        return part.source in zeros
    operator, given = graph.operator(var), [tensor in zeros for tensor in tensors_of(graph, var)]
    if operator == "multiply":
        return any(given)
    return all(given) and (operator in _KEEP_ZERO | {"add", "subtract"} or is_view(graph, var))


def _gate(graph: Graph, result: Var, gate: relax.Expr) -> None:
    product = graph.emit(graph.value(result), result, result.name)
    gate = reshaped(graph, gate, [*ir.shape_of(result)[:-1], 1], result)
    unused = graph.emit(op.equal(gate, ir.number(0)), result)
    graph.replace(result, op.multiply(product, graph.emit(op.where(unused, ir.number(0), ir.number(1)), result)))
