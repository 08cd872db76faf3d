"""What a model is compiled for: the methods, prices, default kernels and code generator of each kind of device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sparsec.formats.format import Named
from sparsec.hardware import CPUS, Cpu, Gpu
from sparsec.options import Options
from sparsec.targets.cpu import cpu_methods, cpu_target
from sparsec.targets.cuda import cuda_target
from sparsec.targets.target import Target

__all__ = ["Target", "listed_formats", "target_for"]

_TARGETS: dict[str, Callable[[Any, Options], Target]] = {"cpu": cpu_target, "cuda": cuda_target}


def target_for(options: Options, device: Cpu | Gpu | None = None) -> Target:
    """For the given processor, or else the fastest that the options name."""
    target = _TARGETS[options.target](device or options.devices()[0], options)
    families = tuple(family for method in cpu_methods(next(iter(CPUS.values()))) for family in method.families)
    return replace(target, foreign_formats=listed_formats(), foreign_families=families)


def listed_formats() -> tuple[Named, ...]:
    """Those of a linear layer, on any CPU."""
    return tuple(format for cpu in CPUS.values() for method in cpu_methods(cpu) for format in method.formats(1))
