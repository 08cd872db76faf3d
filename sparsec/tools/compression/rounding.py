"""The quickest useful model: every layer on a grid of 8 bits, with nothing pruned or refitted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsec import progress
from sparsec.tools.compression.network import Network
from sparsec.tools.pruning.grids import Grid, choose_grid
from sparsec.tools.pruning.refit import shared_grid
from sparsec.tools.pruning.rows import sample_rows
from sparsec.tools.pruning.sites import Site, families
from sparsec.tools.pruning.walk import Check, Walk
from sparsec.verify.reference import Feeds


def only_rounded(network: Network, batches: Sequence[Feeds], check: Check) -> Network:
    walk, grids = Walk(network.source, batches, check), dict[Site, Grid]()
    groups = families(filter(network.can_round, network.sites))
    for done, family in enumerate(groups):
        progress.report("rounding", done, len(groups))
        weight, matrices = family[0].weight, [site.weight.matrix(network.source) for site in family]
        walk.reach([weight.activation])
        rows = sample_rows(family[0], walk.values, batches, 1).inputs(walk.values)
        channels = walk.values[0][weight.activation].shape[weight.feature_axis]
        grid, _ = choose_grid(
            rows, channels, matrices, [np.ones(len(matrix), np.float32) for matrix in matrices], family[0].shares_image
        )
        grids.update(dict.fromkeys(family, shared_grid(grids, family[0]) or grid))
    return replace(network, grids=grids)
