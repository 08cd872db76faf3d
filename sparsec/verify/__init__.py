"""Compare a compiled module with onnxruntime."""

from sparsec.verify.check import Report, verify
from sparsec.verify.inputs import generate_inputs

__all__ = ["Report", "generate_inputs", "verify"]
