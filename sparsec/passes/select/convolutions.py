"""Choose a format for each convolution."""

import tvm

from sparsec.costs.choice import asked_format
from sparsec.costs.convolution import Work, convolution_offers
from sparsec.hardware import Cpu
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import Graph, Var
from sparsec.passes.select.formats import Bids, selection_pass


def select_convolutions(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def bid(graph: Graph, var: Var, layer: Convolution) -> Bids:
        assert layer.pattern
        geometry = convolution_geometry(layer, graph.arguments(var)[0], var)
        work = Work(
            layer.pattern, geometry.window, layer.groups, geometry.usual_batch, geometry.usual_output, layer.stored
        )
        return convolution_offers(work, asked_format(layer.origin.name, options), cpu), work.pixels

    return selection_pass("SelectConvolutions", Convolution, bid, options)
