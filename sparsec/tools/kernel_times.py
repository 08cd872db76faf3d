"""What `profile` returns. Times are in seconds, for a typical call."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparsec.tools.analysis.records import Analysis
from sparsec.tools.limits import Limits


@dataclass(frozen=True)
class KernelProfile:
    """The figures after `share` are None for a kernel that computes no layer."""

    name: str  # its layers' names, or else its operator's
    layers: tuple[str, ...]
    seconds: float
    share: float  # of all kernels' time
    format: str | None = None
    flops_per_second: float | None = None  # counting only the non-zeros
    bytes_per_second: float | None = None  # weights, input and output
    share_of_limit: float | None = None  # of whichever of those two rates is nearer the machine's best
    theoretical_speedup: float | None = None
    real_speedup: float | None = None  # over sparsec's dense kernel for the same layers
    overhead: float | None = None


@dataclass(frozen=True)
class NextTokenProfile:
    context: int  # tokens before it
    seconds: float
    tokens_per_second: float
    kernels: tuple[KernelProfile, ...]


@dataclass(frozen=True)
class Profile:
    model: str
    arch: str
    input_shapes: Mapping[str, tuple[int, ...]]
    threads: int
    seconds: float  # of `run`
    kernel_seconds: float
    onnxruntime_seconds: float | None
    theoretical_speedup: float  # dense FLOPs over sparse ones
    real_speedup: float | None  # over onnxruntime
    overhead: float | None  # real = theoretical / (1 + overhead)
    limits: Limits | None  # of this machine's CPU
    kernels: tuple[KernelProfile, ...]  # in the order that they run
    analysis: Analysis = field(repr=False)
    next_token: NextTokenProfile | None = None  # of a decoder, whose other figures are for the prompt
