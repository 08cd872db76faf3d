"""Put weights on their grids of 8 bits. Each weight, and then the bias, makes up for the errors of those before it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from sparsec import progress
from sparsec.tools.compression.network import Network
from sparsec.tools.pruning.grids import choose_grid
from sparsec.tools.pruning.refit import on_grid, shared_grid
from sparsec.tools.pruning.rows import rows_by_group, sample_rows
from sparsec.tools.pruning.sites import Site, families, shifted_bias
from sparsec.tools.pruning.solver import Problem, Solver
from sparsec.tools.pruning.walk import Check, Walk
from sparsec.verify.reference import Feeds


def rounded(network: Network, sites: Iterable[Site], batches: Sequence[Feeds], check: Check) -> Network:
    """Those of the layers that have no grid get one. Zeros stay."""
    source, grids, tensors = network.source, dict(network.grids), dict[str, np.ndarray]()
    walk, groups = Walk(source, batches, check), families(sites)
    for done, family in enumerate(groups):
        progress.report("rounding", done, len(groups))
        first, matrices = family[0], [site.weight.matrix(source) for site in family]
        walk.reach([first.weight.activation])
        sample = sample_rows(first, walk.values, batches, 1)
        rows = sample.inputs(walk.values)
        if first not in grids:
            channels = walk.values[0][first.weight.activation].shape[first.weight.feature_axis]
            alike = [np.ones(len(matrix), np.float32) for matrix in matrices]
            grid = shared_grid(grids, first) or choose_grid(rows, channels, matrices, alike, first.shares_image)[0]
            grids.update(dict.fromkeys(family, grid))
        centred = all(site.bias for site in family)
        problems = [Problem(own, sample.weights, centred) for own in rows_by_group(first, rows)]
        for site, matrix in zip(family, matrices, strict=True):
            parts = list(zip(problems, np.split(matrix, len(problems)), strict=True))
            factors = grids[site].columns(matrix.shape[1])
            news = [
                on_grid(Solver(problem.gram, check), part * problem.scale, problem.scale / factors) / problem.scale
                for problem, part in parts
            ]
            shifts = [(part - new) @ problem.mean for (problem, part), new in zip(parts, news, strict=True)]
            tensors[site.weight.view.tensor] = site.tensor_from(source, np.concatenate(news))
            tensors.update(shifted_bias(source, site, np.concatenate(shifts)))
    return replace(network.with_tensors(tensors), grids=grids)
