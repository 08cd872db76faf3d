"""How weights are stored for CUDA kernels. These pack a whole matrix, where the CPU's formats pack a band."""

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load
from sparsec.formats.cuda.bitmask import Bitmask
from sparsec.formats.cuda.blocks import Blocks
from sparsec.formats.cuda.csr import Csr
from sparsec.formats.cuda.deltas import Deltas
from sparsec.formats.cuda.dense import DenseRows, Fragments
from sparsec.formats.cuda.two_of_four import TwoOfFour
from sparsec.formats.cuda.values import Codes

__all__ = [
    "Arrays",
    "Bitmask",
    "Blocks",
    "Codes",
    "Csr",
    "Deltas",
    "DenseRows",
    "Fragments",
    "GpuFormat",
    "Load",
    "TwoOfFour",
    "gpu_formats",
]


def gpu_formats(half: bool, codes: Codes | None = None, grouped: Codes | None = None) -> list[GpuFormat]:
    """Of two that cost the same, the earlier wins. Only formats that keep a row's order can hold `grouped` codes."""
    return [
        Fragments(half=half, codes=grouped or codes),
        DenseRows(half=half, codes=codes),
        TwoOfFour(half=half, codes=grouped or codes),
        Bitmask(half=half, codes=codes),
        Deltas(half=half, codes=codes),
        Csr(half=half, codes=codes),
        Csr(half=half, codes=codes, split=True),
        *(
            Blocks(half=half, codes=codes, rows=rows, uniform=uniform)
            for uniform in (False, True)
            for rows in (64, 32, 16)
        ),
    ]
