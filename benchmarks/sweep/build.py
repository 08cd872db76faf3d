"""Export, prune and compile each case into a folder of its own. Compiling verifies the answers."""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import sparsec
from sparsec.frontend.models import open_model
from sparsec.tools.pruning.weights import find_weights
from sparsec.tools.workload import inputs_for

from .architectures import ARCHITECTURES, architecture
from .operators import OPERATORS, operator

CASES = dict.fromkeys(ARCHITECTURES, architecture) | dict.fromkeys(OPERATORS, operator)
_SPARSITY = 0.9
_SAMPLES = 41_040  # 128 frames of wav2vec 2.0, as a text has 128 tokens


def build(name: str, folder: Path) -> None:
    """An ONNX file that is there already is kept. A failure is left in failure.txt."""
    print(name, file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "failure.txt").unlink(missing_ok=True)
    dense, pruned, inputs = folder / "dense.onnx", folder / "pruned.onnx", folder / "inputs.npz"
    try:
        if not dense.exists():
            torch.manual_seed(0)
            source, feeds = open_model(*CASES[name](name))
            if feeds:
                np.savez(inputs, **feeds)
            shutil.copyfile(source.original, dense)
        source, feeds = open_model(dense, dict(np.load(inputs)) if name in OPERATORS else None)
        fixed = {name: array.shape for name, array in (feeds or {}).items()}
        module = sparsec.compile(dense, input_shapes=fixed, inputs=feeds, threads=1)
        module.save(folder / "dense.sparsec")
        sounds = {port.name: (1, _SAMPLES) for port in module.get_inputs() if "samples" in port.shape}
        feeds = inputs_for(source, module, sounds, feeds)
        np.savez(inputs, **feeds)
        # A single operator is its model's first and last layer, which `prune` leaves alone unless told.
        if any(weight.protection != "depthwise" for weight in find_weights(source)):
            sparsec.prune(dense, pruned, sparsity=_SPARSITY, include="*" if fixed else (), compare=False)
            sparsec.compile(pruned, input_shapes=fixed, inputs=feeds, threads=1).save(folder / "pruned.sparsec")
            pruned.unlink()
    except sparsec.SparsecError as error:
        print(f"  {error}", file=sys.stderr)
        (folder / "failure.txt").write_text(str(error))
