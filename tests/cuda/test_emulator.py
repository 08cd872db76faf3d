"""The emulator must notice a broken kernel. Each case damages the generated source of one that it passes."""

import pytest

import sparsec
from benchmarks.gpu.device.cases import Packed, make_input, make_weight
from benchmarks.gpu.trials import build_trial
from sparsec.formats.cuda import Csr, TwoOfFour
from sparsec.hardware import Gpu
from sparsec.schedules.cuda.csr import Subwarps
from sparsec.schedules.cuda.tensor_cores import TensorCores
from sparsec.schedules.cuda.warp_rows import WarpRows
from sparsec.schedules.cuda.warpgroups import Warpgroups

SUBWARPS, ROWS = Subwarps(Csr()), WarpRows(Csr(), 32, 1)
SPARSE = TensorCores(TwoOfFour(half=True), 32, 32, (2, 2), 4)
WGMMA = Warpgroups(TwoOfFour(half=True), 128, 128, (8, 1), 4)


def error_after(damage, schedule, pattern, replacement):
    damage(pattern, replacement)
    module = build_trial([schedule], 20, 320, Gpu("sm_90a"))
    packed, x = (
        Packed(schedule.format, make_weight("2:4", 20, 320, schedule.format.dtype)),
        make_input(5, 320, schedule.format.dtype),
    )
    return packed.error(x, module.run(None, packed.feed(x, 0))[0])


@pytest.mark.parametrize("schedule", [SUBWARPS, ROWS, SPARSE, WGMMA], ids=lambda schedule: schedule.family)
def test_the_undamaged_kernels_pass(damage, schedule):
    assert error_after(damage, schedule, "__global__", "__global__") < 1e-3


@pytest.mark.parametrize(
    ("schedule", "pattern", "replacement", "fault"),
    [
        (SUBWARPS, r"__syncthreads\(\);", "", "race in shared memory"),
        (SUBWARPS, r"__syncwarp\(\);", "", "race in shared memory"),
        (SPARSE, r"sparsec_copy_wait<2>\(\);", "sparsec_copy_wait<3>();", "before the copy was awaited"),
        (WGMMA, r"sparsec_wgmma_fence\(\);", "", "without a wgmma.fence"),
        (WGMMA, r"sparsec_proxy_fence\(\);", "", "without a proxy fence"),
        (WGMMA, r"sparsec_copy_wait<1>", "sparsec_copy_wait<2>", "before the copy was awaited"),
        (WGMMA, r"(?s)(sparsec_wgmma_commit\(\);.*?\+ )3\)", r"\g<1>4)", "race in shared memory"),
        (ROWS, r"starts\[", "starts[1 + ", "global read out of bounds"),
        (ROWS, r"result\[", "result[1 + ", "global write out of bounds"),
        (ROWS, r"\(float4\*\)values", "(float4*)(values + 1)", "misaligned"),
        (SUBWARPS, r"\[1056\]", "[1000]", "shared write out of bounds"),
        (ROWS, r"= __shfl_xor_sync", "= threadIdx.x % 2 ? 0 : __shfl_xor_sync", "divergence"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.family,
)
def test_a_fault_is_named(damage, schedule, pattern, replacement, fault):
    with pytest.raises(sparsec.ModuleError, match=fault):
        error_after(damage, schedule, pattern, replacement)


@pytest.mark.parametrize(
    ("schedule", "pattern", "replacement"),
    [
        (ROWS, r"activations\[", "activations[1 ^ "),
        (SPARSE, "sparsec_mma_sparse<1>", "sparsec_mma_sparse<0>"),
        (WGMMA, r"sparsec_wgmma_wait\(\);", ""),
    ],
    ids=["index", "selector", "wait"],
)
def test_a_wrong_index_gives_wrong_answers(damage, schedule, pattern, replacement):
    assert error_after(damage, schedule, pattern, replacement) > 0.1
