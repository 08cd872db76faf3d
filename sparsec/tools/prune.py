"""Set the least important weights of an ONNX model to zero."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.errors import InputError, OptionError, SparsecWarning
from sparsec.frontend.models import Model, open_model
from sparsec.frontend.onnx.read import read_model
from sparsec.frontend.onnx.source import Source
from sparsec.tools.output import check_output, drafting
from sparsec.tools.pruning.effects import Drift, input_strengths, measure_drift, split_batch
from sparsec.tools.pruning.patterns import Rule, choose_zeros, parse_rule
from sparsec.tools.pruning.refit import Target, refit_layers, within_memory
from sparsec.tools.pruning.sites import find_sites
from sparsec.tools.pruning.weights import Weight, find_weights, reasons_to_skip
from sparsec.tools.pruning.writing import data_file, data_files_of, write_model
from sparsec.verify.reference import Feeds, Unavailable

_RETRAIN_FROM_SPARSITY = 0.5
_STARVED = 0.1  # of the share of weights that the whole model keeps
_RETRAIN_FROM_ERROR = 0.1


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    weights: int
    sparsity: float  # afterwards
    skipped: str | None  # why it was left alone


@dataclass(frozen=True)
class Pruning:
    output: str
    file_bytes: int
    sparsity: float  # over all layers, pruned or not
    layers: tuple[PrunedLayer, ...]
    drift: tuple[Drift, ...]  # empty when the outputs were not compared
    advice: tuple[str, ...]


def prune(
    model: Model,
    output: str | os.PathLike[str],
    *,
    sparsity: float | None = None,
    pattern: str = "unstructured",
    global_ranking: bool = False,
    calibration: Mapping[str, Any] | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    sparse_initializers: bool = False,
    compare: bool = True,
    inputs: Mapping[str, Any] | None = None,
    refit: bool = False,
) -> Pruning:
    """Write a pruned copy of `model` to `output`.

    `pattern` is "unstructured", "rows" (equally many zeros in each), "channels", a block of outputs by inputs such as
    "4x1", or N:M such as "2:4". With `calibration` inputs, a weight counts by its magnitude times that of the feature
    that it multiplies. `include` and `exclude` are globs over the names of layers and of their weights. Without
    `include`, embeddings, depthwise convolutions and the first and last layers are left alone. A PyTorch module is
    exported on `inputs`, or else on `calibration`. With `refit`, the weights that stay are changed so that each layer
    gives the original's outputs on the calibration inputs as nearly as it can.
    """
    rule = parse_rule(pattern, sparsity, global_ranking)
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"output must be a file's name; got {output!r:.80}")
    if refit and calibration is None:
        raise OptionError("refit needs calibration inputs to fit to")
    path = Path(output)
    check_output(path, model)
    source, _ = open_model(model, calibration if inputs is None else inputs)
    data_files = data_files_of(source)
    for file in (path, data_file(path)):
        check_output(file, source.original, *data_files)
    weights = prunable_weights(source)
    skipped = reasons_to_skip(weights, _listed(include), _listed(exclude))
    chosen = [weight for weight, reason in zip(weights, skipped, strict=True) if not reason]
    if not chosen:
        hint = "" if include else "; --include '*' prunes those too"
        raise OptionError(f"no layer is left to prune ({', '.join(dict.fromkeys(map(str, skipped)))}){hint}")

    batches = [] if calibration is None else split_batch(source, calibration)
    strengths = input_strengths(source, chosen, batches) if batches else {}
    pruned, layers = prune_layers(source, dict(zip(weights, skipped, strict=True)), rule, strengths)
    _warn_of_starved(layers, rule)
    if refit:
        pruned, layers = _refitted(source, dict(zip(weights, layers, strict=True)), pruned, rule, batches)
    drift: tuple[Drift, ...] = ()
    with drafting(path) as draft:
        progress.report("writing")
        write_model(source, draft, pruned, {weight.view.tensor for weight in chosen} if sparse_initializers else ())
        del pruned
        size = sum(file.stat().st_size for file in draft.parent.iterdir())
        if compare:
            progress.report("comparing the outputs")
            try:
                drift = tuple(measure_drift(source, read_model(draft), batches[0] if batches else None))
            except (Unavailable, InputError) as reason:
                warnings.warn(f"the outputs were not compared: {reason}", SparsecWarning, stacklevel=2)
    overall = sum(layer.sparsity * layer.weights for layer in layers) / sum(layer.weights for layer in layers)
    return Pruning(str(path), size, overall, layers, drift, _advise(rule, drift, bool(batches)))


def prunable_weights(source: Source) -> list[Weight]:
    if weights := find_weights(source):
        return weights
    raise OptionError(f"{source.label} has no floating-point layer to prune; if it is quantised, prune it first")


def _listed(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def prune_layers(
    source: Source, skipped: Mapping[Weight, str | None], rule: Rule, strengths: Mapping[Weight, np.ndarray]
) -> tuple[dict[str, np.ndarray], tuple[PrunedLayer, ...]]:
    """The new tensors by name, and what became of each layer."""
    chosen = [weight for weight, reason in skipped.items() if not reason]
    tensors: dict[str, np.ndarray] = {}
    layers: dict[Weight, PrunedLayer] = {}
    for together in [chosen] if rule.across_layers else [[weight] for weight in chosen]:
        progress.report("pruning", len(tensors), len(chosen))
        scores = [_scores(weight.matrix(source), weight.groups, strengths.get(weight)) for weight in together]
        for weight, goes in zip(together, choose_zeros(scores, rule), strict=True):
            tensors[weight.view.tensor] = weight.zeroed(source, goes)
            zeros = np.count_nonzero(goes | (weight.matrix(source) == 0))
            layers[weight] = PrunedLayer(weight.name, goes.size, float(zeros / goes.size), None)
    for weight, reason in skipped.items():
        if reason:
            matrix = weight.matrix(source)
            layers[weight] = PrunedLayer(weight.name, matrix.size, float(np.mean(matrix == 0)), reason)
    return tensors, tuple(layers[weight] for weight in skipped)


def _refitted(
    source: Source,
    layers: Mapping[Weight, PrunedLayer],
    pruned: Mapping[str, np.ndarray],
    rule: Rule,
    batches: Sequence[Feeds],
) -> tuple[dict[str, np.ndarray], tuple[PrunedLayer, ...]]:
    """A global ranking has settled each layer's share of zeros, and refitting settles where they are."""
    sites = find_sites(source, [weight for weight, layer in layers.items() if not layer.skipped])
    fitted = {site.weight.view.tensor for site in sites}
    if unfitted := [x.name for weight, x in layers.items() if not x.skipped and weight.view.tensor not in fitted]:
        message = f"{unfitted[0]!r} and any like it were pruned but not refitted, as they are shared, masked or stacked"
        warnings.warn(message, SparsecWarning, stacklevel=3)
    shares = {site: layers[site.weight].sparsity if rule.across_layers else rule.sparsity for site in sites}
    targets = {site: Target(replace(rule, sparsity=share, across_layers=False)) for site, share in shares.items()}
    tensors = {
        **pruned,
        **(refit_layers(source, targets, within_memory(source, sites, batches)).tensors if sites else {}),
    }
    after = replace(source, constants={**source.constants, **tensors})
    return tensors, tuple(
        replace(x, sparsity=float(np.mean(weight.matrix(after) == 0))) for weight, x in layers.items()
    )


def _scores(matrix: np.ndarray, groups: int, strengths: np.ndarray | None) -> np.ndarray:
    scores = np.abs(matrix)
    if strengths is not None:
        channels = len(strengths) // groups
        taps = scores.reshape(groups, len(scores) // groups, -1, channels)
        scores = (taps * strengths.reshape(groups, 1, 1, channels)).reshape(matrix.shape)
    scores[np.isnan(scores)] = np.inf  # a broken weight must go on showing in the outputs
    return scores


def _warn_of_starved(layers: Sequence[PrunedLayer], rule: Rule) -> None:
    starved = [x for x in layers if not x.skipped and 1 - x.sparsity <= _STARVED * (1 - rule.sparsity)]
    if rule.across_layers and starved:
        worst = max(starved, key=lambda layer: layer.sparsity)
        message = (
            f"the global ranking left {len(starved)} layer{'s' * (len(starved) > 1)} nearly empty, {worst.name!r} at "
            f"{worst.sparsity:.2%} zeros, as their weights are small beside the others'. Exclude them, or prune "
            "without --global"
        )
        warnings.warn(message, SparsecWarning, stacklevel=3)


def _advise(rule: Rule, drift: Sequence[Drift], calibrated: bool) -> tuple[str, ...]:
    advice = []
    if rule.sparsity >= _RETRAIN_FROM_SPARSITY or any(item.relative_error > _RETRAIN_FROM_ERROR for item in drift):
        advice.append(
            f"Removing {rule.sparsity:.0%} of the weights at once usually costs accuracy, and high sparsity needs "
            "retraining. This file shows the speed that you can get; `sparsec compress` keeps the accuracy."
        )
    if drift and not calibrated:
        advice.append(
            "The outputs were compared on generated inputs. Real ones, given with --calibration, make a fairer "
            "comparison and a better choice of weights."
        )
    return tuple(advice)
