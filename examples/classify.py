"""Name what a picture shows, with an ImageNet classifier. Needs `pip install pillow`.

    python models/make.py resnet50 --sparsity
    python examples/classify.py models/downloads/resnet50.onnx cat.jpg --labels config.json

The model is an ONNX file or a compiled module. The labels are a text file with a class a line, or the config.json of
the model's Hugging Face repository. Without them, classes are shown by number.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import sparsec

USUAL_SIDE = 224
KEPT = 224 / 256  # the middle of the picture, as in ImageNet's evaluation
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels_of(path: Path, height: int, width: int) -> np.ndarray:
    """[3, height, width], normalised."""
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    cropped = ImageOps.fit(upright, (width, height), bleed=(1 - KEPT) / 2)
    return ((np.asarray(cropped, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def read_labels(path: Path) -> dict[int, str]:
    if path.suffix == ".json":
        return {int(number): name for number, name in json.loads(path.read_text()).get("id2label", {}).items()}
    return dict(enumerate(path.read_text().splitlines()))


def classify(module: sparsec.Module, pictures: list[Path]) -> np.ndarray:
    """Each picture's probability of each class."""
    port = module.get_inputs()[0]
    height, width = (size if isinstance(size, int) else USUAL_SIDE for size in port.shape[-2:])
    logits = np.concatenate(
        [module.run(None, {port.name: pixels_of(path, height, width)[None]})[0] for path in pictures]
    )
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--top", type=int, default=3, help="how many classes to show")
    arguments = parser.parse_args(words)
    labels = read_labels(arguments.labels) if arguments.labels else {}
    module = sparsec.load(arguments.model) if arguments.model.is_dir() else sparsec.compile(arguments.model)
    for path, chances in zip(arguments.pictures, classify(module, arguments.pictures), strict=True):
        print(path)
        for number in np.argsort(-chances)[: arguments.top]:
            print(f"  {chances[number]:6.1%}  {labels.get(number, f'class {number}')}")


if __name__ == "__main__":
    try:
        main()
    except (sparsec.SparsecError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")
