"""All passes, in order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tvm
from tvm import relax

from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.find_layers import Findings, find_layers
from sparsec.passes.fuse.attention import fuse_attention
from sparsec.passes.fuse.epilogues import fuse_epilogues
from sparsec.passes.fuse.siblings import merge_siblings
from sparsec.passes.graph import specs_of
from sparsec.passes.lower.expand_fake_quantise import expand_fake_quantise
from sparsec.passes.lower.operators import lower_operators
from sparsec.passes.lower.padding import drop_padding
from sparsec.passes.lower.plain import plain_operator_passes
from sparsec.passes.select.balance import report_balance
from sparsec.passes.select.check_formats import check_formats
from sparsec.passes.select.detect_sparsity import detect_sparsity
from sparsec.passes.select.formats import select_formats
from sparsec.passes.select.sharing import share_between_branches
from sparsec.passes.select.sparse_inputs import mark_sparse_inputs
from sparsec.passes.simplify.channels import remove_channels
from sparsec.passes.simplify.convolutions import simplify_convolutions
from sparsec.passes.simplify.dead import remove_dead
from sparsec.passes.simplify.find_integer_layers import find_integer_layers
from sparsec.passes.simplify.move_fake_quantise import move_fake_quantise
from sparsec.passes.simplify.narrow_tables import narrow_tables
from sparsec.passes.simplify.narrow_weights import narrow_weights
from sparsec.passes.simplify.picked_tokens import pick_tokens_early
from sparsec.plan import LayerPlan

if TYPE_CHECKING:
    from sparsec.targets.target import Target


def planning_passes(
    options: Options, target: "Target", tuning: Sequence[tvm.transform.Pass] = (), findings: Findings | None = None
) -> list[tvm.transform.Pass]:
    """After these, every layer has its plan. Fusion comes before detection, since it can change a weight."""
    fusions = [
        move_fake_quantise(),
        fuse_attention(target.rounds_attention),
        relax.transform.EliminateCommonSubexpr(),
    ]
    return [
        find_layers(findings),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
        find_integer_layers(),
        *(fusions if options.fuse else []),
        relax.transform.CanonicalizeBindings(),
        fuse_epilogues(options, target.matchers),
        remove_dead(target.feature_multiple),
        remove_channels(),
        pick_tokens_early(),
        simplify_convolutions(),
        narrow_weights(options),
        narrow_tables(options),
        detect_sparsity(),
        mark_sparse_inputs(options),
        select_formats(options, target),
        check_formats(options, target),
        *tuning,
        share_between_branches(options, target),
        report_balance(options),
        *target.rewrites,
    ]


def lowering_passes(options: Options, target: "Target") -> list[tvm.transform.Pass]:
    """After these, `main` only calls kernels."""
    return [
        *([drop_padding(options.skip_padding, target.keep_tokens)] if target.keep_tokens else []),
        *([merge_siblings()] if options.fuse else []),
        expand_fake_quantise(),
        *target.layouts,
        lower_operators(options, target),
        *plain_operator_passes(target.library),
    ]


def layer_plans(module: tvm.IRModule) -> tuple[LayerPlan, ...]:
    """Of a planned module, in the file's order."""
    plans = [layer.plan for layer in specs_of(module, Layer) if layer.plan]
    return tuple(sorted(plans, key=lambda plan: plan.origin.position))
