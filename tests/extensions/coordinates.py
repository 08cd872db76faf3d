"""A toy format: a row, a column and a value for each non-zero."""

from dataclasses import dataclass, replace

import numpy as np

from sparsec.costs.panels import Walk
from sparsec.formats import Format
from sparsec.methods.cpu.panels import PanelProduct
from sparsec.schedules.cpu.products.tile import tiles
from sparsec.schedules.tir import index, let, loop, view


@dataclass(frozen=True)
class Coo(Format):
    family = "coo"

    def bytes(self, pattern):
        return 4 + 12 * pattern.nonzeros

    def pack(self, matrix):
        entries = matrix.csr.tocoo()
        return np.array([entries.nnz], np.int32), *(axis.astype(np.int32) for axis in entries.coords), entries.data

    def unpack(self, arrays, shape):
        _, rows, columns, values = arrays
        weight = np.zeros(shape, np.float32)
        weight[rows, columns] = values
        return weight


class CooPanels(PanelProduct):
    def formats(self, threads):
        return [Coo()]

    def walk(self, format, pattern, vectors):
        each = pattern.nonzeros
        return Walk(each, loads=each, indices=2 * each, passes=each, loops=1, rows=1, sharing=1, reach=pattern.columns)

    @staticmethod
    def multiply(format, on):
        count, rows, columns, values = on.arrays
        with loop(index(count[0])) as entry:
            for tile in tiles(on, [let(index(rows[entry]))]):
                tile.multiply_add(view(on.x + index(columns[entry]) * on.stride + tile.start), [0], values + entry)


def with_coo(target):
    return replace(target, methods=(*target.methods, CooPanels(target.device)))
