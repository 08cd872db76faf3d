"""What a panel product is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.tir import Expr, Pointer, anchored, view


@dataclass(frozen=True)
class Operands:
    """For y += W x, where W is one band of a weight's rows, and x and y are one panel."""

    cpu: Cpu
    encoding: Encoding
    x: Pointer
    y: Pointer
    rows: Expr
    columns: Expr
    tokens: Expr  # from the panel's first to the tensor's last
    vectors: int  # of the panel that hold tokens
    arrays: Sequence[Pointer]  # as the format packed them
    table: Pointer  # the encoding's, for this band
    scales: Pointer  # of the converted panel

    @property
    def stride(self) -> int:
        """From one input to the next in x."""
        return self.encoding.stride

    @property
    def width(self) -> int:
        return self.vectors * self.encoding.tokens(self.cpu)

    def feature(self, x: Pointer, column: Expr, rows: int = 1) -> Pointer:
        """An input that so many rows multiply. For one row, its loads are operands of the multiplications."""
        may_be_intel = self.cpu.lanes == 16 and not self.cpu.core.startswith("zen")  # on Zen 5 an anchor costs 2 to 3%
        return (anchored if rows == 1 and may_be_intel else view)(x + column * self.stride)
