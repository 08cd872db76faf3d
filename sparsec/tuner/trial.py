"""One layer in one format, as a module of its own that can be timed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from sparsec import backend, ir, progress
from sparsec.offers import Offer
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.manager import run_passes
from sparsec.passes.pipeline import lowering_passes
from sparsec.runtime.module import Module
from sparsec.targets import Target

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Task:
    """A layer with the fp32 shapes at which it is measured."""

    layer: Layer
    arguments: Sequence[Shape]
    result: Shape
    input_density: float = 1.0

    def inputs(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        arrays = [rng.random(shape, np.float32) for shape in self.arguments]
        arrays[0][arrays[0] > self.input_density] = 0
        return {f"input{number}": array for number, array in enumerate(arrays)}


def build_trial(task: Task, offer: Offer, options: Options, target: Target) -> Module:
    """Through the ordinary lowering passes, so that what is timed is what the model will run."""
    tensors = [relax.Var(f"input{at}", _tensor(shape)) for at, shape in enumerate(task.arguments)]
    builder = relax.BlockBuilder()
    with builder.function("main", tensors):
        with builder.dataflow():
            layer = replace(task.layer, method=offer.method, format=offer.format, second_copy=None)
            result = builder.emit_output(builder.emit(ir.call(layer, tensors, _tensor(task.result))))
        builder.emit_func_output(result)
    with progress.listening(lambda *_: None):
        lowered = run_passes(builder.get(), lowering_passes(options, target), "lowering")
        return backend.build(lowered, target.generator, threads=1)


def _tensor(shape: Shape) -> relax.Type:
    return relax.TensorType(list(shape), "float32")
