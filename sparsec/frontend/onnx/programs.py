"""The general programs, which a module tries in turn on inputs that its usual one refuses.

The usual program is fast because it assumes much: that one name is one size, that dynamic sizes which meet are equal,
that each rank is its usual one, and that no initializer is fed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tvm

from sparsec import ir
from sparsec.errors import SparsecError
from sparsec.frontend.onnx import overridable
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.importer import ASSUMED, FORKED, attempts
from sparsec.frontend.onnx.reading.order import all_nodes
from sparsec.frontend.onnx.sizes import same
from sparsec.frontend.onnx.source import Port, Source
from sparsec.options import Options


@dataclass(frozen=True)
class General:
    programs: Sequence[tvm.IRModule] = ()  # each takes the file's inputs, and then those of `defaults`
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the initializers that can be fed
    refusals: Mapping[str, str] = field(default_factory=dict)  # why the others cannot


def general_programs(source: Source, options: Options, usual: tvm.IRModule) -> General:
    """`usual` is what `import_model` gave."""
    refusals = overridable.refusals(source) if source.overridable else {}
    while fed := [port for port in source.overridable if port.name not in refusals]:
        defaults = {port.name: source.constants[port.name] for port in fed}
        constants = {name: value for name, value in source.constants.items() if name not in defaults}
        tried = list(attempts(replace(source, inputs=(*source.inputs, *fed), constants=constants), options, True))
        if programs := [result for _, result in tried if not isinstance(result, SparsecError)]:
            return General(programs, defaults, refusals)
        graph, error = tried[0]
        refusals |= dict.fromkeys(_blamed(source, graph.node_name, fed), f"it is needed when compiling: {error}")

    assumed, forked = (bool(usual.attrs[name]) for name in (ASSUMED, FORKED))
    if not (assumed or forked or _namesakes(source.inputs, usual)):
        return General(refusals=refusals)
    found = [pair for pair in attempts(source, options, True) if not isinstance(pair[1], SparsecError)]
    if found and not assumed and _keeps_names(source.inputs, *found[0]):
        del found[0]  # it takes nothing that the usual program refuses
    return General([program for _, program in found], refusals=refusals)


def _blamed(source: Source, failed: str, fed: Sequence[Port]) -> list[str]:
    """Those that the node of this name reads, or else all."""
    origins, names = overridable.constant_origins(source), [port.name for port in fed]
    nodes = [node for node in all_nodes(source.nodes) if failed in (node.name, *node.output)]
    read = [overridable.origins_of(node, origins) for node in nodes]
    return [name for name in names if any(name in parts for parts in read)] or names


def _namesakes(ports: Sequence[Port], program: tvm.IRModule) -> list[list[ir.Size]]:
    """The dynamic sizes of its inputs that share a name."""
    sizes = defaultdict(list)
    for port, parameter in zip(ports, program["main"].params, strict=True):
        for name, size in zip(port.shape or (), ir.shape_of(parameter), strict=False):
            if isinstance(name, str) and not isinstance(size, int):
                sizes[name].append(size)
    return [found for found in sizes.values() if len(found) > 1]


def _keeps_names(ports: Sequence[Port], graph: Graph, program: tvm.IRModule) -> bool:
    """Whether the model's own operators hold each name to one size."""
    groups = ([graph.facts.simplify(size) for size in group] for group in _namesakes(ports, program))
    return all(same(size, group[0]) for group in groups for size in group)
