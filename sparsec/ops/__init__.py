"""The specs of sparsec's own Relax operators. `ir.call` makes a call from one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparsec.epilogues import Step
from sparsec.formats.format import Named
from sparsec.offers import Layout, Offer, SecondCopy
from sparsec.plan import LayerPlan, Origin
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

if TYPE_CHECKING:
    from sparsec.methods.method import Method


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A product with a constant weight. Its arguments are the input, then the tensors that the epilogue reads.

    The frontend gives the origin and the weight. Detection adds the pattern, fusion the epilogue, and
    selection the method, the format and the plan.
    """

    origin: Origin
    weight: Matrix
    pattern: Pattern | None = None
    epilogue: tuple[Step, ...] = ()
    folded: tuple[str, ...] = ()  # operations that fusion moved into the weight
    notes: tuple[str, ...] = ()  # clauses for the reason, such as why a fusion did not fire
    usual_tokens: int | None = None  # an expert's fair share, where the model has a fixed number
    method: "Method | None" = None
    format: Named | None = None
    second_copy: SecondCopy | None = None
    offers: tuple[Offer, ...] = ()  # all that were considered, for the tuner
    plan: LayerPlan | None = None
    merged: tuple[str, ...] = ()  # names of other layers whose rows the weight holds too
    stored: str = "float32"  # the type that holds the weight's values exactly: that of a `Widened` encoding

    @property
    def layout(self) -> Layout | None:
        return self.method.layout if self.method else None

    @property
    def names(self) -> tuple[str, ...]:
        """Of all the user's layers that it computes."""
        return self.origin.name, *self.merged

    @property
    def fused(self) -> tuple[str, ...]:
        """What the kernel does besides the product. What was folded away stands after the bias."""
        names = [step.name for step in self.epilogue]
        biased = names[:1] == ["bias"]
        return (*names[:biased], *self.folded, *names[biased:])


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Layer):
    """fp32 [..., inputs] to [..., outputs]."""

    sparse_input: bool = False  # the input is one of the model's, and arrives as a sparse matrix


@dataclass(frozen=True)
class SparseProduct:
    """An input that arrives as a sparse matrix, times an fp32 matrix that is not constant."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Layer):
    """fp32 [batch, channels, *image], with ONNX's meaning. A weight row is ordered [channel of the group, *window]."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    pads: tuple[int, ...]  # all the beginnings, then all the ends
    same: str | None = None  # "upper" or "lower" when the pads depend on a dynamic image size


@dataclass(frozen=True, eq=False)
class Chain:
    """Epilogue steps with no product before them, on fp32 [..., features]. Its arguments are as a layer's."""

    epilogue: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A call of the PrimFunc with this global symbol, which `schedules.tir.function` built.

    It receives a pointer for each tensor argument and an int64 for each size, in order, and then a pointer for
    each result.
    """

    symbol: str
    layers: tuple[str, ...] = ()  # the user's layers that it computes
