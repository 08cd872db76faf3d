"""The kernels that stand for plain Relax operators. Each target fills in the same table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.default import algebra, indexing, loops, matmul, movement, ordering, rows, sorting
from sparsec.schedules.cpu.default.formula import Tensor

Builder: TypeAlias = Callable[..., tirx.PrimFunc]


@dataclass(frozen=True)
class Library:
    """The CPU's builders describe their arguments, and those of the kernels that they build."""

    reduction: Builder
    softmax: Builder
    norm: Builder
    matmul: Builder
    concat: Builder
    transpose: Builder
    scan: Builder
    top_k: Builder
    determinant: Builder
    butterflies: Builder
    check_indices: Builder
    scatter_elements: Builder
    scatter_slices: Builder
    loops: Callable[[Tensor], loops.Loops]


def cpu_library(cpu: Cpu) -> Library:
    return Library(
        reduction=partial(rows.reduction, lanes=cpu.lanes),
        softmax=partial(rows.softmax, lanes=cpu.lanes),
        norm=partial(rows.norm, lanes=cpu.lanes),
        matmul=partial(matmul.matmul, cpu=cpu),
        concat=movement.concat,
        transpose=movement.transpose,
        scan=ordering.scan,
        top_k=sorting.top_k,
        determinant=algebra.determinant,
        butterflies=partial(algebra.butterflies, lanes=min(cpu.lanes, 8)),
        check_indices=indexing.check_indices,
        scatter_elements=indexing.scatter_elements,
        scatter_slices=indexing.scatter_slices,
        loops=loops.schedule,
    )
