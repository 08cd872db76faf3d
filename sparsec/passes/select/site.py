"""A layer in its place in the model: all that a method needs to know to bid for it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from tvm import relax, tirx

from sparsec import ir
from sparsec.costs.choice import asked_format
from sparsec.costs.cost_model import CACHED_BYTES
from sparsec.epilogues import Activation, Norm
from sparsec.formats.format import Named
from sparsec.hardware import thread_count
from sparsec.ops import Chain, Convolution, Layer, Linear
from sparsec.ops.loops import LoopSteps
from sparsec.options import Options
from sparsec.passes.geometry import Geometry, convolution_geometry
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import same_size, tokens_of, ungrouped
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.sparsity.pattern import Pattern

USUAL_TOKENS = 128  # what a token count that varies is planned for

_LOUD, _LOUDEST = 1.5, 1000.0
SINGLE_CALLS = {"batch": 4, "generation": 64}


@dataclass(frozen=True)
class Site:
    layer: Layer
    options: Options
    prices: Mapping[str, Any]  # the target's
    tokens: int  # rows or output pixels of a usual call
    varies: Literal["fixed", "sequence", "batch", "generation"] = "fixed"
    rectified: bool = False  # its input comes from a ReLU
    cached: bool = False  # the model is small enough to stay in the last-level cache
    geometry: Geometry | None = None  # of a convolution
    loudness: np.ndarray | None = None  # how much larger than is usual each input is, where a norm before it tells

    @property
    def pattern(self) -> Pattern:
        assert self.layer.pattern
        return self.layer.pattern

    @property
    def asked(self) -> str:
        """The format that the user named, or "auto"."""
        return asked_format(self.layer.origin.name, self.options)

    @property
    def threads(self) -> int:
        return thread_count(self.options.threads)

    @property
    def single_calls(self) -> int:
        """How many calls with one token are expected for each usual one."""
        return SINGLE_CALLS.get(self.varies, 0)

    @property
    def is_linear(self) -> bool:
        """A linear layer whose input is an ordinary tensor."""
        return isinstance(self.layer, Linear) and not self.layer.sparse_input

    def asks_for(self, format: Named) -> bool:
        """By its name, or by that of a family that it belongs to."""
        return self.asked in format.spellings

    def names(self, format: Named) -> bool:
        return self.asked == format.name


def sites_of(graph: Graph, options: Options, prices: Mapping[str, Any]) -> Iterator[tuple[Var, Site]]:
    layers = dict(graph.each(Layer))
    cached = sum(layer.weight.size * Widened(layer.stored).value_bytes for layer in layers.values()) <= CACHED_BYTES
    for var, layer in layers.items():
        x = graph.arguments(var)[0]
        site = Site(layer, options, prices, USUAL_TOKENS, rectified=is_rectified(graph, x), cached=cached)
        if isinstance(layer, Convolution):
            geometry, fixed = convolution_geometry(layer, x, var), isinstance(math.prod(ir.shape_of(var)), int)
            pixels = geometry.usual_batch * math.prod(geometry.usual_output)
            yield var, replace(site, tokens=pixels, varies="fixed" if fixed else "sequence", geometry=geometry)
        else:
            yield var, _with_tokens(replace(site, loudness=_loudness(graph, x)), graph, tokens_of(var))


def is_rectified(graph: Graph, tensor: relax.Expr) -> bool:
    """Whether it comes from a ReLU, possibly through a gate."""
    source = ungrouped(graph, tensor)
    producer = graph.spec(source, Layer) or graph.spec(source, Chain)
    if not producer:
        return graph.operator(source) == "nn.relu"
    steps = [step for step in producer.epilogue if step.name != "gate"]
    last = steps[-1] if steps else None
    return isinstance(last, Activation) and not last.evaluate(np.array(-1.0))


def _loudness(graph: Graph, tensor: relax.Expr) -> np.ndarray | None:
    source = ungrouped(graph, tensor)
    producer = graph.spec(source, Layer) or graph.spec(source, Chain)
    if not producer or not producer.epilogue or not isinstance(norm := producer.epilogue[-1], Norm):
        return None
    sizes = np.hypot(norm.gain, norm.shift)
    usual = np.median(sizes)
    if not (np.isfinite(sizes).all() and sizes.max() > _LOUD * usual > 0):
        return None
    return np.clip(sizes / usual, 1, _LOUDEST).astype(np.float32)


def _with_tokens(site: Site, graph: Graph, tokens: ir.Size) -> Site:
    if isinstance(tokens, int):
        return replace(site, tokens=tokens)
    if usual := site.layer.usual_tokens:
        return replace(site, tokens=usual, varies="batch")
    inputs = [tensor for tensor in graph.inputs() if isinstance(tensor.ty, relax.TensorType) and tensor.ty.shape]
    if any(graph.spec(user, LoopSteps) for tensor in graph.inputs() for user in graph.users(tensor)):
        return replace(site, tokens=4, varies="generation")  # a step of a loop sees one token of each sequence
    if sum(map(_is_cache, inputs)) >= 2:
        return replace(site, varies="generation")
    batches = [ir.shape_of(tensor)[0] for tensor in inputs if tensor.ty.ndim]
    return replace(site, varies="batch" if any(same_size(tokens, size) for size in batches) else "sequence")


def _is_cache(tensor: Var) -> bool:
    """Keys or values of earlier tokens: [batch, heads, any number, size]."""
    shape = ir.shape_of(tensor)
    is_sized = isinstance(shape[-1], int) or "past" in tensor.name if shape else False  # it may only have a name
    return "float" in ir.dtype_of(tensor) and len(shape) == 4 and isinstance(shape[2], tirx.Expr) and is_sized
