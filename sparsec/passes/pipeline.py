"""All passes, in order."""

from collections.abc import Sequence

import tvm
from tvm import relax

from sparsec.hardware import Cpu, Gpu
from sparsec.ir import spec_of
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.find_layers import find_layers
from sparsec.passes.fuse.attention import fuse_attention
from sparsec.passes.fuse.epilogues import fuse_epilogues
from sparsec.passes.fuse.experts import route_experts
from sparsec.passes.fuse.siblings import merge_siblings
from sparsec.passes.graph import values_of
from sparsec.passes.lower.attention import lower_attention
from sparsec.passes.lower.convolutions import lower_images
from sparsec.passes.lower.cuda import lower_for_gpu
from sparsec.passes.lower.expand_fake_quantise import expand_fake_quantise
from sparsec.passes.lower.few_tokens import lower_rows
from sparsec.passes.lower.integer_convolutions import lower_integer_convolutions, select_integer_convolutions
from sparsec.passes.lower.keep_halves import keep_halves
from sparsec.passes.lower.layouts import assign_layouts
from sparsec.passes.lower.panels import lower_panels
from sparsec.passes.lower.plain import plain_operator_passes
from sparsec.passes.lower.quantise_panels import quantise_panels
from sparsec.passes.lower.sparse_inputs import lower_sparse_inputs, select_lookups
from sparsec.passes.select.balance import report_balance
from sparsec.passes.select.check_formats import check_formats
from sparsec.passes.select.convolutions import select_convolutions
from sparsec.passes.select.cuda import select_gpu_formats
from sparsec.passes.select.detect_sparsity import detect_sparsity
from sparsec.passes.select.formats import select_formats
from sparsec.passes.simplify.channels import remove_channels
from sparsec.passes.simplify.convolutions import simplify_convolutions
from sparsec.passes.simplify.dead import remove_dead
from sparsec.passes.simplify.find_integer_layers import find_integer_layers
from sparsec.passes.simplify.move_fake_quantise import move_fake_quantise
from sparsec.passes.simplify.narrow_tables import narrow_tables
from sparsec.passes.simplify.narrow_weights import narrow_weights
from sparsec.plan import LayerPlan
from sparsec.schedules.cpu.default.library import cpu_library
from sparsec.schedules.cuda.default import CUDA_LIBRARY


def planning_passes(
    options: Options, device: Cpu | Gpu, tuning: Sequence[tvm.transform.Pass] = ()
) -> list[tvm.transform.Pass]:
    """After these, every layer has its plan. Fusion comes before detection, since it can change a weight."""
    analysis = [
        find_layers(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
        find_integer_layers(),
        *(
            [move_fake_quantise(), fuse_attention(isinstance(device, Cpu)), relax.transform.EliminateCommonSubexpr()]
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
    common = [*([merge_siblings()] if options.fuse else []), expand_fake_quantise()]
    if isinstance(device, Gpu):
        return [*common, keep_halves(), lower_for_gpu(), *plain_operator_passes(CUDA_LIBRARY)]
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
        *plain_operator_passes(cpu_library(device)),
    ]


def layer_plans(module: tvm.IRModule) -> tuple[LayerPlan, ...]:
    """Of a planned module, in the file's order."""
    layers = (spec_of(value, Layer) for value in values_of(module["main"].body))
    plans = [layer.plan for layer in layers if layer and layer.plan]
    return tuple(sorted(plans, key=lambda plan: plan.origin.position))
