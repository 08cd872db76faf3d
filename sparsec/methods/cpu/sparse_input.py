"""Products whose left side is a sparse matrix: each of its entries looks up one row of the right side."""

from dataclasses import replace
from typing import Any

from sparsec import ir
from sparsec.costs.cost_model import Work
from sparsec.epilogues.step import step_constants
from sparsec.formats.convolution.direct import Direct
from sparsec.formats.csr import Csr
from sparsec.formats.lookup import Lookup
from sparsec.hardware import Cpu
from sparsec.methods.cpu.base import CountedMethod
from sparsec.offers import Offer
from sparsec.ops import Linear, SparseProduct
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import tokens_of
from sparsec.schedules.cpu.encodings.encoded import encoded
from sparsec.schedules.cpu.few_tokens.sparse_input import lookup_layer, sparse_matmul

_USUAL_ENTRIES = 100  # in a row of the input


class _Lookups(CountedMethod):
    layout = "sparse input"

    def takes(self, site: Site) -> bool:
        return isinstance(site.layer, Linear) and site.layer.sparse_input

    def densities(self, site: Site) -> list[float]:
        return [min(_USUAL_ENTRIES / max(site.pattern.columns, 1), 1)]

    def offer(self, site: Site, format: Lookup) -> Offer:
        usual = replace(site, varies="fixed", cached=False)
        return replace(super().offer(usual, format), remark="its input is sparse")

    def work(self, site: Site, format: Any, tokens: int, density: float = 1.0) -> Work:
        size = tokens * density * self.bytes(site, format)
        return {"call": 1, "row_output": tokens * site.pattern.rows, "byte": size}

    def lower(self, lowering: Lowering, var: Var, layer: Linear, format: Lookup) -> None:
        arrays, graph = encoded(format, layer.stored).pack(layer.weight), lowering.graph
        dtypes = [str(array.dtype) for array in arrays]
        kernel = lookup_layer(format, dtypes, layer.weight.shape[0], layer.epilogue, self.cpu)
        constants = map(ir.constant, [*step_constants(layer.epilogue), *arrays])
        bind_kernel(graph, var, kernel, [*graph.arguments(var), *constants, tokens_of(var)], layer.names)


class DenseLookups(_Lookups):
    def candidates(self, site: Site) -> list[Lookup]:
        return [Lookup(Direct())]

    def work(self, site: Site, format: Lookup, tokens: int, density: float = 1.0) -> Work:
        vectors = tokens * density * format.values(site.pattern) / self.cpu.lanes
        return {**super().work(site, format, tokens, density), "listed_multiply": vectors}


class CscLookups(_Lookups):
    def candidates(self, site: Site) -> list[Lookup]:
        return [Lookup(Csr("uint16")), Lookup(Csr("int32"))]

    def work(self, site: Site, format: Lookup, tokens: int, density: float = 1.0) -> Work:
        pattern, share = site.pattern, tokens * density
        scattering = {"scatter": share * pattern.nonzeros, "scattered_column": share * pattern.columns}
        return {**super().work(site, format, tokens, density), **scattering}


def lower_product(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if graph.spec(var, SparseProduct):
        bind_kernel(graph, var, sparse_matmul(cpu), [*graph.arguments(var), tokens_of(var), ir.shape_of(var)[-1]])
