"""An ONNX file after it has been read, checked and tidied."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import scipy.sparse

Constant = np.ndarray | scipy.sparse.coo_array


@dataclass(frozen=True)
class Port:
    """An input or output, as the file declares it."""

    name: str
    dtype: str  # as numpy spells it
    shape: tuple[int | str | None, ...] | None  # a fixed size, a name or neither; None when the rank is unknown


@dataclass(frozen=True)
class Source:
    label: str  # names the model in messages
    nodes: tuple[onnx.NodeProto, ...]  # in an order that can run; local functions are inlined, Constant nodes are gone
    constants: Mapping[str, Constant]  # initializers and Constant nodes
    inputs: tuple[Port, ...]  # without those that have an initializer
    outputs: tuple[Port, ...]
    opsets: Mapping[str, int]  # the default domain is ""
    original: Path | bytes | onnx.ModelProto  # what onnxruntime is given
    file_bytes: int
