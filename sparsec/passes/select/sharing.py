"""Give layers that have one weight one format, so that the module stores it once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import tvm
from tvm import relax

from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, block_pass, graphs_of, module_pass, values_of
from sparsec.passes.select.formats import select
from sparsec.passes.select.site import Site, sites_of

if TYPE_CHECKING:
    from sparsec.targets.target import Target

_BY_DEMAND = ("fixed", "sequence", "batch", "generation")  # a format for a later one serves the earlier ones


@module_pass
def share_between_branches(module: tvm.IRModule, options: Options, target: "Target") -> tvm.IRModule:
    """A merged decoder has each weight in both branches of an If, one for many tokens and one for few."""
    values = values_of(module["main"].body)
    if not any(isinstance(value, relax.If) and not value.false_branch.body.same_as(value.cond) for value in values):
        return module
    groups = defaultdict(list)
    for site in _sites(module, options, target):
        groups[_values_key(site.layer)].append(site)
    leaders = {key: _leader(sites, target) for key, sites in groups.items() if len(sites) > 1}
    return _share_formats(lambda layer: leaders.get(_values_key(layer)), options, target)(module)


def share_with(planned: tvm.IRModule, options: Options, target: "Target") -> tvm.transform.Pass:
    """For another program of the same model."""
    leaders = {_place_key(site.layer): site for site in _sites(planned, options, target)}
    return _share_formats(lambda layer: leaders.get(_place_key(layer)), options, target)


def _values_key(layer: Layer) -> tuple[object, ...]:
    """Weights that merely look alike lose nothing but their own choice of format."""
    weight = layer.weight
    return type(layer), type(weight), weight.shape, weight.nonzeros, weight.part(slice(0, 1)).dense().tobytes()


def _place_key(layer: Layer) -> tuple[object, ...]:
    weight = layer.weight
    return type(layer), type(weight), weight.shape, weight.nonzeros, layer.origin.position, layer.origin.name


def _sites(module: tvm.IRModule, options: Options, target: "Target") -> list[Site]:
    return [site for graph in graphs_of(module) for _, site in sites_of(graph, options, target.prices)]


def _leader(sites: list[Site], target: "Target") -> Site:
    site = max(sites, key=lambda site: (_BY_DEMAND.index(site.varies), site.tokens))
    if site.is_linear and site.varies == "fixed" and any(other.tokens != site.tokens for other in sites):
        site = replace(site, varies="batch")
        return replace(site, layer=select(site, target))
    return site


@block_pass
def _share_formats(graph: Graph, leader_of: Callable[[Layer], Site | None], options: Options, target: "Target") -> None:
    for var, site in sites_of(graph, options, target.prices):
        leader = leader_of(site.layer)
        if leader and (layer := _in_format_of(leader, site, target)):
            graph.respecify(var, layer)


def _in_format_of(leader: Site, site: Site, target: "Target") -> Layer | None:
    """None if the layer has that format already, or cannot take it."""
    own, theirs = site.layer, leader.layer
    assert theirs.format and theirs.plan
    if (own.format, own.second_copy) == (theirs.format, theirs.second_copy) or site.asked != leader.asked:
        return None
    if leader.varies == "fixed" and (site.varies, site.tokens) != ("fixed", leader.tokens):
        return None
    layer = select(replace(site, tokens=leader.tokens, varies=leader.varies, cached=leader.cached), target)
    able = [offer.format for offer in layer.offers if offer.method == theirs.method and not offer.refusal]
    tuned = site.is_linear and any(format.name == theirs.format.name for format in able)  # only its schedule differs
    if not (tuned or theirs.format in able):
        return None
    assert layer.plan
    plan = replace(layer.plan, **{name: getattr(theirs.plan, name) for name in ("format", "dense", "bytes", "reason")})
    return replace(layer, method=theirs.method, format=theirs.format, second_copy=theirs.second_copy, plan=plan)
