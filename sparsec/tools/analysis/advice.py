"""Say in plain words what holds a model back, and what to do next. Each rule gives one remark, or none."""

import math
from collections.abc import Callable, Iterable, Sequence

from sparsec.tools import words
from sparsec.tools.analysis.commands import Commands
from sparsec.tools.analysis.records import Analysis, LayerAnalysis

_UNPRUNED = 0.1  # below this share of zeros
_FASTER = 1.1
_PAYS_FROM = 0.6  # unstructured zeros
_NOTABLE = 0.3  # a share of the time or of the weights
_UNEVEN = 8  # the longest row over the mean
_FEW_TOKENS = 8
_NAMES_GIVEN = 3


def advise(analysis: Analysis, commands: Commands) -> tuple[str, ...]:
    if not analysis.layers:
        return (
            "The model has no product with a constant weight that can be stored sparsely. "
            "That takes a single matrix or filter bank, in float32 or narrower.",
        )
    return tuple(filter(None, (rule(analysis, commands) for rule in _RULES)))


def _tiny_weights(analysis: Analysis, commands: Commands) -> str | None:
    tiny = _mean(analysis.layers, lambda layer: layer.nearly_zero)
    if tiny < _NOTABLE or not _can_prune(analysis.layers, commands):
        return None
    return (
        f"{tiny:.0%} of the weights are tiny but not zero, and only exact zeros can be skipped. This happens when "
        f"training goes on after the pruning mask is removed. "
        f"{commands.prune(min(analysis.sparsity + tiny, 0.99))} sets them to zero, and shows how far the outputs move."
    )


def _not_pruned(analysis: Analysis, commands: Commands) -> str | None:
    if _is_pruned(analysis):
        return None
    cure = _elsewhere(analysis.layers)
    if _can_prune(analysis.layers, commands):
        cure = f"{commands.prune(0.9)} makes it sparse"
        if not analysis.what_if:
            cure += f", and {commands.run('analyze', '--what-if', '0.9')} predicts what that would give"
    outlook = "it will run about as fast as in a dense runtime"
    if analysis.predicted_speedup >= _FASTER:
        outlook = f"it will run only about {analysis.predicted_speedup:.1f}x as fast as in a dense runtime"
    return f"The model is not pruned: {words.zeros(analysis.sparsity)} of its weights are zeros, so {outlook}. {cure}."


def _too_few_zeros(analysis: Analysis, commands: Commands) -> str | None:
    light = [x for x in analysis.layers if x.pattern == "unstructured" and x.sparsity < _PAYS_FROM]
    if not _is_pruned(analysis) or _share(analysis, light) < _NOTABLE:
        return None
    cure = _elsewhere(light)
    if _can_prune(light, commands):
        questions = commands.run("analyze", "--what-if", "0.8", "--what-if", "4x4@0.5")
        cure = f"Prune further, or in blocks: {questions} compares the two"
    return (
        f"{words.count(len(light), 'layer')} with only {words.zeros(_mean(light, lambda x: x.sparsity))} zeros take"
        f"{'s' * (len(light) == 1)} {_share(analysis, light):.0%} of the time. Scattered zeros pay from about "
        f"{_PAYS_FROM:.0%}. {cure}."
    )


def _dense_layers(analysis: Analysis, commands: Commands) -> str | None:
    dense = sorted((x for x in analysis.layers if x.pattern == "dense"), key=lambda layer: -layer.seconds)
    if not _is_pruned(analysis) or _share(analysis, dense) < _NOTABLE / 2:
        return None
    alone = _share(analysis, dense[:1]) >= 0.75 * _share(analysis, dense)
    if alone:
        subject = f"One dense layer, {dense[0].name}, is {_share(analysis, dense[:1]):.0%} of the time left."
    else:
        subject = (
            f"{len(dense)} dense layers are {_share(analysis, dense):.0%} of the time left, {dense[0].name} the most."
        )
    if not (names := [x.name for x in dense if x.name in commands.prunable][: 1 if alone else _NAMES_GIVEN]):
        return f"{subject} {_elsewhere(dense)}."
    command = commands.prune(min(max(analysis.sparsity, 0.8), 0.95), only=names)
    return f"{subject} If accuracy allows, {command} prunes what it names, and leaves every other layer as it is."


def _other_operators(analysis: Analysis, commands: Commands) -> str | None:
    share = analysis.other_seconds / (analysis.seconds or math.inf)
    if not _is_pruned(analysis) or share < _NOTABLE:
        return None
    return (
        f"Operators with no weights, such as attention, are {share:.0%} of the time left. No pruning can bring the "
        f"speed-up above {words.times(analysis.dense_seconds / analysis.other_seconds)}."
    )


def _slower_format(analysis: Analysis, commands: Commands) -> str | None:
    asked = [layer for layer in analysis.layers if "was asked for" in layer.reason]
    lost = sum(x.seconds - min((c.seconds for c in x.formats if c.seconds), default=x.seconds) for x in asked)
    if lost <= 0.1 * analysis.seconds:
        return None
    return f"The formats that you asked for lose {lost / analysis.seconds:.0%} of the time to the automatic choice."


def _few_tokens(analysis: Analysis, commands: Commands) -> str | None:
    few = [layer for layer in analysis.layers if layer.tokens < _FEW_TOKENS]
    if not _is_pruned(analysis) or _share(analysis, few) < 0.5:
        return None
    narrower = "" if _is_quantised(analysis.layers) else f", and so does {commands.run('compile', '--weights', 'fp16')}"
    return (
        "With so few rows in a call, the time goes on reading the weights, so the gain follows the compression and "
        f"not the FLOPs. Larger batches help{narrower}."
    )


def _uneven_rows(analysis: Analysis, commands: Commands) -> str | None:
    uneven = [layer for layer in analysis.layers if layer.row_imbalance > _UNEVEN and layer.pattern == "unstructured"]
    if _share(analysis, uneven) < _NOTABLE:
        return None
    worst = max(uneven, key=lambda layer: layer.row_imbalance)
    evenly = commands.prune(min(analysis.sparsity, 0.99), "--pattern", "rows")
    cure = f"{evenly} prunes evenly, when given the dense model" if _can_prune(uneven, commands) else _elsewhere(uneven)
    return (
        f"Rows are uneven: the longest of {worst.name} has {worst.row_imbalance:.0f} times the mean number of "
        f"non-zeros. That costs padding, and is harder to share among many threads. {cure}."
    )


def _outlook(analysis: Analysis, commands: Commands) -> str | None:
    if not _is_pruned(analysis):
        return None
    if analysis.predicted_speedup < _FASTER:
        return "As it is, the model will run about as fast as in a dense runtime."
    return (
        f"Expect about {analysis.predicted_speedup:.1f}x the speed of a dense runtime. {commands.run('benchmark')} "
        f"measures it, and {commands.run('profile')} shows where the time goes."
    )


def _is_pruned(analysis: Analysis) -> bool:
    return analysis.sparsity >= _UNPRUNED or analysis.theoretical_speedup > 1 + _UNPRUNED


def _can_prune(layers: Sequence[LayerAnalysis], commands: Commands) -> bool:
    return _mean(layers, lambda layer: layer.name in commands.prunable) >= _NOTABLE


def _elsewhere(layers: Sequence[LayerAnalysis]) -> str:
    """The way out for weights that `prune` cannot reach."""
    if _is_quantised(layers):
        return "Prune the floating-point model, and then quantise it again"
    return "Such weights are fixed or computed in the file, so they can only be pruned before it is exported"


def _is_quantised(layers: Sequence[LayerAnalysis]) -> bool:
    return _mean(layers, lambda layer: "int" in layer.dtype) > 0.5


def _share(analysis: Analysis, layers: Iterable[LayerAnalysis]) -> float:
    return sum(layer.seconds for layer in layers) / (analysis.seconds or math.inf)


def _mean(layers: Iterable[LayerAnalysis], figure: Callable[[LayerAnalysis], float]) -> float:
    """Over the weights."""
    sized = [(math.prod(layer.shape), figure(layer)) for layer in layers]
    return sum(size * value for size, value in sized) / max(sum(size for size, _ in sized), 1)


_RULES = (
    _tiny_weights,
    _not_pruned,
    _too_few_zeros,
    _dense_layers,
    _other_operators,
    _slower_format,
    _few_tokens,
    _uneven_rows,
    _outlook,
)
