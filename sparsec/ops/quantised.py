"""Quantisation in the graph. Tensors stay fp32, and are rounded where the file quantises and dequantises them."""

from dataclasses import dataclass, field

from sparsec.ops import Convolution, Layer, Linear


@dataclass(frozen=True)
class Grid:
    """The values that 8 bits stand for: (level - zero_point) * scale, for levels 0 to 255.

    An int8 tensor has the same grid as a uint8 one whose zero-point is 128 higher.
    """

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Rounding:
    """fp32 to the nearest value of a grid. Without one, to the grid that DynamicQuantizeLinear fits to the tensor."""

    grid: Grid | None
    known: bool = field(default=False, compare=False)  # the values are on the grid already, so it only says so


@dataclass(frozen=True)
class ScoreGrids:
    """Those that attention rounds to, in order: its scaled scores, the same with the mask added, and their softmax."""

    scores: tuple[Grid, ...] = ()
    masked: tuple[Grid, ...] = ()
    weights: tuple[Grid, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.scores or self.masked or self.weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerLayer(Layer):
    """A layer that first rounds its input, and whose weight is whole numbers: it can multiply integers."""

    rounding: Rounding


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerLinear(IntegerLayer, Linear):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerConvolution(IntegerLayer, Convolution):
    pass
