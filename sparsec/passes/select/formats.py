"""Ask each of the target's methods for its offers, and give every layer the best."""

from typing import TYPE_CHECKING

from sparsec.costs.choice import choose
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, block_pass
from sparsec.passes.select.site import Site, sites_of

if TYPE_CHECKING:
    from sparsec.targets.target import Target


@block_pass
def select_formats(graph: Graph, options: Options, target: "Target") -> None:
    for var, site in sites_of(graph, options, target.prices):
        graph.respecify(var, select(site, target))


def select(site: Site, target: "Target") -> Layer:
    """The site's layer, with its method, format and plan."""
    bids = [offer for method in target.methods if method.takes(site) for offer in method.offers(site)]
    offers = target.shortlist(site, bids)
    usual = [offer for offer in offers if not offer.reserve]
    if all(offer.refusal for offer in usual):
        usual = offers
    elif not any(offer.answers(site.asked) for offer in usual):
        usual += [offer for offer in offers if offer.answers(site.asked)]
    withheld = any(offer.reserve and not (offer.is_dense or offer.refusal) for offer in offers)
    return choose(site.layer, usual, site.tokens, site.options, withheld)
