"""What each layer became, and why. Plain data: `analyze` prints it and the manifest stores it."""

from dataclasses import dataclass

from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Origin:
    """A layer as the ONNX file has it, whatever the compiler later does to its weight."""

    name: str
    operator: str  # "MatMul", "Gemm", "Conv", ...
    shape: tuple[int, ...]  # outputs, inputs, then a convolution's window
    sparsity: float
    position: int  # among the file's nodes
    dtype: str = "float32"


@dataclass(frozen=True)
class Candidate:
    """One format's bid for a layer."""

    format: str
    seconds: float = float("inf")  # for one call at the planned token count
    bytes: int = 0
    refusal: str | None = None  # why the format cannot hold the layer
    measured: bool = False
    dense: bool = False  # and in the file's own arithmetic, so that it stands for a dense runtime


@dataclass(frozen=True)
class LayerPlan:
    origin: Origin
    pattern: Pattern  # of the weight that is compiled
    format: str
    fused: tuple[str, ...]
    reason: str
    bytes: int
    tokens: int  # rows, or output pixels, that the choice was made for
    candidates: tuple[Candidate, ...]  # cheapest first
    dense: bool = False  # whether that format stores the zeros
    imbalance: float = 1.0  # the busiest thread's work over the mean
