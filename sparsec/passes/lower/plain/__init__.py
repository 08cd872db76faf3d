"""Lower every plain Relax operator that the layer passes have left."""

from tvm import relax
from tvm.ir.transform import Pass

from sparsec.ir import VIEWS
from sparsec.passes.lower.plain import decompositions, indexing, library, windows
from sparsec.passes.lower.plain.fuse_loops import fuse_loops
from sparsec.passes.lower.plain.rewriter import rewrite_operators
from sparsec.schedules.cpu.default.library import Library


def plain_operator_passes(kernels: Library) -> list[Pass]:
    return [
        decompositions.recognise_gelu(),
        rewrite_operators("DecomposeOperators", decompositions.RULES | windows.RULES, kernels),
        rewrite_operators("CallLibraryKernels", library.RULES | indexing.RULES, kernels),
        relax.transform.LegalizeOps(skip_ops=[f"relax.{name}" for name in VIEWS]),
        relax.transform.CanonicalizeBindings(),
        fuse_loops(kernels),
        relax.transform.DeadCodeElimination(),
    ]
