"""Find the tensor furthest back from which the kernel can read a query, key or value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from tvm import relax

from sparsec.ir import Size, shape_of
from sparsec.ops.attention import Heads
from sparsec.passes.fuse.attention.movement import Origin, Tracer, broadcast_coordinates
from sparsec.passes.fuse.attention.rotary import find_rotation
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import features_of, last_two_swapped, reshaped, same_shape, same_size


@dataclass(frozen=True, eq=False)
class Operand:
    tensor: relax.Expr
    heads: Heads
    factor: float = 1.0
    tables: tuple[relax.Expr, ...] = ()  # cos and sin


@dataclass(frozen=True, eq=False)
class OperandReader:
    graph: Graph
    tracer: Tracer
    batch: Size
    heads: int
    place: Var  # new operators go before it

    def read(
        self, tensor: relax.Expr, leading: Sequence[Size], is_query: bool = False, is_key: bool = False
    ) -> Operand:
        """`leading` is the product's batch shape, which the tensor is broadcast to. The key is given transposed."""
        tokens, size = shape_of(tensor)[-2:][:: -1 if is_key else 1]
        assert isinstance(size, int)
        samples = self.tracer.samples(self.tracer.measure([self.batch, self.heads, tokens, size]))
        b, h, t, d = samples
        at = [
            *np.unravel_index(b * self.heads + h, self.tracer.measure([1, *leading])),
            *((d, t) if is_key else (t, d)),
        ]
        own = self.tracer.measure(shape_of(tensor))
        origins = list(self.tracer.sources(tensor, np.ravel_multi_index(broadcast_coordinates(at, own), own)))
        if not (is_query or is_key):
            origins = [origin for origin in origins if origin.factor == 1]
        found = self._furthest(origins, samples, tokens, size, is_query)
        if not found:
            return self._copied(tensor, leading, tokens, size, is_key)
        origin, heads = found
        # A key that also goes into the cache is rotated there anyway.
        private = takewhile(lambda step: self.graph.only_user(step.tensor) is not None, origins)
        for step in private if is_query or is_key else ():
            if rotated := self._before_rotation(step, heads, samples, tokens, is_query):
                return rotated
        return self._operand(origin, heads, tokens)

    def _furthest(
        self, origins: Sequence[Origin], samples: np.ndarray, tokens: Size, size: int, is_query: bool
    ) -> tuple[Origin, Heads] | None:
        for origin in reversed(origins):
            heads = self._by_token(origin, samples, tokens, size) or self._by_head(origin, samples, tokens, size)
            if heads and (heads.count == self.heads or not is_query):
                return origin, heads
        return None

    def _by_token(self, origin: Origin, samples: np.ndarray, tokens: Size, size: int) -> Heads | None:
        features = features_of(origin.tensor)
        if not features or not same_size(math.prod(shape_of(origin.tensor)[:-1]), self.batch * tokens):
            return None
        b, h, t, d = samples
        starts = np.unique(origin.places[: self.heads]).tolist()
        count, step = len(starts), starts[1] - starts[0] if len(starts) > 1 else size
        token = b * self.tracer.measure([tokens])[0] + t
        expected = token * features + starts[0] + h * count // self.heads * step + d
        fits = self.heads % count == 0 and starts[-1] + size <= features and (origin.places == expected).all()
        return Heads("tokens", count, size, features, starts[0], step) if fits else None

    def _by_head(self, origin: Origin, samples: np.ndarray, tokens: Size, size: int) -> Heads | None:
        b, h, t, d = samples
        count = len(np.unique(origin.places[: self.heads]))
        if not same_size(math.prod(shape_of(origin.tensor)), self.batch * tokens * (count * size)):
            return None
        expected = ((b * count + h * count // self.heads) * self.tracer.measure([tokens])[0] + t) * size + d
        return Heads("heads", count, size) if self.heads % count == 0 and (origin.places == expected).all() else None

    def _before_rotation(
        self, origin: Origin, heads: Heads, samples: np.ndarray, tokens: Size, is_query: bool
    ) -> Operand | None:
        head_axis = self._head_axis(origin, heads, samples, tokens)
        rotation = find_rotation(self.graph, origin.tensor, head_axis) if head_axis else None
        if not rotation:
            return None
        row, feature = np.divmod(origin.places, heads.size)
        places = row * math.prod(shape_of(rotation.source)[3:]) + rotation.start + feature
        origins = list(self.tracer.sources(rotation.source, places, origin.factor))
        found = self._furthest(origins, samples, tokens, heads.size, is_query)
        if not found:
            return None
        rotated = replace(found[1], rotated=rotation.width, interleaved=rotation.interleaved)
        tables = rotation.tables(self.graph, head_axis, self.batch, tokens, self.place)
        return replace(self._operand(found[0], rotated, tokens), tables=tables)

    def _head_axis(self, origin: Origin, heads: Heads, samples: np.ndarray, tokens: Size) -> int:
        """1 or 2 if the tensor has an axis for each of the batch, heads, tokens and features, and otherwise 0."""
        (b, h, t, d), shape = samples, shape_of(origin.tensor)
        for axis, order in ((1, 1), (2, -1)):
            if same_shape(shape, [self.batch, *[heads.count, tokens][::order], heads.size]):
                at = [b, *[h * heads.count // self.heads, t][::order], d]
                if (origin.places == np.ravel_multi_index(at, self.tracer.measure(shape))).all():
                    return axis
        return 0

    def _operand(self, origin: Origin, heads: Heads, tokens: Size) -> Operand:
        shape = [tokens, heads.features] if heads.layout == "tokens" else [heads.count, tokens, heads.size]
        return Operand(reshaped(self.graph, origin.tensor, [self.batch, *shape], self.place), heads, origin.factor)

    def _copied(self, tensor: relax.Expr, leading: Sequence[Size], tokens: Size, size: int, is_key: bool) -> Operand:
        if is_key:
            tensor = self.graph.emit(relax.op.permute_dims(tensor, last_two_swapped(tensor.ty.ndim)), self.place)
        if not same_shape(shape_of(tensor)[:-2], leading):
            tensor = self.graph.emit(relax.op.broadcast_to(tensor, [*leading, tokens, size]), self.place)
        return self._operand(Origin(tensor, np.empty(0), 1.0), Heads("heads", self.heads, size), tokens)
