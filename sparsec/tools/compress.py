"""From a dense model to the fastest one that keeps a given share of its accuracy."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsec import progress
from sparsec.errors import InputError, OptionError, SparsecError
from sparsec.frontend.models import Model, open_model
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.tools import words
from sparsec.tools.compression.agreement import KINDS
from sparsec.tools.compression.clock import Clock, OutOfTime
from sparsec.tools.compression.data import Data, gather
from sparsec.tools.compression.evaluation import Evaluate
from sparsec.tools.compression.explaining import explain, overall_sparsity
from sparsec.tools.compression.files import files_among, read_data, read_labels
from sparsec.tools.compression.judge import Judge
from sparsec.tools.compression.network import Network, prepare
from sparsec.tools.compression.records import Attempt, Compression
from sparsec.tools.compression.search import Search
from sparsec.tools.compression.strategies import only_refit, refit_and_distil
from sparsec.tools.output import OptionalPath, check_output, check_outputs, drafting
from sparsec.tools.pruning.writing import data_file, write_model
from sparsec.tools.report.compression import write_compression_page

if TYPE_CHECKING:
    from sparsec.tools.compression.distilling.teacher import Teacher

_HELD_OUT_TO_SCORE, _HELD_OUT_TO_STEER = (0.25, 4000), (0.12, 600)  # a share of the examples, and at most so many
_HOLDING_TIME = 0.012  # of all the time, for the original to answer them
_FEW_TO_SCORE, _FEW_ATTEMPTS = 200, 5


def compress(
    model: Model,
    output: str | os.PathLike[str],
    data: Any,
    evaluate: Evaluate | None = None,
    keep: float = 0.99,
    minutes: float = 30,
    arch: str | None = None,
    *,
    target: str = "cpu",
    labels: Any = None,
    agreement: str | None = None,
    preprocessor: OptionalPath = None,
    distil: bool = True,
    report: OptionalPath = None,
) -> Compression:
    """Write to `output` the fastest model that is found in `minutes`, and that keeps the share `keep` of the score.

    Ctrl-C ends the search, and gives the best model so far.

    Args:
        data: unlabelled inputs: a list of feeds, one feed with a row for each example, files as `--inputs` takes
            them, .txt files with one text on each line, or folders of pictures.
        evaluate: `evaluate(run)` gives the score, higher being better, where `run(feeds)` gives a list of outputs.
        arch, target: what to be fast on, as for `compile`.
        labels: each example's class, or a file of them. The score is then the accuracy on a held-out part.
        agreement: "classes", "tokens", "embeddings" or "values", where the guess from the outputs would be wrong.
            With no `evaluate` or `labels`, the score is that kind of agreement with the original.
        preprocessor: the folder or hub name of the tokenizer or image processor, if it is not with the model.
        distil: whether to train against the original, which needs PyTorch.
        report: an HTML page to write.
    """
    _check(output, evaluate, keep, minutes, labels, agreement)
    clock, options, path = Clock(60 * minutes), Options(target=target, arch=arch, threads=1), Path(output)
    files = files_among(data)
    given = [] if files else _feeds_of(data)
    check_output(path, model)
    source, _ = open_model(model, given[0] if given else None)
    check_outputs(source, path, data_file(path), report)
    for written in filter(None, (path, report)):
        check_output(Path(written), labels, *files, *(file.partition("=")[2] for file in files))
    if files:
        given = read_data(source, files, os.fspath(preprocessor) if preprocessor else None, labels is not None)
    examples, usual = gather(source, given, None if labels is None else read_labels(labels), singly=bool(files))
    dense = prepare(source, usual)
    judge = Judge(source, dense.sites, usual, agreement)
    if evaluate:
        judge.score_by(evaluate)
    share, most = _HELD_OUT_TO_STEER if evaluate else _HELD_OUT_TO_SCORE
    held = max(min(math.ceil(share * len(examples.examples)), most), examples.batch or 1)
    judge.hold_out(examples.part(0, held), _HOLDING_TIME * clock.seconds)
    search = Search(dense, examples.part(held), judge, keep, clock, path)
    search.attempts.append(Attempt("original", 0.0, judge.original_score, 0.0, 1.0, True, clock.spent))
    interrupted, advice = False, list[str]()
    try:
        with _showing_the_best(search):
            search.start(usual, options)
            if distil and (teacher := _teacher(dense, judge, examples.part(held), advice)):
                refit_and_distil(search, teacher)
            else:
                only_refit(search)
    except OutOfTime:
        if len(search.attempts) < _FEW_ATTEMPTS:
            advice.append("The time ran out early in the search. More minutes would give a faster model.")
    except KeyboardInterrupt:
        interrupted = True
    except SparsecError as error:
        if not search.best:
            raise
        advice.append(f"The search ended early: {error}")
    result = _concluded(source, dense, judge, search, path, interrupted)
    advice += _advice(judge, result, options)
    result = replace(result, keep=keep, arch=options.devices()[0].arch, seconds=clock.spent, advice=tuple(advice))
    if report:
        write_compression_page(report, source.label, result)
    return result


def _check(output: object, evaluate: object, keep: object, minutes: object, labels: object, agreement: object) -> None:
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"output must be a file's name; got {output!r:.80}")
    if evaluate is not None and not callable(evaluate):
        raise OptionError(f"evaluate must be a function of `run`; got {evaluate!r:.80}")
    if evaluate is not None and labels is not None:
        raise OptionError("give either evaluate or labels, not both")
    if not (isinstance(keep, int | float) and 0 < keep <= 1):
        raise OptionError(f"keep must be a share above 0 and at most 1, such as 0.99; got {keep!r:.80}")
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise OptionError(f"minutes must be a positive number; got {minutes!r:.80}")
    if agreement not in (None, *KINDS):
        raise OptionError(f"agreement must be one of {', '.join(KINDS)}; got {agreement!r:.80}")


def _feeds_of(data: Any) -> list[Any]:
    if isinstance(data, Mapping):
        return [data]
    if not isinstance(data, Iterable) or hasattr(data, "shape"):
        raise InputError(f"data must be a list of feeds, each a dict of arrays, or files; got {type(data).__name__}")
    return list(data)


def _teacher(dense: Network, judge: Judge, data: Data, advice: list[str]) -> "Teacher | None":
    more = "Distilling wins back much of what pruning loses, and so allows a faster model at the same score"
    if not find_spec("torch"):
        advice.append(f'{more}. It needs PyTorch: run `pip install ".[compress]"` in sparsec\'s checkout.')
        return None
    progress.report("loading PyTorch")
    from sparsec.tools.compression.distilling.program import Untrainable
    from sparsec.tools.compression.distilling.teacher import Teacher

    try:
        return Teacher(dense, judge.outputs, data, judge.held_out)
    except Untrainable as reason:
        advice.append(f"The model was refitted but not distilled, since {reason}.")
        return None


@contextmanager
def _showing_the_best(search: Search) -> Iterator[None]:
    outside = copy_context()

    def relay(stage: str, done: int, total: int) -> None:
        if search.best:
            best = search.attempts[search.best.attempt]
            score = f"{best.score:.4g} for {search.attempts[0].score:.4g}"
            stage += f" (best so far: {words.times(best.speedup)} as fast, scoring {score})"
        outside.run(progress.report, stage, done, total)

    with progress.listening(relay):
        yield


def _concluded(
    source: Source, dense: Network, judge: Judge, search: Search, path: Path, interrupted: bool
) -> Compression:
    if best := search.best:
        search.save()
        chosen, layers, speedup = best.attempt, best.layers, search.attempts[best.attempt].speedup
    else:
        with drafting(path) as draft:
            write_model(source, draft, {})
        chosen, layers = 0, explain(dense, dense, (), None, None)
        speedup = math.nan if interrupted else judge.speedup_of(source)
    return Compression(
        output=str(path),
        file_bytes=sum(file.stat().st_size for file in (path, data_file(path)) if file.exists()),
        original_file_bytes=source.file_bytes,
        metric=judge.metric,
        score=search.attempts[chosen].score,
        original_score=judge.original_score,
        keep=0.0,
        speedup=speedup,
        arch="",
        sparsity=overall_sparsity(layers),
        layers=layers,
        attempts=tuple(search.attempts),
        chosen=chosen,
        interrupted=interrupted,
        seconds=0.0,
        advice=(),
    )


def _advice(judge: Judge, result: Compression, options: Options) -> Sequence[str]:
    advice = []
    if not result.chosen:
        why = (
            "no other kept enough of the score; try a lower keep"
            if len(result.attempts) > 1
            else "no other was finished"
        )
        advice.append(f"The output is the original model, since {why}.")
    if judge.is_agreement:
        advice.append(
            "Agreement is stricter than accuracy, since many changed answers are no worse. "
            "A true score, from labels or evaluate, usually allows a faster model."
        )
    if judge.count < _FEW_TO_SCORE:
        advice.append(f"The score rests on only {words.count(judge.count, 'answer')}, so check it on more.")
    if options.devices()[0].arch != Options().devices()[0].arch:
        advice.append(
            f"The layers were chosen for {options.devices()[0].arch}, "
            "but the speed-up was measured on this machine's processor."
        )
    return advice
