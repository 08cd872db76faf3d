"""What `sparsec.compress` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CompressedLayer:
    name: str
    weights: int  # in the original
    shape: tuple[int, int]  # the outputs and inputs that are left
    sparsity: float  # the share of the original's weights that is zero or gone
    pattern: str  # "dense", "unstructured", a block or N:M
    number_type: str
    reason: str


@dataclass(frozen=True)
class Attempt:
    """One model that was compiled and scored."""

    method: str  # "original", "rounded", "refitted" or "distilled"
    sparsity: float
    score: float
    divergence: float  # of its outputs from the original's, on the held-out data
    speedup: float  # measured over onnxruntime with the original, on one thread
    accepted: bool  # it keeps enough of the score, with the margin
    seconds: float  # since the start


@dataclass(frozen=True)
class Compression:
    output: str
    file_bytes: int
    original_file_bytes: int
    metric: str  # what the scores are
    score: float
    original_score: float
    keep: float
    speedup: float  # measured over onnxruntime with the original, on one thread of this machine
    arch: str  # that the choices were made for
    sparsity: float
    layers: tuple[CompressedLayer, ...]
    attempts: tuple[Attempt, ...]
    chosen: int  # among the attempts; the first is the original
    interrupted: bool
    seconds: float
    advice: tuple[str, ...]

    def verdict(self, attempt: int) -> str:
        if attempt == self.chosen:
            return "chosen"
        return "kept the score" if self.attempts[attempt].accepted else "too near the limit, or beyond it"
