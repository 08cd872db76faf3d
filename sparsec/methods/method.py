"""What selection, tuning and lowering ask of a way to run a layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from sparsec.formats.format import Named
from sparsec.offers import Layout, Offer
from sparsec.passes.graph import Var
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site


class Method(ABC):
    """It is only ever given layers that it takes, and formats that it offered."""

    layout: ClassVar[Layout]  # of the activations that its kernels read and write
    families: ClassVar[tuple[str, ...]] = ()  # that a user may name, besides those of `formats`
    rounds_input: ClassVar[bool] = False  # it quantises an integer layer's input itself

    @property
    def bits(self) -> int:
        """That it converts its input to."""
        return 32

    @abstractmethod
    def takes(self, site: Site) -> bool:
        """Whether this kind of layer concerns it at all."""

    @abstractmethod
    def offers(self, site: Site) -> Iterable[Offer]:
        """Each candidate with its price, or with the reason why it cannot hold the layer."""

    @abstractmethod
    def lower(self, lowering: Lowering, var: Var, layer: Any, format: Any) -> None:
        """Pack the weight, and bind the variable to a call of the kernel."""

    def formats(self, threads: int) -> Sequence[Named]:
        """Those that do not depend on the layer. A user may name them, and the kernel tests try them."""
        return ()

    def variants(self, format: Any) -> Sequence[Named]:
        """Other schedule parameters, which the tuner tries once the format has won a layer."""
        return ()

    def tasks(self, layer: Any, format: Any, tokens: int, threads: int) -> np.ndarray | None:
        """The work of each task that the threads share out, if that follows from the weight."""
        return None

    def reads_halves(self, format: Any) -> bool:
        """Whether it rounds its input to fp16."""
        return False
