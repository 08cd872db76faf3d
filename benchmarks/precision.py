"""BERT-base in 16 and 8 bits beside onnxruntime's fp32 and int8: `python benchmarks/precision.py --text FILE`.

The error is the relative RMS error of the last hidden state, on passages of the text. Needs `pip install ".[models]"`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import Feed, Table, compare, int8_file, model_arguments, model_file

import sparsec
from sparsec.hardware import find_cpu
from sparsec.tools.timing import onnxruntime_session

TOKENS, PASSAGES = 128, 16
# The precision, the percentage of zeros, and the speed-up to reach without VNNI and with it.
CASES = ((16, 50, 2.2, 2.2), (16, 70, 3.3, 3.3), (16, 90, 7.5, 7.5), (8, 0, 2, 4.4), (8, 90, 8, 9.5))


def passages(path: Path) -> list[Feed]:
    """Evenly spaced, and with no padding."""
    from transformers import AutoTokenizer

    text, tokenise = path.read_text(), AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    starts = np.linspace(0, len(text), PASSAGES, endpoint=False, dtype=int)
    feeds = (
        tokenise(text[at : at + 20 * TOKENS], return_tensors="np", truncation=True, max_length=TOKENS) for at in starts
    )
    return [dict(feed) for feed in feeds if feed["input_ids"].shape[1] == TOKENS]


def error_of(engine: sparsec.Module, model: Path, feeds: list[Feed]) -> float:
    engines = engine, onnxruntime_session(model, 1)
    got, right = (np.array([each.run(None, feed)[0] for feed in feeds]) for each in engines)
    return float(np.linalg.norm(got - right) / np.linalg.norm(right))


def main() -> None:
    arguments = model_arguments(__doc__, text="plain English. The tiles were chosen on WikiText-2")
    feeds, table = passages(arguments.text), Table()
    shapes, vnni = (
        {name: array.shape for name, array in feeds[0].items()},
        "vnni" in str(find_cpu(arguments.arch).features),
    )
    for precision, zeros, *targets in CASES:
        if arguments.only in (case := f"bert-base, {zeros}%, {precision} bits"):
            path = model_file("bert-base", zeros, arguments.folder)
            module = sparsec.compile(
                path, arch=arguments.arch, input_shapes=shapes, threads=1, verify=False, precision=precision
            )
            result = compare(path, module, feeds[0], 1, arguments.seconds, int8_file("bert-base", arguments.folder))
            table.add(case, replace(result, error=error_of(module, path, feeds)), targets[vnni])


if __name__ == "__main__":
    main()
