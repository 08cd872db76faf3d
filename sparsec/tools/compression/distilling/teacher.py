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
from sparsec.tools.compression.distilling.errors import plain_errors, states_of, telling_errors
from sparsec.tools.compression.distilling.gradients import Gradients, sensitivity_from
from sparsec.tools.compression.distilling.program import Program, Untrainable
from sparsec.tools.compression.distilling.student import Student
from sparsec.tools.compression.distilling.variety import Variety
from sparsec.tools.compression.memory import keep_few_kernels, release, releasing
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.survey import Sensitivity
from sparsec.tools.pruning.sites import Site
from sparsec.tools.pruning.walk import Check, Piece
from sparsec.verify.reference import Feeds

_STEP_SIZE = 384  # tokens, or their like
_MOST_STEPS, _MOST_EPOCHS = 4000, 40  # in one round
_RATE, _MOST_RATE = 0.025, 0.008  # beside a weight's RMS; the first is multiplied by the relative error of the states
_WARMING = 0.08
# The weight of the outputs in the loss, beside that of the inner states. A class's gradient is mostly noise.
_OUTPUTS, _CLASSES = 0.3, 0.05
_CLASSES_RATE, _ENOUGH_EXAMPLES = 0.25, 16  # of the usual rate, for the same reason; in a step, or it is less still
_TOO_HOT, _COOLING, _PATIENCE = 1.15, 0.6, 6  # the states' error over its first value; a factor of the rate; steps
_COLDEST = 0.02
_CHECKED_SIZE = 3000
_RELEASING_STEPS = 20  # the step after a release is slow


class Teacher:
    """Raises `Untrainable` unless PyTorch gives onnxruntime's answers."""

    def __init__(self, dense: Network, outputs: Sequence[Output], data: Data, held_out: Sequence[Feeds]) -> None:
        keep_few_kernels()
        self._outputs, self._example, self._boldness = outputs, held_out[0], 1.0
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._halves = (
            torch.cuda.is_bf16_supported() if self.device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
        )
        self._variety, self._epoch = Variety(dense.source, data, _STEP_SIZE), sum(each.size for each in data.examples)
        self._batches = self._variety.batches()
        sizes = np.cumsum([Example(feeds).size for feeds in held_out])
        self._held_out = held_out[: int(np.searchsorted(sizes, _CHECKED_SIZE)) + 1]
        self._states = {output.name: -1 for output in outputs} | states_of(dense)
        self._names = list(self._states)
        self.classifies = [output.kind for output in outputs] == ["classes"]
        self._examples_in_a_step = _STEP_SIZE * len(data.examples) / self._epoch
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

    @releasing()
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
            count += self._add_gradients(network, program, feeds, generator, gradients)
        return sensitivity_from(gradients, count)

    @releasing()
    def distilled(self, network: Network, seconds: float) -> Network:
        """Ends within the time. Gives the network back as it was if that is nearer to the original."""
        end, student = (
            time.monotonic() + seconds,
            Student(network, Program(network, self._names, self._example, self.device)),
        )
        before = self._checked(student)
        checking = time.monotonic() - (end - seconds)
        start, end = time.monotonic(), end - checking
        rate = min(_RATE * math.sqrt(max(before[:2].tolist())), _MOST_RATE)
        most, seen, took = min(_MOST_STEPS * _STEP_SIZE, _MOST_EPOCHS * self._epoch), 0, 0.0
        weights = 1 / (before + 1e-9)
        weights[0] *= _CLASSES if self.classifies else _OUTPUTS
        weights[2:] /= max(len(weights) - 2, 1)
        if self.classifies:
            rate *= _CLASSES_RATE * min(self._examples_in_a_step / _ENOUGH_EXAMPLES, 1)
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
            if not len(errors) % _RELEASING_STEPS:
                release()
            seen, took = seen + size, time.monotonic() - now
        after = self._checked(student) if seen else before
        if after @ weights < before @ weights if self.classifies else after[0] < before[0]:  # a class is too noisy
            return student.network()
        self._boldness /= 3 if seen else 1
        return network

    @releasing()
    def _add_gradients(
        self,
        network: Network,
        program: Program,
        feeds: Feeds,
        generator: torch.Generator,
        gradients: Mapping[Site, Gradients],
    ) -> int:
        """Gives the number of rows that the divergence is a mean over."""
        with self._arithmetic():
            values = program.run(feeds)
        points, results = self._points(values, feeds), [values[site.output] for site in gradients]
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
        return len(points[0]) * len(points)

    def _checked(self, student: Student) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(0)
        with torch.set_grad_enabled(self.classifies):
            return torch.stack([self._losses(student, feeds, generator).detach() for feeds in self._held_out]).mean(0)

    def _losses(self, student: Student, feeds: Feeds, generator: torch.Generator | None = None) -> Tensor:
        """The divergence of the outputs, and then the errors of the inner states."""
        with self._arithmetic():
            with torch.no_grad():
                theirs = self._program.run(feeds)
            ours = student.run(feeds)
        points = self._points(ours, feeds)
        pairs = zip(points, self._points(theirs, feeds), strict=True)
        divergence = torch.stack([(a - b).square().sum(-1).mean() for a, b in pairs]).mean()
        axes = {name: axis for name, axis in self._states.items() if ours[name].shape == theirs[name].shape}
        if not self.classifies:
            return torch.stack([divergence, *plain_errors(ours, theirs, list(axes), self._mask(feeds))])
        logits, aim = ours[self._outputs[0].name], torch.empty_like(points[0]).normal_(generator=generator)
        (direction,) = torch.autograd.grad(points[0], logits, aim, retain_graph=True)
        direction = torch.nn.functional.normalize(direction, dim=-1)  # a sure example counts as much as any
        return torch.stack([divergence, *telling_errors(ours, theirs, axes, logits, direction)])

    def _points(self, values: Mapping[str, Tensor], feeds: Feeds) -> list[Tensor]:
        mask = self._mask(feeds)
        return [each.points(each.rows(values[each.name].float(), mask), torch) for each in self._outputs]

    def _mask(self, feeds: Feeds) -> Tensor | None:
        return None if (mask := mask_of(feeds)) is None else self._program.tensor(mask)

    def _arithmetic(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._halves, cache_enabled=False)
