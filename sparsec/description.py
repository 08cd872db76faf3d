"""What a module says of itself: its ports, its layer table, and whether it is a decoder or skips padding."""

from dataclasses import replace
from typing import TYPE_CHECKING

from sparsec import backend
from sparsec.errors import ModelError
from sparsec.frontend.onnx import source as onnx_file
from sparsec.frontend.onnx.context import stated_limit
from sparsec.frontend.onnx.dropped import dropped_products
from sparsec.frontend.onnx.programs import General
from sparsec.passes.decoders.limit import context_limit
from sparsec.passes.lower.padding import padding_of
from sparsec.passes.manager import blaming
from sparsec.plan import Origin
from sparsec.runtime.decoder import find_decoder
from sparsec.runtime.manifest import Decoder, Layer, Padding, Port

if TYPE_CHECKING:
    from sparsec.compiler import Plan


def signature_of(planned: "Plan", general: General) -> backend.Signature:
    source, (inputs, outputs) = planned.source, backend.ports_of(planned.ir_module["main"])
    fed: list[Port] = []
    for program in general.programs:
        taken, given = backend.ports_of(program["main"])
        fed, outputs = taken[len(inputs) :], list(map(_covering, outputs, given))
    inputs = [_named(port, declared) for port, declared in zip(inputs, source.inputs, strict=True)]
    inputs = [replace(port, sparse=port.name in planned.options.sparse_inputs) for port in inputs]
    outputs = [_named(port, declared) for port, declared in zip(outputs, source.outputs, strict=True)]
    return backend.Signature(inputs, outputs, fed, general.defaults, general.refusals, source.metadata)


def decoder_of(planned: "Plan", signature: backend.Signature) -> Decoder | None:
    try:
        decoder = find_decoder(signature.inputs, signature.outputs)
    except ModelError:
        return None
    stated = stated_limit(planned.source, signature.outputs[decoder.logits].shape[-1])
    return replace(
        decoder, limit=min(filter(None, [stated, context_limit(planned.ir_module, decoder.tokens)]), default=None)
    )


def padding(planned: "Plan") -> Padding | None:
    with blaming("looking for padding"):
        found = padding_of(planned.ir_module, planned.options.skip_padding)
    if found and found.skipped and not planned.target.keep_tokens:
        return Padding(
            False, "a GPU skips it only with skip_padding=True (--skip-padding), as the host must wait for it"
        )
    return found


def layer_table(planned: "Plan") -> list[Layer]:
    """Every product with a constant weight, in the file's order, whether or not it has a kernel of its own."""
    rows: list[tuple[Origin, str, tuple[str, ...], int, str]]
    rows = [(layer.origin, layer.format, layer.fused, layer.bytes, layer.reason) for layer in planned.layers]
    rows += [(origin, "dense", (), size, reason) for origin, size, reason in planned.findings.plain]
    dropped = dropped_products(planned.source, {origin.position for origin, *_ in rows})
    rows += [(origin, "dense", (), 0, reason) for origin, reason in dropped]
    return [
        Layer(
            origin.name,
            origin.operator,
            tuple(map(int, origin.shape)),
            float(origin.sparsity),
            format,
            fused,
            int(size),
            reason,
        )
        for origin, format, fused, size, reason in sorted(rows, key=lambda row: row[0].position)
    ]


def _covering(port: Port, other: Port) -> Port:
    """An output as either of two programs gives it."""
    if len(port.shape) != len(other.shape):
        return replace(port, shape=[None] * max(len(port.shape), len(other.shape)))
    pairs = zip(port.shape, other.shape, strict=True)
    return replace(port, shape=[None if isinstance(size, int) and size != second else size for size, second in pairs])


def _named(port: Port, declared: onnx_file.Port) -> Port:
    """The file's names for the port and its dynamic sizes, and the compiled model's fixed sizes."""
    names = declared.shape if declared.shape is not None and len(declared.shape) == len(port.shape) else port.shape
    shape = [size if isinstance(size, int) else name for size, name in zip(port.shape, names, strict=True)]
    return replace(port, name=declared.name, shape=shape)
