"""What the compiler would make of one layer, without compiling a model. It is for tools that choose weights."""

from dataclasses import replace

import scipy.sparse

from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.select.formats import select
from sparsec.passes.select.site import Site
from sparsec.plan import Candidate, Origin
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern
from sparsec.targets.target import Target


def linear_site(pattern: Pattern, tokens: int, options: Options, target: Target, stored: str = "float32") -> Site:
    """A linear layer of which only the pattern is known. `options.precision` bounds its arithmetic."""
    shape = pattern.rows, pattern.columns
    origin, weight = Origin("layer", "MatMul", shape, pattern.sparsity, 0), Matrix(scipy.sparse.csr_array(shape))
    return Site(Linear(origin=origin, weight=weight, pattern=pattern, stored=stored), options, target.prices, tokens)


def predict(site: Site, target: Target, pattern: Pattern | None = None) -> Candidate:
    """The format that would win, with its seconds on one core, if the layer had this pattern or else its own."""
    layer = select(replace(site, layer=replace(site.layer, pattern=pattern or site.pattern)), target)
    return next(offer.candidate for offer in layer.offers if offer.format == layer.format)
