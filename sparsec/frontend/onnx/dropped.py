"""The file's products that never reach Relax. The layer table lists them too, so that none seems overlooked."""

from collections.abc import Collection, Iterator

from sparsec.frontend.onnx.scope import live_nodes
from sparsec.frontend.onnx.source import Source
from sparsec.plan import Origin
from sparsec.sparsity.matrix import Matrix


def dropped_products(source: Source, imported: Collection[int]) -> Iterator[tuple[Origin, str]]:
    """Each with the reason. `imported` are the positions of the nodes whose products were found."""
    live = live_nodes(source.nodes, [port.name for port in source.outputs])
    for position, node in enumerate(source.nodes):
        names = [name for name in node.input[:2] if name in source.constants]
        if node.op_type in ("MatMul", "Gemm", "Conv") and position not in imported and len(names) == 1:
            weight = source.constants[names[0]]
            sparsity = Matrix(weight.reshape(1, -1)).sparsity if 0 not in weight.shape else 0.0
            why = "computed when compiling, or is empty" if position in live else "removed, as no output depends on it"
            yield Origin(node.name or names[0], node.op_type, weight.shape, sparsity, position), f"it was {why}"
