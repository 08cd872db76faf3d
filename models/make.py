"""Download, export and prune real models: `python models/make.py bert-base resnet50 --sparsity 0.7 0.9`.

Writes NAME.onnx and NAME-90.onnx, and keeps the files that are there already. Needs `pip install ".[models]"`.
"""

import argparse
import shutil
from pathlib import Path

from catalogue import RECIPES, Recipe

from sparsec.frontend.onnx.read import read_model
from sparsec.tools.output import drafting
from sparsec.tools.prune import prune
from sparsec.tools.pruning.weights import find_weights


def fetch(recipe: Recipe, path: Path, dynamo: bool, tiny: bool) -> None:
    if recipe.file:
        from huggingface_hub import hf_hub_download

        with drafting(path) as draft:
            shutil.copyfile(hf_hub_download(recipe.repository, recipe.file), draft)
    else:
        from export import export

        export(recipe, path, dynamo, tiny)


def layers_to_prune(recipe: Recipe, path: Path) -> list[str]:
    """In an image model, all but the first, the depthwise ones and the classifier; else the blocks' linear layers."""
    weights = find_weights(read_model(path))
    if recipe.task == "image":
        return [weight.name for weight in weights if not weight.protection]
    linear = [weight.name for weight in weights if len(weight.view.axes) == 2]
    return linear[:-1] if recipe.task in ("score", "generate") else linear  # the output layer is the embedding


def dense_file(name: str, folder: Path, dynamo: bool = False, tiny: bool = False) -> Path:
    """Fetched unless the folder has it."""
    folder.mkdir(parents=True, exist_ok=True)
    dense = folder / f"{name}{'-tiny' * tiny}{'-dynamo' * dynamo}.onnx"
    if not dense.exists():
        fetch(RECIPES[name], dense, dynamo, tiny)
    return dense


def pruned_file(dense: Path, layers: list[str], sparsity: float, pattern: str) -> Path:
    """Beside the dense file, and made unless it is there."""
    suffix = "" if pattern == "unstructured" else "-" + pattern.replace(":", "of")
    pruned = dense.with_name(f"{dense.stem}-{100 * sparsity:g}{suffix}.onnx")
    if not pruned.exists():
        prune(dense, pruned, sparsity=sparsity, pattern=pattern, include=layers, compare=False)
    return pruned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--sparsity", nargs="*", type=float, default=[0.9], help="default: 0.9")
    parser.add_argument("--pattern", default="unstructured", help="as for `sparsec prune`")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    parser.add_argument("--tiny", action="store_true", help="two layers of random weights, for debugging")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("downloads"))
    arguments = parser.parse_args()
    for name in arguments.names:
        recipe = RECIPES[name]
        if arguments.tiny and not recipe.tiny:
            parser.error(f"{name} has no tiny form")
        dense = dense_file(name, arguments.folder, arguments.dynamo, arguments.tiny)
        print(dense)
        layers = layers_to_prune(recipe, dense)
        for sparsity in arguments.sparsity if layers else ():
            print(pruned_file(dense, layers, sparsity, arguments.pattern))


if __name__ == "__main__":
    main()
