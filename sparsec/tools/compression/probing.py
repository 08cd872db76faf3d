"""How much each layer matters, without gradients: prune it alone, and see how far the model's outputs move."""

from collections.abc import Sequence

import numpy as np

from sparsec import progress
from sparsec.tools.compression.agreement import Output, compare
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.survey import Sensitivity
from sparsec.tools.pruning.patterns import Rule, choose_zeros
from sparsec.tools.pruning.rows import rows_by_group, sample_rows
from sparsec.tools.pruning.sites import families, shifted_bias
from sparsec.tools.pruning.walk import Check, Piece, Walk
from sparsec.verify.reference import Feeds

_TRIAL = Rule("block", 0.7)


def probed(network: Network, outputs: Sequence[Output], batches: Sequence[Feeds], check: Check) -> Sensitivity:
    source, names, importance = network.source, [output.name for output in outputs], {}
    whole = Piece(source, batches[0], names)
    originals, walk, groups = (
        [whole.run(feeds) for feeds in batches],
        Walk(source, batches, check),
        families(network.sites),
    )
    for done, family in enumerate(groups):
        progress.report("probing the layers", done, len(groups))
        weight = family[0].weight
        walk.reach([weight.activation])
        sample = sample_rows(family[0], walk.values, batches, 1)
        rows = rows_by_group(family[0], sample.inputs(walk.values))[0]
        mean = sample.weights @ rows * all(site.bias for site in family)
        rows = rows - mean
        spread = np.sqrt(sample.weights @ np.square(rows))
        for site in family:
            check()
            matrix = site.weight.matrix(source)
            change = matrix * choose_zeros([np.abs(matrix) * spread], _TRIAL)[0]
            tensors = {site.weight.view.tensor: site.tensor_from(source, matrix - change)}
            changed = network.with_tensors({**tensors, **shifted_bias(source, site, change @ mean)})
            rest = Piece(changed.source, walk.values[0], names)
            harm = compare(outputs, batches, originals, [rest.run(values) for values in walk.values]).divergence
            error = float(sample.weights @ np.square(rows @ change.T).sum(axis=1))
            importance[site] = np.full(len(matrix), min(max(harm, 1e-12), 1e3) / max(error, 1e-12), np.float32)
    return Sensitivity(importance)
