"""The offers for a layer whose weight has a scale for each group of inputs."""

from dataclasses import replace

from sparsec.costs.choice import asked_format
from sparsec.costs.cost_model import predict_seconds
from sparsec.costs.linear import SINGLE_CALLS, Demand, linear_offers
from sparsec.formats.few_tokens.columns import DenseColumns
from sparsec.formats.integer.grouped import grouped_format
from sparsec.hardware import Cpu, thread_count
from sparsec.offers import Offer
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.sparsity.quantised import QuantisedMatrix

_WIDENING = 0.4e-9  # seconds for a vector


def grouped_offers(layer: Linear, demand: Demand, options: Options, cpu: Cpu) -> list[Offer]:
    """A sparse format holds fp32 values, so it competes only where it takes at most a byte for each weight."""
    pattern, weight, asked = layer.pattern, layer.weight, asked_format(layer.origin.name, options)
    assert pattern
    assert isinstance(weight, QuantisedMatrix)
    format = grouped_format(weight, thread_count(options.threads))

    def seconds(tokens: int) -> float:
        plain = predict_seconds(DenseColumns(threads=format.threads), pattern, tokens, cpu, value_bytes=1)
        return plain + weight.size / cpu.lanes * _WIDENING

    own = Offer(format, seconds(demand.tokens), format.bytes(pattern))
    sparse = [offer for offer in linear_offers(layer, demand, options, cpu) if not offer.is_dense]
    narrow = [offer for offer in sparse if offer.bytes <= weight.size or offer.answers(asked)]
    return [replace(own, other_seconds=SINGLE_CALLS[demand.varies] * seconds(1)), *narrow]
