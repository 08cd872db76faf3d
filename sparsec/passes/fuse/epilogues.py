"""Move the steps that follow a layer into its kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tvm import relax

from sparsec import ir
from sparsec.epilogues import Bias, Scale, Step
from sparsec.epilogues.merge import merged
from sparsec.ops import Chain, Convolution, Layer, Linear
from sparsec.options import Options
from sparsec.passes.fuse.steps import MATCHERS, StepMatcher
from sparsec.passes.fuse.steps.match import Match, Matcher
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import features_of, is_float_tensor, only_regroups_tokens, readers, reshaped, ungrouped
from sparsec.passes.slices import sliced_axis

_MOST_STEPS = 8


@dataclass
class _Run:
    """Steps that follow one another with no other reader in between."""

    result: relax.Expr
    steps: tuple[Step, ...] = ()
    operands: list[relax.Expr] = field(default_factory=list)
    refusal: str | None = None

    def extend(self, match: Match) -> None:
        self.result, self.steps = match.result, merged([*self.steps, *match.steps])
        self.operands += match.operands


@block_pass
def fuse_epilogues(graph: Graph, options: Options, matchers: Sequence[Matcher] = MATCHERS) -> None:
    """Steps beside a linear layer that cannot join it become chains, which can stay in its layout."""
    matcher = StepMatcher(graph, matchers)
    for var in graph if options.fuse else ():
        if (layer := graph.spec(var, Layer)) and not layer.epilogue and is_float_tensor(var):
            _fuse_layer(graph, matcher, var, layer)
    _make_chains(graph, StepMatcher(graph, matchers), options.fuse)


def _fuse_layer(graph: Graph, matcher: StepMatcher, var: Var, layer: Layer) -> None:
    run = _Run(var)
    _follow(graph, matcher, run, on_image=isinstance(layer, Convolution))
    layer = _fold_scale(replace(layer, epilogue=run.steps, notes=(*layer.notes, *filter(None, [run.refusal]))))
    _bind(graph, layer, graph.arguments(var)[0], run)


def _follow(graph: Graph, matcher: StepMatcher, run: _Run, on_image: bool = False) -> None:
    value = run.result
    while len(run.steps) < _MOST_STEPS:
        matches = list(matcher.matches(value, 1 if on_image else value.ty.ndim - 1))
        match = next((match for match in matches if graph.is_read_only_by(value, match.covered)), None)
        if match:
            if sum(step.mixes_features for step in (*run.steps, *match.steps)) > 1:
                return
            run.extend(match)
            value = match.result
        elif not on_image and only_regroups_tokens(graph, graph.only_user(value)):
            value = graph.only_user(value)
        else:
            if matches and not matches[0].operands:  # a residual or a gate belongs to a later layer
                run.refusal = f"{matches[0].steps[0].name} is not fused, as its input is also needed elsewhere"
            return


def _fold_scale(layer: Layer) -> Layer:
    """A scale before anything else but the bias goes into a copy of the weight. Narrow weights cannot take it."""
    biases = [step.values for step in layer.epilogue[:1] if isinstance(step, Bias)]
    scale, *rest = layer.epilogue[len(biases) :] or [None]
    if not isinstance(scale, Scale) or type(layer) not in (Linear, Convolution) or layer.origin.dtype != "float32":
        return layer
    shift = sum(biases) * scale.factors + scale.shift
    steps = (*([Bias(shift)] if biases or shift.any() else []), *filter(None, rest))
    weight = layer.weight.scaled(scale.factors)
    return replace(layer, weight=weight, pattern=None, epilogue=steps, folded=(*layer.folded, scale.name))


def _bind(graph: Graph, spec: Layer | Chain, source: relax.Expr, run: _Run) -> None:
    """The fused call takes the last step's place, where all the operands exist."""
    arguments = [source, *run.operands]
    if not isinstance(spec, Convolution):
        tokens = ir.shape_of(run.result)[:-1]
        arguments = [reshaped(graph, tensor, [*tokens, ir.shape_of(tensor)[-1]], run.result) for tensor in arguments]
    graph.replace(run.result, ir.call(spec, arguments, run.result.ty))


def _make_chains(graph: Graph, matcher: StepMatcher, join: bool) -> None:
    def is_layer(tensor: relax.Expr) -> bool:
        return bool(graph.spec(tensor, Linear) or graph.spec(tensor, Chain))

    def feeds_layer(tensor: relax.Expr) -> bool:
        return any(map(is_layer, readers(graph, tensor)))

    def start_chain(source: relax.Expr) -> bool:
        part = sliced_axis(graph, source)
        follows_layer = is_layer(ungrouped(graph, part.source if part and part.axis == source.ty.ndim - 1 else source))
        for match in matcher.matches(source, source.ty.ndim - 1):
            is_norm = match.steps[0].mixes_features
            if graph.spec(match.result, Chain) or not (follows_layer or is_norm):
                continue
            run = _Run(source)
            run.extend(match)
            if join:
                _follow(graph, matcher, run)
            if follows_layer or feeds_layer(run.result):
                _bind(graph, Chain(run.steps), source, run)
                return True
        return False

    for var in [*graph.inputs(), *graph]:
        while graph.users(var) and features_of(var) and start_chain(var):
            pass
