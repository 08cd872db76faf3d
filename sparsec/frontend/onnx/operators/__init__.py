"""One file per family of ONNX operators. `registry` finds them."""
