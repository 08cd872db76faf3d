"""Turn a plan into the figures of an analysis."""

import math
from collections.abc import Mapping

from sparsec.compiler import Plan
from sparsec.plan import Candidate, LayerPlan
from sparsec.tools.analysis.pictures import nearly_zero, picture_of
from sparsec.tools.analysis.records import Analysis, FormatCost, LayerAnalysis
from sparsec.tools.analysis.work import LayerWork, count_work

_VALUE_BYTES = {"fp16": 2, "bf16": 2, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1, "int4": 0.5, "uint4": 0.5}
_NOTABLE_ZEROS = 0.1
_STREAMED_BYTES_PER_SECOND = 1.5e10


def describe(plan: Plan, shapes: Mapping[str, tuple[int, ...]]) -> Analysis:
    work = count_work(plan, shapes)
    layers = tuple(_layer(plan, layer, work.layers[layer.origin.position, layer.origin.name]) for layer in plan.layers)
    weights = sum(math.prod(layer.shape) for layer in layers)
    nonzeros = sum(math.prod(layer.shape) * (1 - layer.sparsity) for layer in layers)
    dense_flops = work.other_flops + sum(layer.dense_flops for layer in layers)
    sparse_flops = work.other_flops + sum(layer.sparse_flops for layer in layers)
    dense_bytes, stored_bytes = sum(layer.dense_bytes for layer in layers), sum(layer.bytes for layer in layers)
    seconds = work.other_seconds + sum(layer.seconds for layer in layers)
    dense_seconds = work.other_seconds + sum(layer.dense_seconds for layer in layers)
    return Analysis(
        model=plan.source.label,
        arch=plan.device.arch,
        input_shapes=shapes,
        sparsity=1 - nonzeros / weights if weights else 0.0,
        dense_flops=dense_flops,
        sparse_flops=sparse_flops,
        theoretical_speedup=ratio(dense_flops, sparse_flops),
        dense_bytes=dense_bytes,
        bytes=stored_bytes,
        theoretical_compression=ratio(weights, nonzeros),
        effective_compression=ratio(dense_bytes, stored_bytes),
        seconds=seconds,
        other_seconds=work.other_seconds,
        dense_seconds=dense_seconds,
        predicted_speedup=ratio(dense_seconds, seconds),
        layers=layers,
    )


def ratio(whole: float, part: float) -> float:
    return whole / part if part else math.inf if whole else 1.0


def _layer(plan: Plan, layer: LayerPlan, work: LayerWork) -> LayerAnalysis:
    origin, weight = layer.origin, work.weight
    tokens = work.tokens or layer.tokens
    file_value_bytes = _VALUE_BYTES.get(origin.dtype, 4)
    value_bytes = layer.pattern.nonzeros * min(file_value_bytes, _VALUE_BYTES.get(plan.options.weights or "", 4))

    epilogue = tokens * work.step_seconds

    def cost(candidate: Candidate) -> FormatCost:
        if candidate.refusal:
            return FormatCost(candidate.format, None, None, None, candidate.refusal)
        size = int(candidate.bytes)
        seconds = work.calls * (_seconds(candidate, layer, tokens) + (0 if candidate.measured else epilogue))
        return FormatCost(candidate.format, size, max(size - int(value_bytes), 0), seconds, None)

    formats = tuple(map(cost, layer.candidates))
    seconds = {cost.format: cost.seconds for cost in formats if cost.seconds is not None}
    dense = next((seconds[each.format] for each in layer.candidates if each.dense and each.format in seconds), None)
    compiled_size = layer.pattern.rows * layer.pattern.columns  # less than the file's, if dead channels were removed
    dense_flops = 2 * weight.size * tokens * work.calls
    picture, lengths = picture_of(weight)
    longest = int(lengths.max(initial=0))
    return LayerAnalysis(
        name=origin.name,
        operator=origin.operator,
        shape=tuple(map(int, origin.shape)),
        dtype=origin.dtype,
        sparsity=float(origin.sparsity),
        nearly_zero=nearly_zero(weight),
        pattern=_kind(layer),
        longest_row=longest,
        row_imbalance=ratio(longest * len(lengths), weight.nonzeros),
        thread_imbalance=layer.imbalance,
        format=layer.format,
        runner_up=next((name for name in seconds if name != layer.format), None),
        reason=layer.reason,
        fused=layer.fused,
        formats=formats,
        bytes=int(layer.bytes),
        index_bytes=max(int(layer.bytes - value_bytes), 0),
        dense_bytes=int(weight.size * file_value_bytes),
        tokens=tokens,
        dense_flops=dense_flops,
        sparse_flops=2 * weight.nonzeros * tokens * work.calls,
        activation_bytes=4 * tokens * work.calls * sum(origin.shape[:2]),
        seconds=seconds.get(layer.format, 0.0),
        dense_seconds=(
            dense * weight.size / compiled_size if dense and compiled_size else dense_flops / plan.target.rates.flops
        ),
        picture=picture,
    )


def _kind(layer: LayerPlan) -> str:
    """A weight whose zeros all went with its dead channels is compiled as a smaller dense one."""
    vanished = layer.pattern.kind == "dense" and layer.origin.sparsity - layer.pattern.sparsity > _NOTABLE_ZEROS
    return "channel" if vanished else layer.pattern.kind


def _seconds(candidate: Candidate, layer: LayerPlan, tokens: int) -> float:
    """A dynamic layer may get fewer tokens than it was planned for, but its weights must still be read."""
    scaled = candidate.seconds * tokens / max(layer.tokens, 1)
    return float(max(scaled, min(candidate.seconds, candidate.bytes / _STREAMED_BYTES_PER_SECOND)))
