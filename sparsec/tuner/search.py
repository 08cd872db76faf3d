"""The tuning pass: time each kind of layer in its likeliest formats, then in other schedules of the winner."""

import math
import statistics
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax

from sparsec import ir, progress
from sparsec.costs.choice import asked_format, choose, eligible
from sparsec.errors import SparsecWarning
from sparsec.offers import Offer
from sparsec.ops import Convolution, Layer, Linear
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, graph_pass, graphs_of, module_pass
from sparsec.passes.select.site import is_rectified
from sparsec.targets import Target
from sparsec.tuner.gpu import gpu_machine
from sparsec.tuner.machines import Machine, Stopwatch, cpu_machine
from sparsec.tuner.records import Record
from sparsec.tuner.trial import Task, build_trial
from sparsec.version import __version__

_MACHINES = {"cpu": cpu_machine, "cuda": gpu_machine}
_MOST_CONTENDERS = 6
_HOPELESS = 2.5  # times the best prediction
_MOST_EVICTED = 96 << 20  # more than a core's share of any cache
_ROUNDS, _FEWEST_ROUNDS, _RUNS_A_ROUND = 5, 2, 2
_RECTIFIED_DENSITY = 0.5


@dataclass
class _Kind:
    """Layers with the same shapes, steps and pattern statistics are measured once."""

    task: Task
    record: Record
    seconds: dict[str, float]
    contenders: list[Offer]
    layers: int = 0

    @property
    def weight(self) -> float:
        return self.layers * self.contenders[0].seconds

    def measured(self, offer: Offer) -> Offer:
        seconds = self.seconds.get(repr(offer.format))
        return replace(offer, seconds=seconds, measured=True) if seconds and not offer.refusal else offer

    def finalists(self) -> list[Offer]:
        """The winner so far, and its variants."""
        winner = min(map(self.measured, self.contenders), key=lambda offer: (not offer.measured, offer.cost))
        variants = winner.method.variants(winner.format) if winner.measured else ()
        return [winner, *(replace(winner, format=format) for format in variants)]


@module_pass
def tune_formats(module: tvm.IRModule, options: Options, target: Target) -> tvm.IRModule:
    if machine := _MACHINES[target.generator.name](options.rpc, target):
        return _Tuner(options, target, machine).tune(module)
    arch, why = target.device.arch, f"{options.rpc or 'this machine'} cannot run it"
    warnings.warn(f"the formats for {arch} were predicted, not tuned: {why}", SparsecWarning, stacklevel=1)
    return module


class _Tuner:
    def __init__(self, options: Options, target: Target, machine: Machine) -> None:
        self._options, self._target, self._machine = options, target, machine
        self._deadline = time.monotonic() + options.tune_budget / len(options.devices())
        self._kinds: dict[str, _Kind] = {}
        self._model_bytes = 0

    def tune(self, module: tvm.IRModule) -> tvm.IRModule:
        for graph in graphs_of(module):
            for var, layer in graph.each(Layer):
                self._collect(graph, var, layer)
        kinds = sorted(self._kinds.values(), key=lambda kind: -kind.weight)
        for stage, offers_of in enumerate((lambda kind: kind.contenders, _Kind.finalists)):
            for number, kind in enumerate(kinds):
                progress.report("tuning", stage * len(kinds) + number, 2 * len(kinds))
                share = max(kind.weight / sum(later.weight for later in kinds[number:]), 1 / (len(kinds) - number))
                self._measure(kind, offers_of(kind), share, anchored=bool(stage))
        return graph_pass("TuneLayers", self._choose_all)(module)

    def _choose_all(self, graph: Graph) -> None:
        for var, layer in graph.each(Layer):
            self._choose(graph, var, layer)

    def _collect(self, graph: Graph, var: Var, layer: Layer) -> None:
        self._model_bytes += layer.plan.bytes if layer.plan else 0
        if task := _task(graph, var, layer):
            if (key := self._key(task)) not in self._kinds:
                machine = f"{self._machine.name}; {self._target.device.arch}; sparsec {__version__}"
                record = Record(machine, key)
                self._kinds[key] = _Kind(task, record, record.read(), self._contenders(layer))
            self._kinds[key].layers += 1

    def _key(self, task: Task) -> str:
        precision = f"; precision {self._options.precision}" * (self._options.precision < 32)
        return f"{_describe(task)}; format {asked_format(task.layer.origin.name, self._options)}{precision}"

    def _contenders(self, layer: Layer) -> list[Offer]:
        """Dense comes second, so that even a short budget compares the prediction with it."""
        first, *others = sorted(eligible(layer, layer.offers, self._options), key=lambda offer: offer.cost)
        dense = [offer for offer in others if offer.is_dense][:1]
        hopeful = [offer for offer in others if offer.cost <= _HOPELESS * first.cost and offer not in dense]
        return [first, *dense, *hopeful][:_MOST_CONTENDERS]

    def _measure(self, kind: _Kind, offers: Sequence[Offer], share: float, anchored: bool) -> None:
        """Anchored times are scaled so that the first offer keeps the time it had, as a machine's speed drifts."""
        if all(repr(offer.format) in kind.seconds for offer in offers) or (anchored and len(offers) == 1):
            return
        start, feed = time.monotonic(), kind.task.inputs()
        allowed = (self._deadline - start) * share
        watches: dict[str, Stopwatch] = {}
        for offer in offers:
            if time.monotonic() > (self._deadline if len(watches) < 2 else start + allowed * 0.7):
                break
            trial = build_trial(kind.task, offer, self._options, self._target)
            watches[repr(offer.format)] = self._machine.load(trial, feed)
        if len(watches) < min(len(offers), 2):
            return
        # In the model, all the other layers' weights pass through the caches between two calls of this one.
        evicted = min(max(self._model_bytes - offers[0].bytes, 0), _MOST_EVICTED)
        samples: dict[str, list[float]] = {name: [] for name in watches}
        for done in range(_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.monotonic() > start + allowed:
                break
            for name, watch in watches.items():
                samples[name] += watch(_RUNS_A_ROUND + 1, evicted)[1:]  # the other trials have evicted too much
        seconds = {name: statistics.quantiles(values, method="inclusive")[0] for name, values in samples.items()}
        first = repr(offers[0].format)
        scale = kind.seconds[first] / seconds[first] if anchored else 1
        kind.seconds = (kind.seconds if anchored else {}) | {name: scale * value for name, value in seconds.items()}
        kind.record.write(kind.seconds)

    def _choose(self, graph: Graph, var: Var, layer: Layer) -> None:
        if not (task := _task(graph, var, layer)) or not layer.plan:
            return
        kind = self._kinds[self._key(task)]
        winner, *variants = kind.finalists()
        own = [offer for offer in layer.offers if offer.format == winner.format]
        tried = [variant.format for variant in variants]  # on a like layer, so this one's own are made anew
        varied = (replace(o, format=format) for o in own for format in o.method.variants(o.format) if format in tried)
        offers = [*layer.offers, *varied]
        timed = [kind.measured(offer) for offer in offers]
        timed = [offer for at, offer in enumerate(timed) if offer.measured or at < len(layer.offers)]
        chosen = choose(layer, timed, layer.plan.tokens, self._options)
        graph.respecify(var, chosen)


def _task(graph: Graph, var: Var, layer: Layer) -> Task | None:
    """None where the time depends on sizes or values that are not known."""
    tokens = layer.plan.tokens if layer.plan else 0
    if not tokens or not layer.weight.size or layer.layout == "sparse input":
        return None

    def shape(tensor: relax.Expr) -> tuple[int, ...]:
        first, *rest = sizes = ir.shape_of(tensor)
        if isinstance(layer, Linear):
            return tokens, int(sizes[-1])
        return first if isinstance(first, int) else 1, *(size if isinstance(size, int) else 0 for size in rest)

    arguments = graph.arguments(var)
    shapes = [shape(tensor) for tensor in arguments]
    if not all(map(all, shapes)):
        return None
    return Task(layer, shapes, shape(var), _RECTIFIED_DENSITY if is_rectified(graph, arguments[0]) else 1.0)


def _describe(task: Task) -> str:
    """Coarse, so that the like layers of a model's blocks share a record."""
    layer, pattern = task.layer, task.layer.pattern
    assert pattern
    density = pattern.nonzeros / layer.weight.size
    shares = (pattern.empty_rows / pattern.rows, pattern.empty_columns / pattern.columns, pattern.row_spread / 2)
    quarters = [round(4 * share) for share in (*shares, pattern.block_fill[4, 4])]
    words = [
        f"{type(layer).__name__} {task.arguments[0]} to {task.result}, {layer.stored}, inputs {task.input_density}",
        f"{pattern.kind}, density {2 ** (round(4 * math.log2(density + 1e-9)) / 4):.2g}",
        f"empty rows, empty columns, spread and block fill {quarters}, steps {[step.name for step in layer.epilogue]}",
    ]
    if isinstance(layer, Convolution):
        words.append(repr((layer.window, layer.strides, layer.dilations, layer.groups, layer.pads)))
    return "; ".join(words)
