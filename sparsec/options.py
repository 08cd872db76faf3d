"""What the user asked for."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sparsec import hardware
from sparsec.errors import OptionError
from sparsec.hardware import Cpu, Gpu

TARGETS = ("cpu", "cuda")
NARROW_WEIGHTS = ("fp16", "bf16", "int8")
PRECISIONS = (32, 16, 8)


@dataclass(frozen=True)
class Options:
    """Checks what can be checked without the model, and takes None for an empty mapping or list."""

    target: str = "cpu"
    arch: str | None = None  # several are separated by commas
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
    precision: int = 32  # the fewest bits that a layer may multiply in; 32 keeps the file's own arithmetic
    skip_padding: bool = False

    def __post_init__(self) -> None:
        _choice("target", self.target, TARGETS)
        if self.weights is not None:
            _choice("weights", self.weights, NARROW_WEIGHTS)
        _choice("precision", self.precision, PRECISIONS)
        for name in ("fuse", "tune", "verify", "skip_padding"):
            _choice(name, getattr(self, name), (True, False))
        if not isinstance(self.tune_budget, int | float) or not 0 < self.tune_budget < math.inf:
            raise OptionError(f"tune_budget must be a positive number of seconds; got {self.tune_budget!r}")
        if self.dump_ir is not None and (not isinstance(self.dump_ir, str | os.PathLike) or "\0" in str(self.dump_ir)):
            raise OptionError(f"dump_ir must be a folder's name; got {self.dump_ir!r}")
        tidy = {
            "arch": None if self.arch is None else ",".join(_names("arch", self.arch)),
            "input_shapes": {name: _shape(name, shape) for name, shape in _items("input_shapes", self.input_shapes)},
            "format": _text("format", self.format).lower(),
            "layer_formats": {
                glob: _text(f"layer_formats[{glob!r}]", name).lower()
                for glob, name in _items("layer_formats", self.layer_formats)
            },
            "precision": int(self.precision),
            "rpc": None if self.rpc is None else _text("rpc", self.rpc),
            "threads": None if self.threads is None else hardware.thread_count(self.threads),
            "sparse_inputs": _names("sparse_inputs", self.sparse_inputs),
            "dump_ir": None if self.dump_ir is None else Path(self.dump_ir),
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        self.devices()

    def devices(self) -> list[Cpu] | list[Gpu]:
        """One for each variant of the module, the fastest first."""
        return (
            [hardware.find_gpu(self.arch)] if self.target == "cuda" else hardware.find_cpus(self.arch, self.precision)
        )


def _choice(option: str, value: object, choices: Sequence[object]) -> None:
    if getattr(value, "ndim", 0) or value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, choices))}; got {value!r:.80}")


def _text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{option} must be a string; got {value!r:.80}")
    return value


def _names(option: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    return tuple(_text(option, name) for name in (value if isinstance(value, list | tuple | set) else [value]))


def _items(option: str, value: object) -> list[tuple[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, Mapping):
        raise OptionError(f"{option} must be a dict keyed by name; got {value!r:.80}")
    return [(_text(f"each key of {option}", name), item) for name, item in value.items()]


def _shape(name: str, shape: Any) -> tuple[int, ...]:
    """A size of zero is allowed: a decoder's first call has an empty cache."""
    with suppress(TypeError):
        sizes = tuple(map(operator.index, shape))
        if not isinstance(shape, str | bytes) and all(0 <= size < 1 << 31 for size in sizes):
            return sizes
    raise OptionError(f"input_shapes[{name!r}] must be a tuple of sizes, such as (1, 128); got {shape!r:.80}")


def matches(name: str, glob: str) -> bool:
    """A layer's own name always matches, though it may hold brackets."""
    return name == glob or fnmatchcase(name, glob)
