"""Describe a model's sparsity, its plan and the gain to expect, without generating code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparsec import progress
from sparsec.compiler import Plan, plan
from sparsec.frontend.models import Model, open_model
from sparsec.tools.analysis.advice import advise
from sparsec.tools.analysis.commands import Commands
from sparsec.tools.analysis.describe import describe
from sparsec.tools.analysis.next_token import predict_next_token
from sparsec.tools.analysis.records import Analysis
from sparsec.tools.analysis.what_if import answer, parse_question
from sparsec.tools.output import OptionalPath, check_outputs
from sparsec.tools.report import write_csv, write_page
from sparsec.tools.workload import options_of, shapes_of, typical_shapes


def analyze(
    model: Model,
    *,
    inputs: Mapping[str, Any] | None = None,
    what_if: str | float | Sequence[str | float] = (),
    report: OptionalPath = None,
    csv: OptionalPath = None,
    **compile_arguments: Any,
) -> Analysis:
    """Plan the model as `sparsec.compile` would with the same arguments, and predict its time on one thread.

    Args:
        inputs: real inputs, at whose sizes to predict. A PyTorch module is exported on them.
        what_if: prunings to predict: a sparsity (0.9), N:M ("2:4"), or a pattern at a sparsity ("4x4@0.9").
        report: an HTML page to write.
        csv: a file to write the layers into.
    """
    options = options_of(compile_arguments)
    questions = [parse_question(str(item)) for item in (what_if if isinstance(what_if, list | tuple) else [what_if])]
    source, inputs = open_model(model, inputs, options.input_shapes)
    check_outputs(source, report, csv)
    analysis = _described(plan(source, options), shapes_of(inputs or {}))
    commands = Commands(source)
    answers = tuple(answer(*question, source, commands.weights, options, analysis) for question in questions)
    analysis = _advised(replace(analysis, what_if=answers), commands)
    if report:
        write_page(report, analysis)
    if csv:
        write_csv(csv, analysis.layers)
    return analysis


def analyze_plan(planned: Plan, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Analysis:
    return _advised(_described(planned, shapes), Commands(planned.source))


def _described(planned: Plan, shapes: Mapping[str, tuple[int, ...]] | None) -> Analysis:
    progress.report("analysing")
    shapes = typical_shapes(planned.source, shapes or planned.options.input_shapes)
    return replace(describe(planned, shapes), next_token=predict_next_token(planned, shapes))


def _advised(analysis: Analysis, commands: Commands) -> Analysis:
    return replace(analysis, advice=advise(analysis, commands))
