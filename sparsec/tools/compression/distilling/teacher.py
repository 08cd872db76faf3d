"""The original, in PyTorch: it tells how much each layer matters, and trains a pruned network to answer like it."""

import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sparsec import progress
from sparsec.tools.compression.agreement import Output, mask_of
from sparsec.tools.compression.data import Data, Example
from sparsec.tools.compression.distilling.gradients import Gradients, sensitivity_from
from sparsec.tools.compression.distilling.program import Program, Untrainable
from sparsec.tools.compression.distilling.student import Student
from sparsec.tools.compression.distilling.variety import Variety
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.survey import Sensitivity
from sparsec.tools.pruning.walk import Check, Piece
from sparsec.verify.reference import Feeds

_STEP_SIZE = 384  # tokens, or their like
_MOST_STEPS, _MOST_EPOCHS = 4000, 40  # in one round
_RATE, _MOST_RATE = 0.025, 0.008  # beside a weight's RMS; the first is multiplied by the relative error of the states
_WARMING = 0.08
# The weight of the outputs in the loss, beside that of the inner states. A class's gradient is mostly noise.
_OUTPUTS, _CLASSES = 0.3, 0.05
_CLASSES_RATE = 0.2  # of the usual rate, for the same reason
_TOO_HOT, _COOLING, _PATIENCE = 1.15, 0.6, 6  # the states' error over its first value; a factor of the rate; steps
_COLDEST = 0.02
_CHECKED_SIZE = 3000


class Teacher:
    """Raises `Untrainable` unless PyTorch gives onnxruntime's answers."""

    def __init__(self, dense: Network, outputs: Sequence[Output], data: Data, held_out: Sequence[Feeds]) -> None:
        self._outputs, self._example, self._boldness = outputs, held_out[0], 1.0
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._halves = (
            torch.cuda.is_bf16_supported() if self.device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
        )
        self._variety, self._epoch = Variety(dense.source, data, _STEP_SIZE), sum(each.size for each in data.examples)
        self._batches = self._variety.batches()
        sizes = np.cumsum([Example(feeds).size for feeds in held_out])
        self._held_out = held_out[: int(np.searchsorted(sizes, _CHECKED_SIZE)) + 1]
        self._states = _states_of(dense)
        self._names = [*(output.name for output in outputs), *self._states]
        if any(dense.source.constants[site.weight.view.tensor].dtype != np.float32 for site in dense.sites):
            raise Untrainable("its weights are not fp32")
        self._program = Program(dense, self._names, self._example, self.device)
        if any(site.weight.view.tensor not in self._program.constants for site in dense.sites):
            raise Untrainable("some of its layers are computed, or lead to no output that is compared")
        try:
            with torch.no_grad():
                answers = self._program.run(self._example)
        except (RuntimeError, TypeError, KeyError, IndexError, ValueError) as error:
            raise Untrainable(f"PyTorch cannot run one of its operators ({error!s:.200})") from error
        for name, value in (
            Piece(dense.source, self._example, [each.name for each in outputs]).run(self._example).items()
        ):
            ours = answers[name].cpu().numpy()
            if ours.shape != value.shape or not np.linalg.norm(ours - value) <= 0.01 * np.linalg.norm(value):
                raise Untrainable(f"PyTorch's {name!r} differs from onnxruntime's")

    def sensitivity(self, network: Network, batches: Sequence[Feeds], check: Check) -> Sensitivity:
        """The gradient of a random direction of the outputs has, on average, the curvature of the divergence."""
        gradients = {site: Gradients() for site in network.sites}
        wanted = [*(each.name for each in self._outputs), *(site.output for site in gradients)]
        program, count = Program(network, wanted, self._example, self.device), 0
        generator = torch.Generator(self.device).manual_seed(0)
        for site in gradients:
            program.constants[site.weight.view.tensor].requires_grad_()
        for done, feeds in enumerate(batches):
            progress.report("weighing the layers", done, len(batches))
            check()
            with self._arithmetic():
                values = program.run(feeds)
            points, results = self._points(values, feeds), [values[site.output] for site in gradients]
            count += len(points[0]) * len(points)
            directions = [
                torch.empty_like(x).normal_(0, (len(points[0]) / len(x)) ** 0.5, generator=generator) for x in points
            ]
            found = torch.autograd.grad(points, results, directions, materialize_grads=True)
            for (site, own), result, gradient in zip(gradients.items(), results, found, strict=True):
                on_the_left = network.node_of(site).input[0] != site.weight.activation
                axis = 1 if site.window else -2 if on_the_left and result.ndim > 1 else -1
                pair = (
                    x.detach().float().nan_to_num(0, 0, 0).movedim(axis, -1).reshape(-1, x.shape[axis])
                    for x in (result, gradient)
                )
                own.add(next(pair), next(pair), len(next(iter(feeds.values()))))
        return sensitivity_from(gradients, count)

    def distilled(self, network: Network, seconds: float) -> Network:
        """Ends within the time. Gives the network back as it was if that is nearer to the original."""
        end, student = (
            time.monotonic() + seconds,
            Student(network, Program(network, self._names, self._example, self.device)),
        )
        before, states = self._checked(student)
        checking = time.monotonic() - (end - seconds)
        start, end = time.monotonic(), end - checking
        rate = min(_RATE * math.sqrt(max(states, before)), _MOST_RATE)
        most, seen, took = min(_MOST_STEPS * _STEP_SIZE, _MOST_EPOCHS * self._epoch), 0, 0.0
        classifies = any(each.kind == "classes" for each in self._outputs)
        weight, rate = (_CLASSES, rate * _CLASSES_RATE) if classifies else (_OUTPUTS, rate)
        weights = torch.tensor([weight / (before + 1e-9), 1 / (states + 1e-9)], device=self.device)
        errors: list[float] = []
        while (now := time.monotonic()) + took < end and seen < most:
            done, size = max((now - start) / (end - start), seen / most), 0
            progress.report("distilling", round(100 * done), 100)
            while size < _STEP_SIZE * 0.7:
                feeds, own = next(self._batches)
                losses = self._losses(student, feeds)
                (losses @ weights).backward()
                size += own
            errors.append(losses[1].item())
            warmth = min((done + 0.01) / _WARMING, len(errors) / (3 * _PATIENCE))
            student.step(self._boldness * rate * min(warmth, (1 - done) / (1 - _WARMING)))
            if not len(errors) % _PATIENCE and np.median(errors[-_PATIENCE:]) > _TOO_HOT * max(errors[:_PATIENCE]):
                self._boldness = max(self._boldness * _COOLING, _COLDEST)
            seen, took = seen + size, time.monotonic() - now
        if seen and self._checked(student)[0] < before:
            return student.network()
        self._boldness /= 3 if seen else 1
        return network

    def _checked(self, student: Student) -> list[float]:
        with torch.no_grad():
            return torch.stack([self._losses(student, feeds) for feeds in self._held_out]).mean(0).tolist()

    def _losses(self, student: Student, feeds: Feeds) -> Tensor:
        """The divergence of the outputs, and the relative error of the inner states."""
        mask = self._mask(feeds)
        with self._arithmetic():
            with torch.no_grad():
                theirs = self._program.run(feeds)
            ours = student.run(feeds)
        pairs = zip(self._points(ours, feeds), self._points(theirs, feeds), strict=True)
        divergence = torch.stack([(a - b).square().sum(-1).mean() for a, b in pairs]).mean()
        errors = []
        for name in (name for name in self._names if ours[name].shape == theirs[name].shape):
            a, b = ours[name].float(), theirs[name].float()
            if mask is not None and a.shape[:2] == mask.shape and not mask.all():
                a, b = a[mask], b[mask]
            errors.append(torch.nn.functional.mse_loss(a, b) / (b.var(correction=0) + 1e-12))
        return torch.stack([divergence, torch.stack(errors).mean()])

    def _points(self, values: Mapping[str, Tensor], feeds: Feeds) -> list[Tensor]:
        mask = self._mask(feeds)
        return [each.points(each.rows(values[each.name].float(), mask), torch) for each in self._outputs]

    def _mask(self, feeds: Feeds) -> Tensor | None:
        return None if (mask := mask_of(feeds)) is None else self._program.tensor(mask)

    def _arithmetic(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._halves, cache_enabled=False)


def _states_of(network: Network) -> list[str]:
    """The layers' inputs that follow a residual sum."""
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
    return list(dict.fromkeys(site.weight.activation for site in network.sites if site.weight.activation in summed))
