"""All passes, in order."""

from collections.abc import Sequence

import tvm
from tvm import relax

from sparsec.hardware import Cpu, Gpu
from sparsec.ir import spec_of
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.assign_layouts import assign_layouts
from sparsec.passes.attention import fuse_attention
from sparsec.passes.check_formats import check_formats
from sparsec.passes.cuda.keep_halves import keep_halves
from sparsec.passes.cuda.lower import lower_for_gpu
from sparsec.passes.cuda.select import select_gpu_formats
from sparsec.passes.dead import remove_dead
from sparsec.passes.detect_sparsity import detect_sparsity
from sparsec.passes.expand_roundings import expand_roundings
from sparsec.passes.find_integer_layers import find_integer_layers
from sparsec.passes.fuse_epilogues import fuse_epilogues
from sparsec.passes.graph import values_of
from sparsec.passes.images.channels import remove_channels
from sparsec.passes.images.lower import lower_images
from sparsec.passes.images.select import select_convolutions
from sparsec.passes.images.simplify import simplify_convolutions
from sparsec.passes.integer_images import lower_integer_convolutions, select_integer_convolutions
from sparsec.passes.lower_attention import lower_attention
from sparsec.passes.lower_panels import lower_panels
from sparsec.passes.lower_remainder import remainder_passes
from sparsec.passes.lower_rows import lower_rows
from sparsec.passes.merge_siblings import merge_siblings
from sparsec.passes.move_roundings import move_roundings
from sparsec.passes.narrow_tables import narrow_tables
from sparsec.passes.narrow_weights import narrow_weights
from sparsec.passes.quantise_panels import quantise_panels
from sparsec.passes.report_balance import report_balance
from sparsec.passes.route_experts import route_experts
from sparsec.passes.select_formats import select_formats
from sparsec.passes.sparse_inputs import lower_sparse_inputs, select_lookups
from sparsec.plan import LayerPlan
from sparsec.schedules.cpu.default.library import cpu_library
from sparsec.schedules.cuda.default import CUDA_LIBRARY


def planning_passes(
    options: Options, device: Cpu | Gpu, tuning: Sequence[tvm.transform.Pass] = ()
) -> list[tvm.transform.Pass]:
    """After these, every layer has its plan. Fusion comes before detection, since it can change a weight."""
    analysis = [
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
        find_integer_layers(),
        *(
            [move_roundings(), fuse_attention(isinstance(device, Cpu)), relax.transform.EliminateCommonSubexpr()]
            if options.fuse
            else []
        ),
        relax.transform.CanonicalizeBindings(),
        fuse_epilogues(options),
        remove_dead(8 if isinstance(device, Gpu) else 1),  # a GPU loads rows in chunks of 16 bytes
        remove_channels(),
        simplify_convolutions(),
        narrow_weights(options),
        narrow_tables(options),
        detect_sparsity(),
    ]
    if isinstance(device, Gpu):
        return [*analysis, select_gpu_formats(options, device), check_formats(options), *tuning]
    return [
        *analysis,
        select_lookups(options, device),
        select_formats(options, device),
        select_integer_convolutions(options, device),
        select_convolutions(options, device),
        check_formats(options),
        *tuning,
        report_balance(options, device),
        route_experts(),
    ]


def lowering_passes(options: Options, device: Cpu | Gpu) -> list[tvm.transform.Pass]:
    """After these, `main` only calls kernels."""
    common = [*([merge_siblings()] if options.fuse else []), expand_roundings()]
    if isinstance(device, Gpu):
        return [*common, keep_halves(), lower_for_gpu(), *remainder_passes(CUDA_LIBRARY)]
    return [
        *common,
        lower_sparse_inputs(options, device),
        assign_layouts(),
        quantise_panels(device),
        lower_attention(device),
        lower_panels(options, device),
        lower_rows(device),
        lower_integer_convolutions(options, device),
        lower_images(options, device),
        *remainder_passes(cpu_library(device)),
    ]


def layer_plans(module: tvm.IRModule) -> tuple[LayerPlan, ...]:
    """Of a planned module, in the file's order."""
    layers = (spec_of(value, Layer) for value in values_of(module["main"].body))
    plans = [layer.plan for layer in layers if layer and layer.plan]
    return tuple(sorted(plans, key=lambda plan: plan.origin.position))
