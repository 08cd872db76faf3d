"""Choose each layer's GPU format and schedules."""

import math

import tvm

from sparsec import ir
from sparsec.costs.gpu import gpu_offers
from sparsec.costs.linear import USUAL_TOKENS
from sparsec.errors import OptionError
from sparsec.hardware import Gpu
from sparsec.ops import Convolution, Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var
from sparsec.passes.select.formats import Bids, selection_pass
from sparsec.passes.shapes import tokens_of

_USUAL_SIDE = 28  # of an image whose size is dynamic


def select_gpu_formats(options: Options, gpu: Gpu) -> tvm.transform.Pass:
    if options.sparse_inputs:
        raise OptionError("sparse_inputs is for the CPU only; pass dense inputs to a CUDA module")

    def bid(graph: Graph, var: Var, layer: Layer) -> Bids:
        if isinstance(layer, Convolution):
            batch, _, *image = ir.shape_of(var)
            sizes = [(batch, 1), *((side, _USUAL_SIDE) for side in image)]
        else:
            sizes = [(tokens_of(var), USUAL_TOKENS)]
        tokens = math.prod(size if isinstance(size, int) else usual for size, usual in sizes)
        dynamic = not all(isinstance(size, int) for size, _ in sizes)
        return gpu_offers(layer, tokens, dynamic, options, gpu), tokens

    return selection_pass("SelectGpuFormats", Layer, bid, options)
