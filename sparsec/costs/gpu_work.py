"""What a CUDA schedule has to do for one layer, as counts that have a price each. A kernel's time is their sum."""

import math
from dataclasses import dataclass

from sparsec.formats.cuda import Load
from sparsec.formats.cuda.base import CHUNK_BYTES
from sparsec.schedules.cuda.csr import Subwarps
from sparsec.schedules.cuda.deltas import DeltaRows, Expanded
from sparsec.schedules.cuda.schedule import Schedule
from sparsec.schedules.cuda.tensor_cores import TensorCores

_MULTIPROCESSORS = 132  # an H100's; fitting takes up the difference on another GPU
_SCHEDULERS = 4  # of a multiprocessor: a block with fewer warps leaves some for another


@dataclass(frozen=True)
class Problem:
    outputs: int
    inputs: int
    tokens: int
    gathered: bool = False  # the input is an image, which the tensor cores read only after a copy


def unit_of(schedule: Schedule) -> str:
    """Schedules of one unit share their prices."""
    return f"{schedule.family}_{schedule.format.priced_as}_{'f16' if schedule.format.half else 'f32'}"


def count_work(schedule: Schedule, load: Load, problem: Problem) -> dict[str, float]:
    """`products` and `cache_bytes` are scaled up by the share of the GPU that the last wave of blocks leaves idle."""
    if isinstance(schedule, Expanded):
        return _expanded_work(schedule, load, problem)
    rows, tokens, warps, step = schedule.block
    panels, item = math.ceil(max(problem.tokens, 1) / tokens), schedule.format.dtype.itemsize
    bands = math.ceil(problem.outputs / rows)
    places = _MULTIPROCESSORS * max(_SCHEDULERS // warps, 1)
    stretch = math.ceil(panels * bands / places) * places / max(panels * bands, 1)
    products = load.slots * panels * tokens
    on_cores = isinstance(schedule, TensorCores)
    copies = isinstance(schedule, Subwarps) or (
        on_cores and (problem.gathered or problem.inputs * item % CHUNK_BYTES > 0)
    )
    activations = problem.tokens * (problem.outputs + problem.inputs * (1 + 2 * copies))
    # These copy each input once for a whole tile of rows. The other kernels' reads are in the price of a product.
    input_reads = products * item / rows if on_cores else 0
    if isinstance(schedule, DeltaRows):
        input_reads = panels * bands * problem.inputs * item
    return {
        "launches": 1 + copies,
        "memory_bytes": load.bytes + activations * item,
        "cache_bytes": (load.bytes * panels + input_reads) * stretch,
        "products": products * stretch,
        "expansions": load.slots * panels * stretch * _expanding(schedule),
        "serial_steps": load.longest / step,
    }


def _expanded_work(schedule: Expanded, load: Load, problem: Problem) -> dict[str, float]:
    slots = problem.outputs * problem.inputs
    dense = Load(slots * schedule.format.dtype.itemsize, slots, problem.inputs)
    work = count_work(schedule.product, dense, problem)
    more = {"launches": 1, "memory_bytes": load.bytes + dense.bytes, "expansions": load.slots}
    return {kind: count + more.get(kind, 0) for kind, count in work.items()}


def _expanding(schedule: Schedule) -> float:
    """The work of making one weight ready to multiply, where that of a bitmask is 1. It follows the instructions."""
    stored = schedule.format
    each = stored.expanding + (0 if not stored.codes else 0.4 if stored.codes.group else 0.25)
    return each * (schedule.warps[1] if isinstance(schedule, TensorCores) else 1)
