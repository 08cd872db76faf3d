"""What a frontend may use where a Relax constant or convolution would lose something. `find_layers` removes both."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.sparsity.matrix import Matrix

ROUTED = "it runs only on the tokens routed to it"


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A product's constant operand, left as the file has it: mapped, sparse, half-precision or quantised.

    It takes no arguments. A `Matrix` stands for a tensor of [outputs, inputs, *window].
    """

    values: np.ndarray | scipy.sparse.sparray | Matrix
    name: str  # of the layer
    operator: str
    position: int  # among the file's nodes
    scale: float = 1.0  # multiplies the values
    notes: tuple[str, ...] = ()  # these two are as a `Layer`'s
    usual_tokens: int | None = None


@dataclass(frozen=True)
class Convolve:
    """A convolution of an image by a weight, for sizes that Relax's cannot state. The fields are `Convolution`'s."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    pads: tuple[int, ...]
    same: str | None = None
