"""Time sparsec inside other tools, on MiniLM at 85% zeros: `session`, `torch` (beside Inductor), `recipes`, `optimum`.

It needs `pip install ".[hf]" sentence-transformers`, and for the last, optimum-onnx. Everything runs on one thread.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import transformers
from harness import machine
from torch.nn.utils import prune

import sparsec
from sparsec.frontend.models import open_model
from sparsec.tools.timing import onnxruntime_session, time_interleaved

ENCODER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["The train to the coast was late again, so we had another coffee and watched the rain. " * 2] * 8

Case = tuple[str, dict[str, Callable[[], object]]]  # the first call is the baseline


def pruned(model: torch.nn.Module) -> torch.nn.Module:
    """With the masks made permanent, so that PyTorch does not apply them at each call."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layer." in name:
            prune.remove(prune.l1_unstructured(layer, "weight", 0.85), "weight")
    return model.eval()


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}


def session() -> Iterator[Case]:
    def case(name: str, module: sparsec.Module, tensors: dict[str, torch.Tensor]) -> Case:
        feeds = {name: tensor.numpy() for name, tensor in tensors.items()}
        runners = {"module.run": module, "sparsec.session": sparsec.session(module)}
        return name, {kind: partial(runner.run, None, feeds) for kind, runner in runners.items()}

    yield case(
        "MiniLM, 1×128",
        sparsec.compile(pruned(transformers.AutoModel.from_pretrained(ENCODER)), threads=1),
        tokens(1, 128),
    )
    for rows, inputs, outputs in ((1, 16, 16), (512, 256, 3072)):
        layer, feeds = torch.nn.Linear(inputs, outputs), {"input": torch.randn(rows, inputs)}
        prune.l1_unstructured(layer, "weight", 0.9)
        yield case(f"{rows} rows, {inputs}→{outputs}", sparsec.compile(layer, inputs=feeds, threads=1), feeds)


def backends() -> Iterator[Case]:
    model, feeds = pruned(transformers.AutoModel.from_pretrained(ENCODER)), tokens(1, 128)
    models = {"eager": model} | {name: torch.compile(model, backend=name) for name in ("inductor", "sparsec")}
    yield "MiniLM, 1×128", {name: partial(runner, **feeds) for name, runner in models.items()}


def recipes() -> Iterator[Case]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    def both(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
        fast = copy.deepcopy(pruned(model))
        fast.compile(backend="sparsec", dynamic=True)
        return {"eager": model, "sparsec": fast}

    yield "embeddings", {kind: partial(m.encode, TEXTS) for kind, m in both(SentenceTransformer(ENCODER)).items()}
    pairs = [("Was the train late?", text) for text in TEXTS]
    yield "cross-encoder", {kind: partial(m.predict, pairs) for kind, m in both(CrossEncoder(RANKER)).items()}
    pipeline = partial(transformers.pipeline, "text-classification", tokenizer=CLASSIFIER)
    models = both(transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER))
    yield "pipeline", {kind: partial(pipeline(model), TEXTS[:2]) for kind, model in models.items()}


def optimum() -> Iterator[Case]:
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    model = pruned(transformers.AutoModel.from_pretrained(ENCODER))
    source, _ = open_model(model)
    sessions = {"onnxruntime": onnxruntime_session(source.original, 1)}
    sessions["sparsec"] = sparsec.session(sparsec.compile(source, threads=1))
    feeds = transformers.AutoTokenizer.from_pretrained(ENCODER)(TEXTS, return_tensors="pt")
    extractors = {kind: ORTModelForFeatureExtraction(config=model.config, session=s) for kind, s in sessions.items()}
    yield "feature extraction", {kind: partial(extractor, **feeds) for kind, extractor in extractors.items()}


PARTS = {"session": session, "torch": backends, "recipes": recipes, "optimum": optimum}


def numbers(result: object) -> np.ndarray:
    first = result.last_hidden_state if hasattr(result, "last_hidden_state") else result
    return np.array([item["score"] if isinstance(item, dict) else item for item in first])


def report(case: Case, seconds: float) -> None:
    name, calls = case
    wanted, *others = (numbers(call()) for call in calls.values())
    error = max(np.abs(other - wanted).max() for other in others)
    medians = {kind: timing.median for kind, timing in time_interleaved(calls, seconds).items()}
    baseline = next(iter(medians.values()))
    times = ", ".join(f"{kind} {1e3 * median:.4g} ms ({baseline / median:.2f}×)" for kind, median in medians.items())
    print(f"{name}: {times}; largest difference {error:.0e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seconds", type=float, default=4.0)
    arguments = parser.parse_args()
    print(machine(), f"torch {torch.__version__}, transformers {transformers.__version__}", sep=", ")
    torch.set_num_threads(1)
    with torch.no_grad():
        for part in arguments.parts:
            for case in PARTS[part]():
                report(case, arguments.seconds)


if __name__ == "__main__":
    main()
