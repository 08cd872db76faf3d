"""How weights are stored for CUDA kernels. These pack a whole matrix, where the CPU's formats pack a band."""

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load
from sparsec.formats.cuda.blocks import Blocks
from sparsec.formats.cuda.csr import Csr
from sparsec.formats.cuda.dense import DenseRows, Fragments
from sparsec.formats.cuda.two_of_four import TwoOfFour

__all__ = ["Arrays", "Blocks", "Csr", "DenseRows", "Fragments", "GpuFormat", "Load", "TwoOfFour", "gpu_formats"]


def gpu_formats(half: bool) -> list[GpuFormat]:
    """Of two that cost the same, the earlier wins."""
    return [
        Fragments(half=half),
        DenseRows(half=half),
        TwoOfFour(half=half),
        Csr(half=half),
        Csr(half=half, split=True),
        *(Blocks(half=half, rows=rows, uniform=uniform) for uniform in (False, True) for rows in (64, 32, 16)),
    ]
