"""Quantisation in the graph. Tensors stay fp32, and are rounded where the file quantises and dequantises them."""

from dataclasses import dataclass, field

from sparsec.ops import Convolution, Layer, Linear


@dataclass(frozen=True)
class Quantisation:
    """The values that 8 bits stand for: (level - zero_point) * scale, for levels 0 to 255.

    An int8 tensor has the same grid as a uint8 one whose zero-point is 128 higher.
    """

    scale: float
    zero_point: int


@dataclass(frozen=True)
class FakeQuantise:
    """fp32 to the nearest value of a grid. Without one, to the grid that DynamicQuantizeLinear fits to the tensor."""

    grid: Quantisation | None
    known: bool = field(default=False, compare=False)  # the values are on the grid already, so it only says so


@dataclass(frozen=True)
class ScoreQuantisation:
    """Those that attention rounds to, in order: its scaled scores, the same with the mask added, and their softmax."""

    scores: tuple[Quantisation, ...] = ()
    masked: tuple[Quantisation, ...] = ()
    weights: tuple[Quantisation, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.scores or self.masked or self.weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerLayer(Layer):
    """A layer that first rounds its input, and whose weight is whole numbers: it can multiply integers."""

    rounding: FakeQuantise


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerLinear(IntegerLayer, Linear):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerConvolution(IntegerLayer, Convolution):
    pass
