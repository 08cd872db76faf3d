"""onnxruntime as the thing to beat."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from sparsec.errors import SparsecWarning
from sparsec.frontend.onnx.source import Source
from sparsec.tools.timing import onnxruntime_session


def onnxruntime_call(source: Source, feeds: Mapping[str, Any], threads: int) -> Callable[[], object] | None:
    """One run on these inputs. None, with a warning, for a model that only sparsec can run."""
    plain = dense_feeds(source, feeds)
    try:
        session = onnxruntime_session(source.original, threads)
        session.run(None, plain)
    except Exception as error:  # onnxruntime's errors have no common base
        said = " ".join(str(error).split())
        warnings.warn(
            f"onnxruntime cannot run the model, so it is not timed: {said:.300}", SparsecWarning, stacklevel=3
        )
        return None
    return lambda: session.run(None, plain)


def dense_feeds(source: Source, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """onnxruntime neither casts its inputs nor takes sparse ones."""
    values = {name: value.toarray() if scipy.sparse.issparse(value) else value for name, value in feeds.items()}
    return {port.name: np.asarray(values[port.name], port.dtype, order="C") for port in source.inputs}
