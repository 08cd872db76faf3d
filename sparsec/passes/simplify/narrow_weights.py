"""Decide which type stores each weight: the file's own, or the narrower one that the user asked for."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy.sparse

from sparsec.epilogues import Bias, Scale
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, block_pass
from sparsec.schedules.cpu.encodings.widened import WIDENED_TYPES, Widened
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix


@dataclass(frozen=True)
class Narrow:
    weight: Matrix
    stored: str
    note: str
    scales: np.ndarray | None = None  # of its rows


@block_pass
def narrow_weights(graph: Graph, options: Options) -> None:
    narrow = cache(_narrow)  # layers that share a weight go on sharing it
    for var, layer in graph.each(Layer):
        if layer.stored == "float32":
            if found := narrow(layer.weight, layer.origin.dtype, options.weights):
                graph.respecify(var, _with_weight(layer, found))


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
    own_bytes = Widened(own).value_bytes if own in WIDENED_TYPES.values() else 4
    if asked and Widened(WIDENED_TYPES[asked]).value_bytes < own_bytes:
        return rounded(weight, asked)
    exact = own in ("float16", "bfloat16") and Widened(own).holds(weight.values)
    return Narrow(weight, own, f"{own} weights") if exact else None


def rounded(weight: Matrix, asked: str) -> Narrow:
    """int8 has a scale for each row. Zeros stay zeros."""
    stored, scales = WIDENED_TYPES[asked], None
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
            kept = Widened(stored).nearest(values).astype(np.float32)
            error = kept - values
        relative = np.linalg.norm(error) / max(np.linalg.norm(values), np.finfo(np.float32).tiny)
    if not np.isfinite(relative):
        return Narrow(weight, "float32", f"not narrowed, as {asked} cannot hold all its values")
    result = kept.astype(np.int8) if stored == "int8" else kept
    if csr is not None:
        result = scipy.sparse.csr_array((result, csr.indices, csr.indptr), shape=weight.shape)
    return Narrow(Matrix(result), stored, f"weights narrowed to {asked}, with an error of {relative:.2%}", scales)
