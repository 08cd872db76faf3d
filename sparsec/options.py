"""What the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    arch: str | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    format: str = "auto"
    layer_formats: Mapping[str, str] = field(default_factory=dict)  # glob over layer names -> format
    fuse: bool = True
    tune: bool = False
    tune_budget: float = 60.0  # seconds
    rpc: str | None = None  # host:port of a TVM RPC server to measure on
    threads: int | None = None
    verify: bool = True
    weights: str | None = None  # "fp16", "bf16" or "int8": narrow the stored weights
    sparse_inputs: tuple[str, ...] = ()
    dump_ir: Path | None = None
