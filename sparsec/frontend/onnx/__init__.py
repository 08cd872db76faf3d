"""Read, check and normalise an ONNX file, and import it into Relax."""
