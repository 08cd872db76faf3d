"""An ONNX file after it has been read, checked and tidied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import onnx
import scipy.sparse

from sparsec.runtime.manifest import Metadata

if TYPE_CHECKING:
    import tvm

    from sparsec.frontend.onnx.programs import General
    from sparsec.options import Options

Constant: TypeAlias = np.ndarray | scipy.sparse.coo_array


@dataclass(frozen=True)
class Port:
    """An input or output, as the file declares it."""

    name: str
    dtype: str  # as numpy spells it; "" for an output whose type the file leaves out
    shape: tuple[int | str | None, ...] | None  # a fixed size, a name or neither; None when the rank is unknown


@dataclass(frozen=True)
class Source:
    """Every value has one name in the whole model, and the constants of subgraphs are among `constants` too.

    A dense constant is read-only, and may be an unaligned view of the mapped file.
    """

    label: str  # names the model in messages
    nodes: tuple[onnx.NodeProto, ...]  # in an order that can run; local functions are inlined, Constant nodes are gone
    constants: Mapping[str, Constant]  # initializers and Constant nodes
    inputs: tuple[Port, ...]  # without those that have an initializer
    outputs: tuple[Port, ...]
    opsets: Mapping[str, int]  # the default domain is ""
    original: Path | bytes | onnx.ModelProto  # what onnxruntime is given
    file_bytes: int  # external data included
    release: Callable[[], None] = lambda: None  # drops the mapped file from memory; the constants stay valid
    overridable: tuple[Port, ...] = ()  # the inputs whose initializer, among `constants`, is only a default
    metadata: Metadata = field(default_factory=Metadata)

    reference: ClassVar[str] = "onnxruntime"  # what verification compares with

    def imported(self, options: "Options") -> "tvm.IRModule":
        from sparsec.frontend.onnx.importer import import_model  # here, since reading a file needs no TVM

        return import_model(self, options)

    def general_programs(self, options: "Options", usual: "tvm.IRModule") -> "General":
        from sparsec.frontend.onnx.programs import general_programs

        return general_programs(self, options, usual)

    def own_session(self) -> Any:
        """What runs it as an onnxruntime session would, if that cannot."""
        return None
