"""BSR and blocked ELL for the tensor cores.

A block is one chunk wide (8 fp16 or 4 fp32 inputs), so a wider block of the pattern is several of them side by side.
Eight blocks of a band of rows make a stage, which is stored like a stage of the dense format.
"""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.base import CHUNK_BYTES, Arrays, Load
from sparsec.formats.cuda.dense import SLICE_ROWS, STAGE_BYTES, Fragments
from sparsec.sparsity.matrix import Matrix

STAGE_BLOCKS = STAGE_BYTES // CHUNK_BYTES
NO_BLOCK = -1


@dataclass(frozen=True, kw_only=True)
class Blocks(Fragments):
    priced_as = "blocks"
    gathers = True

    rows: int
    uniform: bool = False  # blocked ELL: every band has as many stages as the fullest, and none needs a start

    @property
    def columns(self) -> int:
        return CHUNK_BYTES // self.dtype.itemsize

    @property
    def family(self) -> str:  # type: ignore[override]
        return "bell" if self.uniform else "bsr"

    @property
    def name(self) -> str:
        return f"{self.family}{self.rows}x{self.columns}"

    def load(self, weight: Matrix) -> Load:
        stages = self._stages(self._occupied(weight))
        total = int(stages.sum())
        size = total * (self.rows // SLICE_ROWS * self.stage_words + STAGE_BLOCKS) * 4 + (
            0 if self.uniform else 4 * len(stages)
        )
        return Load(size, total * self.rows * self.stage_inputs, int(stages.max()) * self.stage_inputs)

    def pack(self, weight: Matrix) -> Arrays:
        occupied = self._occupied(weight)
        starts = np.concatenate([[0], np.cumsum(self._stages(occupied))])
        total = max(int(starts[-1]), 1)
        places = np.cumsum(occupied, axis=1) - 1 + starts[:-1, None] * STAGE_BLOCKS
        chunks = np.full(total * STAGE_BLOCKS, NO_BLOCK, np.int32)
        chunks[places[occupied]] = np.nonzero(occupied)[1]

        entries = weight.csr.tocoo()
        place = places[entries.row // self.rows, entries.col // self.columns]
        gathered = np.zeros((self.rows, total * self.stage_inputs), np.float32)
        gathered[entries.row % self.rows, place * self.columns + entries.col % self.columns] = entries.data
        values = np.ascontiguousarray(self.words(self.encoded(gathered)).transpose(1, 0, 2))
        arrays = {"values": values, "chunks": chunks.reshape(total, STAGE_BLOCKS)}
        return arrays if self.uniform else arrays | {"starts": starts.astype(np.int32)}

    def extent(self, arrays: Arrays) -> int:
        return len(arrays["chunks"])

    def _occupied(self, weight: Matrix) -> np.ndarray:
        """[band][chunk]: whether the block holds a non-zero."""
        csr = weight.csr
        occupied = np.zeros((-(-csr.shape[0] // self.rows), -(-csr.shape[1] // self.columns)), bool)
        bands = np.repeat(np.arange(csr.shape[0], dtype=np.int32) // self.rows, np.diff(csr.indptr))
        occupied[bands, csr.indices // self.columns] = True
        return occupied

    def _stages(self, occupied: np.ndarray) -> np.ndarray:
        stages = -(-occupied.sum(axis=1) // STAGE_BLOCKS)
        return np.full_like(stages, max(stages.max(), 1)) if self.uniform else stages
