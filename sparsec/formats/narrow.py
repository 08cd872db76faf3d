"""Values stored in fewer than 32 bits. Any format can hold them, and its kernel widens them to fp32 as it reads."""

import ml_dtypes
import numpy as np

VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


def narrowed(values: np.ndarray, stored: str) -> np.ndarray:
    """A format's fp32 values as they are stored. bfloat16 travels as uint16, and int8 must be whole numbers."""
    if stored == "bfloat16":
        return values.astype(ml_dtypes.bfloat16).view(np.uint16)
    return values.astype(stored, copy=False)


def widened(values: np.ndarray) -> np.ndarray:
    return (values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values).astype(np.float32, copy=False)
