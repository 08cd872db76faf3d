"""Predict what pruning would give, by pruning a copy in memory and planning it."""

from dataclasses import replace

from sparsec.compiler import plan
from sparsec.errors import OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.tools.analysis.describe import describe, ratio
from sparsec.tools.analysis.records import Analysis, WhatIf
from sparsec.tools.prune import prunable_weights, prune_layers
from sparsec.tools.pruning.patterns import Rule, parse_rule
from sparsec.tools.pruning.weights import Weight


def parse_question(question: str) -> tuple[str, Rule]:
    """A sparsity (0.9), an N:M pattern ("2:4"), or a pattern at a sparsity ("4x4@0.9")."""
    pattern, at, amount = question.strip().rpartition("@")
    try:
        sparsity = float(amount.removesuffix("%")) / (100 if amount.endswith("%") else 1)
    except ValueError:
        if at or ":" not in amount:
            raise OptionError(f"cannot read the what-if {question!r}; write 0.9, 2:4 or 4x4@0.9") from None
        return amount, parse_rule(amount, None)
    return pattern or "unstructured", parse_rule(pattern or "unstructured", sparsity)


def answer(pattern: str, rule: Rule, source: Source, weights: list[Weight], options: Options, now: Analysis) -> WhatIf:
    weights = weights or prunable_weights(source)  # which says why there are none
    skipped = {weight: weight.protection for weight in weights}
    tensors, _ = prune_layers(source, dict.fromkeys(weights) if all(skipped.values()) else skipped, rule, {})
    pruned = replace(source, constants={**source.constants, **tensors})
    then = describe(plan(pruned, replace(options, tune=False, dump_ir=None)), now.input_shapes)
    return WhatIf(pattern, rule.sparsity, then.seconds, ratio(now.dense_seconds, then.seconds), then.bytes)
