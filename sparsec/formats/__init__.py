"""Ways to store a weight: one file for each, and the table of those that compete on a CPU."""

from sparsec.formats.bsr import Bsr
from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.few_tokens.columns import BitmaskColumns, Csc, DenseColumns
from sparsec.formats.few_tokens.gathered import Gathered, Switched
from sparsec.formats.format import Format
from sparsec.formats.hyb import Hyb
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.sell import Sell
from sparsec.hardware import CPUS, Cpu

__all__ = ["Format", "cpu_formats", "format_names", "row_formats"]

_FEATURE_BYTES = 256  # one feature of a token panel
_GROUPS = ((1, 4), (2, 4), (1, 8), (2, 8), (4, 8), (2, 16), (4, 16), (8, 16))


def cpu_formats(cpu: Cpu) -> tuple[Format, ...]:
    """A slice has eight sums. A tile of activations fits the L1 cache, or is wider where rows have few entries."""
    held = min(cpu.l1_bytes // _FEATURE_BYTES, 256)
    full_tile, loose_tile = (max(held * eighths // 128, 1) * 16 for eighths in (7, 6))
    height = max(cpu.lanes // 8, 1)
    return (
        Dense(height=4 if cpu.registers == 16 else 6, tile=loose_tile),
        *(Sell(height=height, tile=tile) for tile in (full_tile, 240, 4 * held)),
        *(Interleaved(tile=tile) for tile in (full_tile, 240)),
        Csr("uint16"),
        Csr("int32"),
        Bsr(block=(1, 4), height=height, tile=full_tile),
        *(Bsr(block=block, tile=tile) for block in ((2, 1), (2, 2)) for tile in (full_tile, 240)),
        *(Bsr(block=block, tile=tile) for block in ((4, 1), (4, 4)) for tile in (full_tile, 512)),
        *(RegisterTiles(height=rows, tile=loose_tile) for rows in (2, 4)[: cpu.registers // 16]),
        Ell(height=height, tile=loose_tile),
        *(Ell(block=block, tile=240) for block in ((4, 1), (4, 4))),
        Hyb(height=height, tile=full_tile),
        *(NOfM(n=n, m=m, height=height, tile=loose_tile) for n, m in _GROUPS),
    )


def row_formats(cpu: Cpu, threads: int) -> tuple[RowFormat, ...]:
    """For a few tokens."""
    return (
        DenseColumns(threads=threads),
        BitmaskColumns(threads=threads, guided=cpu.lanes < 16),
        Gathered(threads=threads),
        Switched(threads=threads),
        *(Csc(threads=threads, height=height) for height in (1, 4, 8, 16)),
    )


def format_names() -> set[str]:
    return {format.name for cpu in CPUS.values() for format in (*cpu_formats(cpu), *row_formats(cpu, 1))}
