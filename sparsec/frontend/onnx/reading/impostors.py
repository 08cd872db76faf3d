"""Recognise the files that people pass in place of an ONNX model."""

_CONVERT = "convert it to ONNX first"
_CHECKPOINT = "export the model with torch.onnx.export"

# Offset, signature, what the file is, and the way out.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    (0, b"/annex/objects/", "a git-annex pointer", "fetch the real file with `git annex get`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", f"unpack it, or {_CHECKPOINT}"),
    *((0, bytes([0x80, protocol]), "a pickle, such as a PyTorch checkpoint", _CHECKPOINT) for protocol in range(2, 6)),
    (8, b'{"', "a safetensors checkpoint, which has weights but no graph", _CHECKPOINT),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model", _CONVERT),
    (4, b"TFL3", "a TensorFlow Lite model", _CONVERT),
    (4, b"ORTM", "a model in onnxruntime's own .ort format", "use the .onnx file that it was made from"),
    (0, b"GGUF", "a GGUF model", "export the original model to ONNX"),
    (0, b"\x93NUMPY", "a numpy array", "pass the .onnx file"),
    (0, b"\x1f\x8b", "a gzip archive", "unpack it first"),
    (0, b"\xfd7zXZ", "an xz archive", "unpack it first"),
    (0, b"\x28\xb5\x2f\xfd", "a zstd archive", "unpack it first"),
    (257, b"ustar", "a tar archive", "unpack it first"),
    (0, b"<!DOCTYPE", "a web page", "download the file itself, not the page that shows it"),
    (0, b"<!doctype", "a web page", "download the file itself, not the page that shows it"),
    (0, b"<html", "a web page", "download the file itself, not the page that shows it"),
    (0, b"ir_version:", "ONNX in text form", "convert it with onnx.save(onnx.load(path, format='textproto'), ...)"),
    (0, b"{", "JSON text", "pass the .onnx file"),
)


def identify(data: memoryview) -> str | None:
    """Ask only once the bytes have failed to parse, since a model's own text may look like a signature."""
    for offset, signature, kind, remedy in _SIGNATURES:
        if data[offset : offset + len(signature)] == signature:
            return f"this is {kind}, not an ONNX model; {remedy}"
    return None
