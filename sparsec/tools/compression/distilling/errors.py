"""How far a student's inner states are from the original's. Each error is relative to the state's variance."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparsec.tools.compression.network import Network

Values = Mapping[str, Tensor]


def states_of(network: Network) -> dict[str, int]:
    """The layers' inputs that follow a residual sum, each with the axis of its features."""
    sites, varying, summed = {site.output for site in network.sites}, set[str](), set[str]()
    for node in network.source.nodes:
        carried = [name for name in node.input if name in varying]
        if node.output[0] in sites or (carried and node.op_type not in ("Shape", "Size")):
            varying.update(node.output)
        is_sum = node.op_type == "Add" and len(set(carried)) == 2
        if (
            node.output[0] not in sites
            and node.op_type not in ("MatMul", "Shape")
            and (is_sum or not summed.isdisjoint(node.input))
        ):
            summed.update(node.output)
    weights = (site.weight for site in network.sites)
    return {weight.activation: weight.feature_axis for weight in weights if weight.activation in summed}


def plain_errors(ours: Values, theirs: Values, names: Sequence[str], mask: Tensor | None) -> list[Tensor]:
    """One, in which every token counts alike."""
    errors = []
    for name in names:
        a, b = ours[name].float(), theirs[name].float()
        if mask is not None and a.shape[:2] == mask.shape and not mask.all():
            a, b = a[mask], b[mask]
        errors.append(torch.nn.functional.mse_loss(a, b) / (b.var(correction=0) + 1e-12))
    return [torch.stack(errors).mean()]


def telling_errors(
    ours: Values, theirs: Values, axes: Mapping[str, int], logits: Tensor, direction: Tensor
) -> list[Tensor]:
    """First one in which a token counts as it moves the logits, then each state's error in the direction that does.

    A class tells little about a whole example, and most of a state does not bear on it. These learn from each token.
    """
    gradients = torch.autograd.grad(
        logits, [ours[name] for name in axes], direction, retain_graph=True, materialize_grads=True
    )
    weighted, projected = [], []
    for (name, axis), gradient in zip(axes.items(), gradients, strict=True):
        gradient, aim = gradient.float(), theirs[name].float()
        error, emphasis = ours[name].float() - aim, gradient.square().sum(axis).sqrt() + 1e-15
        scale = emphasis.sum() * (aim.var(correction=0) + 1e-12)
        weighted.append((emphasis * error.square().mean(axis)).sum() / scale)
        projected.append(((gradient * error).sum(axis).square() / emphasis).sum() / scale)
    return [torch.stack(weighted).mean(), *projected]
