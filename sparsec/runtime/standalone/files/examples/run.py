"""Run the module in the folder above: python run.py [inputs.npz [outputs.npz]]. With no file, every input is ones."""

import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(FOLDER / "python"))

import sparsec_runtime  # noqa: E402

try:
    module = sparsec_runtime.load(FOLDER)
    if len(sys.argv) > 1:
        inputs = dict(np.load(sys.argv[1]))
    else:
        inputs = {
            port.name: np.ones([size if isinstance(size, int) else 1 for size in port.shape], port.dtype)
            for port in module.get_inputs()
        }
    outputs = dict(zip([port.name for port in module.get_outputs()], module.run(None, inputs), strict=True))
except sparsec_runtime.SparsecError as error:
    sys.exit(str(error))

for name, array in outputs.items():
    print(name, array.dtype, list(array.shape), array.reshape(-1)[:8])
if len(sys.argv) > 2:
    np.savez(sys.argv[2], **outputs)
