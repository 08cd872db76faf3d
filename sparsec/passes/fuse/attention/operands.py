"""Find the tensor furthest back from which the kernel can read a query, key or value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from sparsec.ir import Size, shape_of
from sparsec.ops.attention import Heads
from sparsec.passes.fuse.attention.movement import Origin, Tracer, broadcast_coordinates
from sparsec.passes.fuse.attention.rotary import find_rotation
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import features_of, reshaped, same_shape, same_size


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
        if (is_query or is_key) and self._only_attention_reads(origin.tensor, origins):
            if rotated := self._before_rotation(origin, heads, samples, tokens, is_query):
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

    def _only_attention_reads(self, tensor: relax.Expr, origins: Sequence[Origin]) -> bool:
        """A key that also goes into the cache is rotated there anyway."""
        way = next(origins[: at + 1] for at, origin in enumerate(origins) if origin.tensor.same_as(tensor))
        return all(self.graph.only_user(origin.tensor) is not None for origin in way)

    def _before_rotation(
        self, origin: Origin, heads: Heads, samples: np.ndarray, tokens: Size, is_query: bool
    ) -> Operand | None:
        rotation = find_rotation(self.graph, origin.tensor)
        if not rotation or not same_shape(shape_of(origin.tensor), [self.batch, heads.count, tokens, heads.size]):
            return None
        origins = list(self.tracer.sources(rotation.source, origin.places, origin.factor))
        found = self._furthest(origins, samples, tokens, heads.size, is_query)
        if not found:
            return None
        operand = self._operand(found[0], replace(found[1], rotated=True), tokens)
        return replace(operand, tables=rotation.tables(self.graph, self.place))

    def _operand(self, origin: Origin, heads: Heads, tokens: Size) -> Operand:
        shape = [tokens, heads.features] if heads.layout == "tokens" else [heads.count, tokens, heads.size]
        return Operand(reshaped(self.graph, origin.tensor, [self.batch, *shape], self.place), heads, origin.factor)

    def _copied(self, tensor: relax.Expr, leading: Sequence[Size], tokens: Size, size: int, is_key: bool) -> Operand:
        if is_key:
            rank = tensor.ty.ndim
            tensor = self.graph.emit(relax.op.permute_dims(tensor, [*range(rank - 2), rank - 1, rank - 2]), self.place)
        if not same_shape(shape_of(tensor)[:-2], leading):
            tensor = self.graph.emit(relax.op.broadcast_to(tensor, [*leading, tokens, size]), self.place)
        return self._operand(Origin(tensor, np.empty(0), 1.0), Heads("heads", self.heads, size), tokens)
