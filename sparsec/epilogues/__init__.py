"""What a kernel does to a product before it stores it, described once for all targets."""

from sparsec.epilogues.activations import Activation
from sparsec.epilogues.affine import Bias, Scale
from sparsec.epilogues.norm import Norm
from sparsec.epilogues.operands import Gate, Residual
from sparsec.epilogues.step import Step

__all__ = ["Activation", "Bias", "Gate", "Norm", "Residual", "Scale", "Step"]
