"""Lower every plain Relax operator that the layer passes have left."""

from tvm import relax
from tvm.ir.transform import Pass

from sparsec.hardware import Cpu
from sparsec.passes.remainder import decompositions, indexing, library
from sparsec.passes.remainder.fuse_loops import fuse_loops
from sparsec.passes.remainder.rewriter import rewrite_operators

_VIEWS = ["relax.reshape", "relax.squeeze", "relax.expand_dims", "relax.flatten"]  # free in the backend


def remainder_passes(cpu: Cpu) -> list[Pass]:
    return [
        rewrite_operators("DecomposeOperators", decompositions.RULES, cpu),
        rewrite_operators("CallLibraryKernels", library.RULES | indexing.RULES, cpu),
        relax.transform.LegalizeOps(skip_ops=_VIEWS),
        relax.transform.CanonicalizeBindings(),
        fuse_loops(),
        relax.transform.DeadCodeElimination(),
    ]
