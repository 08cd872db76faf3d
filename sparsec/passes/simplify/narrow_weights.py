"""Decide which type stores each weight: the file's own, or the narrower one that the user asked for."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy.sparse
import tvm

from sparsec import ir
from sparsec.epilogues import Bias, Scale
from sparsec.formats.narrow import VALUE_BYTES, narrowed, widened
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, graph_pass
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix

STORED_TYPES = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


@dataclass(frozen=True)
class Narrow:
    weight: Matrix
    stored: str
    note: str
    scales: np.ndarray | None = None  # of its rows


def narrow_weights(options: Options) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        narrow = cache(_narrow)  # layers that share a weight go on sharing it
        for var in graph:
            if (layer := graph.spec(var, Layer)) and layer.stored == "float32":
                if found := narrow(layer.weight, layer.origin.dtype, options.weights):
                    graph.replace(var, ir.call(_with_weight(layer, found), graph.arguments(var), var.ty))

    return graph_pass("NarrowWeights", rewrite)


def _with_weight(layer: Layer, narrow: Narrow) -> Layer:
    notes = (*layer.notes, narrow.note)
    layer = replace(layer, weight=narrow.weight, stored=narrow.stored, pattern=None, notes=notes)
    if narrow.scales is None:
        return layer
    biases = [step.values for step in layer.epilogue[:1] if isinstance(step, Bias)]
    rescale = Scale(narrow.scales, sum(biases, np.zeros_like(narrow.scales)), "rescale")
    folded = ("bias",) * len(biases) + layer.folded
    return replace(layer, epilogue=(rescale, *layer.epilogue[len(biases) :]), folded=folded)


def _narrow(weight: Matrix, own: str, asked: str | None) -> Narrow | None:
    if isinstance(weight, QuantisedMatrix):
        if not weight.per_row:
            return None
        stored = "int8" if weight.levels.dtype == np.int8 else "float16"  # less its zero-point, a level has nine bits
        return Narrow(Matrix(weight.levels), stored, "int8 weights", np.ascontiguousarray(weight.scales[:, 0]))
    if asked and VALUE_BYTES[STORED_TYPES[asked]] < VALUE_BYTES.get(own, 4):
        return rounded(weight, asked)
    if own not in ("float16", "bfloat16"):
        return None
    with np.errstate(over="ignore"):
        values = weight.csr.data if weight.sparsity > 0.5 else weight.dense()
        exact = np.array_equal(widened(narrowed(values, own)), values, equal_nan=True)
    return Narrow(weight, own, f"{own} weights") if exact else None


def rounded(weight: Matrix, asked: str) -> Narrow:
    """int8 has a scale for each row. Zeros stay zeros."""
    stored, scales = STORED_TYPES[asked], None
    csr = weight.csr if weight.sparsity > 0.5 else None
    values = weight.dense() if csr is None else csr.data
    with np.errstate(all="ignore"):
        if stored == "int8":
            largest = np.abs(values).max(axis=1) if csr is None else abs(csr).max(axis=1).toarray().ravel()
            scales = np.where(largest == 0, 1, largest / 127).astype(np.float32)
            steps = scales[:, None] if csr is None else np.repeat(scales, np.diff(csr.indptr))
            kept = np.clip(np.rint(values / steps), -127, 127)
            error = kept * steps - values
        else:
            kept = widened(narrowed(values, stored))
            error = kept - values
        relative = np.linalg.norm(error) / max(np.linalg.norm(values), np.finfo(np.float32).tiny)
    if not np.isfinite(relative):
        return Narrow(weight, "float32", f"not narrowed, as {asked} cannot hold all its values")
    result = narrowed(kept, "int8") if stored == "int8" else kept
    if csr is not None:
        result = scipy.sparse.csr_array((result, csr.indices, csr.indptr), shape=weight.shape)
    return Narrow(Matrix(result), stored, f"weights narrowed to {asked}, with an error of {relative:.2%}", scales)
