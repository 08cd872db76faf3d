"""Ways to store a weight: one file for each, and the table of those that compete on a CPU."""

from sparsec.formats.bsr import Bsr
from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.format import Format
from sparsec.formats.hyb import Hyb
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.rows.base import RowFormat
from sparsec.formats.rows.columns import BitmaskColumns, Csc, DenseColumns
from sparsec.formats.rows.gathered import Gathered, Switched
from sparsec.formats.sell import Sell
from sparsec.hardware import CPUS, Cpu

__all__ = ["Format", "cpu_formats", "format_names", "row_formats"]

_FEATURE_BYTES = 256  # one feature of a token panel
_GROUPS = ((1, 4), (2, 4), (1, 8), (2, 8), (4, 8), (2, 16), (4, 16), (8, 16))


def cpu_formats(cpu: Cpu) -> tuple[Format, ...]:
    """Tiles are sized so that a tile of activations fills the L1 cache, and a slice has eight accumulators."""
    tile = min(cpu.l1_bytes // _FEATURE_BYTES, 240)
    height = max(cpu.lanes // 8, 1)
    return (
        Dense(height=4 if cpu.registers == 16 else 6, tile=tile * 3 // 4),
        Sell(height=height, tile=tile),
        Sell(height=height, tile=4 * tile),
        Csr("uint16"),
        Csr("int32"),
        Bsr(block=(1, 4), height=height, tile=tile),
        *(Bsr(block=block, tile=240) for block in ((2, 1), (2, 2))),
        *(Bsr(block=block, tile=512) for block in ((4, 1), (4, 4))),
        *(RegisterTiles(height=rows, tile=tile) for rows in (2, 4)),
        Ell(height=height, tile=tile),
        *(Ell(block=block, tile=240) for block in ((4, 1), (4, 4))),
        Hyb(height=height, tile=tile),
        *(NOfM(n=n, m=m, height=height, tile=tile) for n, m in _GROUPS),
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
