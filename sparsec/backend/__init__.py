"""Turn a lowered Relax module into native code: a host function, its kernels and the C runtime, in one library."""

from sparsec.backend.assemble import Lowered, build, build_variants, ports_of
from sparsec.backend.host import Signature

__all__ = ["Lowered", "Signature", "build", "build_variants", "ports_of"]
