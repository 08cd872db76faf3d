"""A language model's perplexity after pruning, with and without refitting: `python benchmarks/perplexity.py TEXT`.

TEXT is WikiText-2's validation split, or any plain text. The calibration windows come from its first half and the
scored ones from its second. The layers of the blocks are pruned. Needs `pip install ".[models]"`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.special
from tokenizers import Tokenizer

import sparsec
from sparsec.frontend.models import open_model
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.weights import find_weights
from sparsec.tools.timing import onnxruntime_session

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 256
PATTERNS = {"50%": {"sparsity": 0.5}, "2:4": {"pattern": "2:4"}, "70%": {"sparsity": 0.7}}


def windows(ids: np.ndarray, count: int) -> np.ndarray:
    return ids[np.linspace(0, len(ids) - WINDOW, count).astype(int)[:, None] + np.arange(WINDOW)]


def feeds_of(source: Source, ids: np.ndarray) -> dict[str, np.ndarray]:
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.indices(ids.shape)[1]}
    caches = (port for port in source.inputs if port.name not in given)
    empty = {port.name: np.zeros((len(ids), port.shape[1], 0, port.shape[3]), port.dtype) for port in caches}
    return {port.name: (given | empty)[port.name] for port in source.inputs}


def perplexity(path: Path, source: Source, ids: np.ndarray) -> float:
    session, losses = onnxruntime_session(path, threads=1), []
    for row in ids:
        logits = session.run(["logits"], feeds_of(source, row[None]))[0][0, :-1]
        losses.append(scipy.special.logsumexp(logits, axis=1) - logits[np.arange(WINDOW - 1), row[1:]])
    return float(np.exp(np.mean(losses)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=f"hf:{REPOSITORY}", help="an export of it, to spare the time")
    parser.add_argument("--calibration", type=int, default=24, help="windows of 256 tokens")
    parser.add_argument("--scored", type=int, default=16, help="windows")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8-sig")
    first, second = np.array_split(np.array(Tokenizer.from_pretrained(REPOSITORY).encode(text).ids), 2)
    source, _ = open_model(arguments.model)
    scored, calibration = windows(second, arguments.scored), feeds_of(source, windows(first, arguments.calibration))
    blocks = [weight.name for weight in find_weights(source)][:-1]  # the output layer is the embedding
    print(f"dense: {perplexity(source.original, source, scored):.1f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        pruned = Path(folder, "pruned.onnx")
        for label, pattern in PATTERNS.items():
            for method, extra in (("by magnitude", {}), ("refitted", {"calibration": calibration, "refit": True})):
                sparsec.prune(source, pruned, include=blocks, compare=False, **pattern, **extra)
                print(f"{label}, {method}: {perplexity(pruned, source, scored):,.1f}", flush=True)
