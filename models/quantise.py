"""Prune a real model, then quantise it with onnxruntime: `python models/quantise.py bert-base --pattern 1x4`.

Writes NAME-90-1x4.onnx and NAME-90-1x4-int8.onnx beside the files of make.py. Text models get dynamic quantisation
and image models static QDQ, as onnxruntime advises. Pruning comes first, since a zero stays a zero on an int8 grid.
"""

import argparse
from pathlib import Path

import numpy as np
from catalogue import RECIPES
from make import dense_file, layers_to_prune, pruned_file
from onnxruntime import quantization

from sparsec.frontend.onnx.read import read_model
from sparsec.tools.output import drafting

NOISE_IMAGES = 4


class Calibration(quantization.CalibrationDataReader):
    """One example at a time from an .npz file of batches, else noise, which serves for timing and not for accuracy."""

    def __init__(self, model: Path, examples: Path | None) -> None:
        if examples:
            batches = dict(np.load(examples))
        else:
            rng = np.random.default_rng(0)
            shapes = {port.name: (NOISE_IMAGES, *port.shape[1:]) for port in read_model(model).inputs}
            batches = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        count = min(map(len, batches.values()))
        self._feeds = ({name: batch[at : at + 1] for name, batch in batches.items()} for at in range(count))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantise(model: Path, output: Path, static: bool, examples: Path | None) -> None:
    weights = {"weight_type": quantization.QuantType.QInt8, "per_channel": True}
    with drafting(output) as draft:
        if static:
            calibration = Calibration(model, examples)
            activations = quantization.QuantType.QUInt8
            quantization.quantize_static(model, draft, calibration, activation_type=activations, **weights)
        else:
            quantization.quantize_dynamic(model, draft, **weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--sparsity", type=float, default=0.9, help="default: 0.9")
    parser.add_argument("--pattern", default="1x4", help="as for `sparsec prune`; default: 1x4")
    parser.add_argument("--calibration", type=Path, help="an .npz file of inputs; implies static quantisation")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("downloads"))
    arguments = parser.parse_args()
    recipe, dense = RECIPES[arguments.name], dense_file(arguments.name, arguments.folder)
    pruned = pruned_file(dense, layers_to_prune(recipe, dense), arguments.sparsity, arguments.pattern)
    quantised = pruned.with_name(f"{pruned.stem}-int8.onnx")
    quantise(pruned, quantised, recipe.task == "image" or bool(arguments.calibration), arguments.calibration)
    print(quantised)


if __name__ == "__main__":
    main()
