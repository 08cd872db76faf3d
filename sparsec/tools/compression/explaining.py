"""Each layer's choice, and why it was made."""

from collections.abc import Sequence

import numpy as np

from sparsec.tools import words
from sparsec.tools.compression.allocation import Allocation
from sparsec.tools.compression.export import narrowed_tables
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.prices import Prices
from sparsec.tools.compression.records import CompressedLayer
from sparsec.tools.compression.units import Units
from sparsec.tools.pruning.sites import Site

_FEW_ZEROS = 0.1  # rounding alone makes some


def explain(
    dense: Network, network: Network, all_units: Sequence[Units], allocation: Allocation | None, prices: Prices | None
) -> tuple[CompressedLayer, ...]:
    layers = []
    for site in network.sites:
        matrix, whole = site.weight.matrix(network.source), site.shape(dense.source)
        zeros, grid = float(np.mean(matrix == 0)), network.grids.get(site)
        pattern = allocation.choices[site].pattern if allocation else "unstructured"
        clauses = [
            f"keeps {units.count(network)} of {units.count(dense)} {units.kind}"
            for units in all_units
            if site in (*units.producers, units.consumer) and units.count(network) < units.count(dense)
        ]
        if allocation and prices:
            clauses.append(_trade(site, whole, allocation, prices, zeros))
        else:
            clauses.append(
                "only rounded, since no pruned model kept the score in the time" if grid else "left as it was"
            )
        if grid and grid.smoothing is not None:
            clauses.append("its inputs' outliers were moved into the weights")
        layers.append(
            CompressedLayer(
                site.weight.name,
                whole[0] * whole[1],
                matrix.shape,
                1 - int(np.count_nonzero(matrix)) / (whole[0] * whole[1]),
                pattern if zeros > _FEW_ZEROS else "dense",
                "int8" if grid else network.source.constants[site.weight.view.tensor].dtype.name,
                "; ".join(clauses),
            )
        )
    for name in narrowed_tables(network.source) if network.grids else ():
        rows, columns = network.source.constants[name].shape
        reason = "an embedding table, which is narrowed for its size, with a scale for each row"
        layers.append(CompressedLayer(name, rows * columns, (rows, columns), 0.0, "table", "int8", reason))
    return tuple(layers)


def overall_sparsity(layers: Sequence[CompressedLayer]) -> float:
    products = [layer for layer in layers if layer.pattern != "table"]
    return float(np.average([layer.sparsity for layer in products], weights=[layer.weights for layer in products]))


def _trade(site: Site, whole: tuple[int, int], allocation: Allocation, prices: Prices, zeros: float) -> str:
    choice = allocation.choices[site]
    before = float(prices.seconds(site, whole, "unstructured", False, np.ones(())))
    share = choice.seconds / allocation.seconds
    gain = f"predicted {words.times(before / max(choice.seconds, 1e-12))} dense fp32, and {share:.1%} of the time"
    if zeros <= _FEW_ZEROS:
        return f"{gain}; zeros would do more harm than their time is worth"
    return f"{zeros:.0%} zeros, beyond which other layers save time at less harm; {gain}"
