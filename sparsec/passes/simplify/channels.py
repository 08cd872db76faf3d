"""Remove the channels that pruning has made constant or left unread.

Pools, depthwise layers and residual additions keep channels apart. The tensors that they join form a web, and a
channel leaves all of a web or none of it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.epilogues.step import known_results
from sparsec.ops import Convolution
from sparsec.passes.geometry import POOLS
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import float_tensor
from sparsec.sparsity.matrix import Matrix

Levels = np.ndarray  # for each channel, the value that all its pixels have, or NaN if they vary


@block_pass
def remove_channels(graph: Graph) -> None:
    # A filter that goes may have been the last reader of an earlier channel.
    while sum(_shrink(graph, web) for web in _webs(graph)):
        pass


def _layer(graph: Graph, var: relax.Expr) -> Convolution | None:
    """A plain fp32 convolution, either ungrouped or with one filter for each channel."""
    layer = graph.spec(var, Convolution)
    if not layer or type(layer) is not Convolution:
        return None
    depthwise = layer.groups == layer.weight.shape[0] == ir.shape_of(graph.arguments(var)[0])[1]
    return layer if layer.groups == 1 or depthwise else None


def _joined(graph: Graph, var: relax.Expr) -> list[relax.Expr] | None:
    """The arguments whose channels are this tensor's own. None if its channels cannot be removed."""
    if graph.operator(var) in POOLS:
        return graph.arguments(var)
    layer = _layer(graph, var)
    if layer and not any(step.mixes_features for step in layer.epilogue):
        return graph.arguments(var)[layer.groups == 1 :]
    return None


def _readers(graph: Graph, var: Var) -> list[Var]:
    """The convolutions that mix its channels."""
    layers = ((user, _layer(graph, user)) for user in graph.users(var))
    return [user for user, layer in layers if layer and layer.groups == 1 and graph.arguments(user)[0].same_as(var)]


def _webs(graph: Graph) -> list[list[Var]]:
    """Each in the graph's order. Those that anything else writes or reads are left out."""
    webs: dict[relax.Expr, list[Var]] = {}
    order = {var: position for position, var in enumerate(graph)}
    for var in order:
        if (joined := _joined(graph, var)) is not None:
            web = [*dict.fromkeys(member for tensor in joined for member in webs.get(tensor, [tensor])), var]
            webs.update(dict.fromkeys(web, web))

    def is_private(var: Var, web: list[Var]) -> bool:
        mixing = [user for user in _readers(graph, var) if var not in set(graph.arguments(user)[1:])]
        joining = [user for user in web if var in set(_joined(graph, user) or ())]
        return _joined(graph, var) is not None and graph.is_read_only_by(var, [*mixing, *joining])

    distinct = {id(web): web for web in webs.values()}.values()
    return [sorted(web, key=order.__getitem__) for web in distinct if all(is_private(var, web) for var in web)]


def _shrink(graph: Graph, web: Sequence[Var]) -> bool:
    levels: dict[relax.Expr, Levels] = {}
    for var in web:
        levels[var] = _levels(graph, var, levels)
    reads = {reader: levels[var] for var in web for reader in _readers(graph, var)}
    filters = {reader: _filters(graph, reader) for reader in reads}
    for reader, weight in filters.items():  # a NaN or infinite weight makes even a constant channel count
        reads[reader] = np.where(np.isfinite(weight).all(axis=(0, 2)), reads[reader], np.nan)
    used = {reader: (weight != 0).any(axis=(0, 2)) & (reads[reader] != 0) for reader, weight in filters.items()}
    kept = np.zeros(len(levels[web[0]]), bool)
    for reader, level in reads.items():
        kept |= used[reader] & np.isnan(level)
    # Constant channels cannot join the bias of a padded layer, so one of them stands in for all.
    stand_ins = {}
    for reader, level in reads.items():
        if (used[reader] & ~kept).any():
            stand_ins[reader] = int(np.argmax(np.where(used[reader], np.nan_to_num(np.abs(level)), -1)))
    kept[list(stand_ins.values())] = True
    kept[0] |= not kept.any()
    if kept.all():
        return False

    layers: dict[Var, Convolution] = {}
    for reader, weight in filters.items():
        if (stand_in := stand_ins.get(reader)) is not None:
            merged, weight = used[reader] & ~kept, weight.copy()
            weight[:, stand_in] += np.einsum(
                "oct,c->ot", weight[:, merged], reads[reader][merged] / reads[reader][stand_in]
            )
        layers[reader] = _with_weight(graph.spec(reader, Convolution), weight[:, kept], "input channels", kept)
    _rebuild(graph, web, layers, kept)
    return True


def _rebuild(graph: Graph, web: Sequence[Var], readers: dict[Var, Convolution], kept: np.ndarray) -> None:
    """Put a narrower tensor before each of the web's, and turn the readers to those."""
    narrow: dict[relax.Expr, Var] = {}

    def arguments(var: Var) -> list[relax.Expr]:
        return [narrow.get(argument, argument) for argument in graph.arguments(var)]

    for var in web:
        batch, _, *image = ir.shape_of(var)
        if layer := readers.pop(var, None) or graph.spec(var, Convolution):
            layer = _with_weight(layer, layer.weight.dense()[kept], "filters", kept)
            steps = tuple(step.of_features(kept) for step in layer.epilogue)
            layer = replace(layer, epilogue=steps, groups=1 if layer.groups == 1 else int(kept.sum()))
            value = ir.call(layer, arguments(var), float_tensor(batch, int(kept.sum()), *image))
        else:
            value = relax.Call(f"relax.{graph.operator(var)}", arguments(var), graph.attributes(var))
        narrow[var] = graph.emit(value, var)
    for reader, layer in readers.items():
        graph.respecify(reader, layer, arguments(reader))


def _filters(graph: Graph, reader: Var) -> np.ndarray:
    """[outputs, input channels, taps]"""
    layer = graph.spec(reader, Convolution)
    assert layer
    return layer.weight.dense().reshape(layer.weight.shape[0], -1, np.prod(layer.window))


def _levels(graph: Graph, var: Var, known: dict[relax.Expr, Levels]) -> Levels:
    x, *operands = graph.arguments(var)
    if not (layer := graph.spec(var, Convolution)):
        pool = graph.attributes(var)
        diluted = "avg" in str(graph.operator(var)) and pool.count_include_pad and any(map(int, pool.padding))
        return np.where(diluted & (known[x] != 0), np.nan, known[x])
    weight = layer.weight.dense()
    level = np.where((weight != 0).any(axis=1), np.nan, 0.0)
    with np.errstate(all="ignore"):
        if layer.groups > 1:
            even = (known[x] == 0) | (not layer.same and not any(layer.pads))
            level = np.where(even & np.isnan(level), known[x] * weight.sum(axis=1), level)
    return known_results(layer.epilogue, level, [known[operand] for operand in operands])


def _with_weight(layer: Convolution | None, weight: np.ndarray, removed: str, kept: np.ndarray) -> Convolution:
    assert layer
    whole = layer.origin.shape[removed != "filters"]
    ending = f" of {whole} {removed} were removed"
    notes = (*(note for note in layer.notes if not note.endswith(ending)), f"{whole - kept.sum()}{ending}")
    return replace(layer, weight=Matrix(weight.reshape(len(weight), -1)), pattern=None, notes=notes)
