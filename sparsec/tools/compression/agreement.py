"""How near a model's outputs are to the original's, in a way that suits each of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.rows import padding_mask
from sparsec.tools.pruning.sites import Site
from sparsec.verify.reference import Feeds

KINDS = {
    "classes": "agreement with the original's top class",
    "tokens": "agreement with the original's top choice for each token",
    "embeddings": "cosine similarity to the original's embeddings",
    "values": "1 minus the relative RMS difference from the original's values",
}
_SOFTENING = 2.0  # of the classes' logits, so that the examples that the original is sure of count too
_SCORES = re.compile(r"logit|prob|score|class|label|pred", re.I)
_VECTORS = re.compile(r"embed|hidden|pool|feature|encod", re.I)
_CACHE = re.compile(r"present|past_key|cache", re.I)


@dataclass(frozen=True)
class Output:
    name: str
    kind: str
    scale: float  # the original's RMS
    probabilities: bool = False  # rather than logits
    pooling: str | None = None  # "mean" or "first", if that is all of the tokens that the user's score reads
    width: int = 0  # of its last axis

    def rows(self, value: Any, mask: Any) -> Any:
        """As [rows, features], without padding. This and `points` take numpy's arrays and PyTorch's alike."""
        masked = mask is not None and value.ndim > 2 and tuple(value.shape[:2]) == tuple(mask.shape)
        if self.pooling == "first":
            return value[:, 0]
        if self.pooling == "mean":
            return (value * mask[..., None] if masked else value).sum(axis=1)
        if self.kind == "values":
            return (value[mask] if masked else value).reshape(-1, 1)
        return (value[mask] if masked else value).reshape(-1, value.shape[-1])

    def logits(self, rows: Any, library: Any = np) -> Any:
        return library.log(rows + 1e-20) if self.probabilities else rows

    def points(self, rows: Any, library: Any = np) -> Any:
        """Such that a squared distance is about the KL divergence, 1 minus the cosine, or the relative error."""
        if self.kind == "values":
            return rows / self.scale
        if self.kind != "embeddings":
            logits = self.logits(rows, library) / (2 * _SOFTENING if self.kind == "classes" else 2)
            rows = library.exp(logits - library.amax(logits, axis=-1, keepdims=True))
        lengths = ((rows * rows).sum(axis=-1, keepdims=True) + 1e-20) ** 0.5
        return rows / lengths * (0.5**0.5 if self.kind == "embeddings" else 2**0.5)


@dataclass(frozen=True)
class Agreement:
    divergence: float  # smooth, and additive over independent errors: what the search steers by
    score: float  # of the output that agrees least
    count: int  # of the rows that it was measured on


def describe_outputs(source: Source, sites: Sequence[Site], answers: Feeds, kind: str | None = None) -> list[Output]:
    """From one run of the original."""
    floating = [name for name, value in answers.items() if value.dtype.kind == "f" and value.size]
    names = [name for name in floating if not _CACHE.search(name)] or floating
    if not names:
        raise UnsupportedError(f"{source.label} has no floating-point output to compare; export it with its logits")
    producers = {name: node for node in source.nodes for name in node.output}
    products = {site.output for site in sites}

    def is_product(name: str) -> bool:
        node = producers.get(name)
        if name in products or node is None:
            return node is not None
        varying = [each for each in node.input if each not in source.constants]
        passes = node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Cast", "LogSoftmax")
        return bool(varying) and (passes or (node.op_type == "Add" and len(varying) == 1)) and is_product(varying[0])

    outputs = []
    for name in names:
        value = answers[name].astype(np.float32)
        vectors = value.ndim in (2, 3) and value.shape[-1] > 1
        probabilities = vectors and bool(value.min() >= 0 and np.allclose(value.sum(axis=-1), 1, atol=1e-3))
        scores = probabilities or _SCORES.search(name) or (is_product(name) and not _VECTORS.search(name))
        guess = ("classes" if value.ndim == 2 else "tokens") if scores else "embeddings"
        scale = float(np.sqrt(np.mean(np.square(value)))) or 1.0
        outputs.append(
            Output(
                name,
                (kind or guess) if vectors else "values",
                scale,
                probabilities,
                width=value.shape[-1] if vectors else 0,
            )
        )
    return outputs


def mask_of(feeds: Feeds) -> np.ndarray | None:
    return feeds[name] != 0 if (name := padding_mask(feeds)) else None


def compare(
    outputs: Sequence[Output],
    batches: Sequence[Feeds],
    originals: Sequence[Feeds],
    answers: Sequence[Mapping[str, Any]],
) -> Agreement:
    found = []
    for output in outputs:
        distances, matches = [], []
        for feeds, original, answer in zip(batches, originals, answers, strict=True):
            old, new = (
                output.rows(each[output.name].astype(np.float32), mask_of(feeds)) for each in (original, answer)
            )
            distances.append(np.square(output.points(old) - output.points(new)).sum(axis=-1))
            matches.append(old.argmax(axis=-1) == new.argmax(axis=-1))
        divergence = float(np.nan_to_num(np.concatenate(distances).mean(), nan=np.inf))
        scores = {"embeddings": 1 - divergence, "values": 1 - divergence**0.5}
        score = scores.get(output.kind, float(np.concatenate(matches).mean()))
        found.append(Agreement(divergence, score, sum(map(len, distances))))
    worst = min(found, key=lambda each: each.score)
    return Agreement(float(np.mean([each.divergence for each in found])), worst.score, worst.count)
