"""Compile pruned ONNX models into small, fast modules."""
