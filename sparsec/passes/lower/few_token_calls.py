"""The kernel and the arguments of a layer in a few-token format, be that its only format or a second copy."""

from collections.abc import Sequence
from typing import TypeAlias

from tvm import relax, tirx

from sparsec import ir
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.hardware import Cpu
from sparsec.ops import Linear
from sparsec.schedules.cpu.few_tokens.layer import named_arrays, row_layer
from sparsec.schedules.cpu.few_tokens.switch import RowStage, switch_kernel

Call: TypeAlias = tuple[tirx.PrimFunc, list[relax.Expr | int]]

ANY_TOKENS = range(1, 1 << 62)


def row_call(layer: Linear, format: RowFormat, tokens: range, cpu: Cpu) -> Call:
    """The arguments are those between the layer's tensors and the token count."""
    arrays = named_arrays(format, format.pack(layer.weight), layer.stored)
    kernel, constants = row_layer(format, arrays, layer.weight.shape, layer.epilogue, cpu, tokens)
    return kernel, [*map(ir.constant, constants), len(arrays["cuts"]) - 1]


def with_second_copies(
    call: Call, parts: Sequence[tuple[Linear, Sequence[relax.Expr]]], tokens: relax.Expr, x: relax.Expr, cpu: Cpu
) -> Call:
    """Wrap a panel kernel's call, so that few tokens take the layer's second copy if it has one.

    The parts are the layer and its operands, and then those of the side layer that gives it its first operand.
    """
    copies = [layer.second_copy for layer, _ in parts if layer.second_copy]
    if len(copies) < len(parts):
        return call
    most = min(copy.most_tokens for copy in copies)
    stages, arguments = [], [*call[1], tokens, x]
    for (layer, operands), copy in zip(parts, copies, strict=True):
        assert isinstance(copy.format, RowFormat)
        kernel, own = row_call(layer, copy.format, range(1, most + 1), cpu)
        stages.append(RowStage(kernel, len(operands), len(own)))
        arguments += [*operands, *own]
    return switch_kernel(call[0], stages, parts[0][0].weight.shape, most, cpu), arguments
