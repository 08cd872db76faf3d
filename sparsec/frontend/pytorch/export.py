"""Write a call as an ONNX file that gives PyTorch's answers.

Tracing takes a tenth of the time of `torch.export`, but silently fixes whatever Python computed from a tensor. So
a trace is kept only if the tracer saw nothing of that kind, and every file is checked against PyTorch at several sizes.
"""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from sparsec.errors import SparsecWarning, UnsupportedError
from sparsec.frontend.onnx.sessions import open_session
from sparsec.frontend.pytorch.call import Call, Flat, Tracing, as_array
from sparsec.frontend.pytorch.naming import name_parts

_OPSET = 18
_TOLERANCE = {torch.float16: 3e-2, torch.bfloat16: 1e-1}  # of an output's largest value
_USUAL_TOLERANCE = 2e-3


def export_first(calls: Iterable[Call], path: Path) -> None:
    """The first of the calls that can be exported. Later ones have fewer dynamic sizes."""
    reasons: list[str] = []
    for call in calls:
        earlier = reasons[-1:]
        for exporter in [_capture] if call.tracing is Tracing.NEVER else [_trace, _capture]:
            try:
                with quietly():
                    exporter(call, path)
                    name_parts(call, path)
                    _check(call, path)
            except Exception as error:  # the exporters' errors have no common base
                reasons.append(brief(error))
                continue
            if earlier:
                message = f"some sizes are fixed at the example's, since PyTorch could not export more: {earlier[0]}"
                warnings.warn(message, SparsecWarning, stacklevel=2)
            return
    raise UnsupportedError(f"PyTorch cannot export {type(call.model).__name__} to ONNX: {reasons[-1]}")


def _trace(call: Call, path: Path) -> None:
    example = call.examples[0]
    # A trace that fails would print its whole graph to the standard output.
    with warnings.catch_warnings(record=True) as caught, patch.object(torch._C, "_jit_onnx_log"):
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", module=r"torch\.nn\.")  # its layers read sizes only to check them
        torch.onnx.export(
            Flat(call),
            tuple(tensor.clone() for tensor in example.values()),
            str(path),
            input_names=list(example),
            output_names=list(call.results[0]),
            dynamic_axes={name: dict(axes) for name, axes in call.axes.items()},
            opset_version=_OPSET,
            dynamo=False,
        )
    doubts = [str(warning.message) for warning in caught if warning.category is torch.jit.TracerWarning]
    if doubts and call.tracing is Tracing.IF_UNDOUBTED:
        raise UnsupportedError(doubts[0])


def _capture(call: Call, path: Path) -> None:
    example = call.examples[0]
    shapes = tuple(dict.fromkeys(call.axes.get(name, ()), torch.export.Dim.AUTO) for name in example)
    program = torch.export.export(
        Flat(call),
        tuple(tensor.clone() for tensor in example.values()),
        dynamic_shapes=(shapes,) if any(shapes) else None,
        strict=False,
    )
    torch.onnx.export(
        program,
        (),
        path,
        input_names=list(call.examples[0]),
        output_names=list(call.results[0]),
        opset_version=_OPSET,
        external_data=False,  # unless it passes 2 GB
        verbose=False,
    )


def _check(call: Call, path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

    try:
        session = open_session(path, torch.get_num_threads(), optimised=False)
    except NoKernel:  # as for most operators in bfloat16; verifying the module will say so
        return
    if any(tensor.dtype == torch.bfloat16 for tensor in (*call.examples[0].values(), *call.results[0].values())):
        return  # which onnxruntime's Python cannot pass
    for example, wanted in zip(call.examples, call.results, strict=True):
        got = session.run(None, {name: as_array(tensor) for name, tensor in example.items()})
        for (name, tensor), array in zip(wanted.items(), got, strict=True):
            if not _close(array, tensor) and _close(as_array(call.run(example)[name]), tensor):  # or it is random
                sizes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in list(example.items())[:3])
                raise UnsupportedError(f"the exported graph gives another {name!r} than PyTorch does, for {sizes}")


def _close(got: np.ndarray, tensor: torch.Tensor) -> bool:
    wanted = as_array(tensor).astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    margin = scale * _TOLERANCE.get(tensor.dtype, _USUAL_TOLERANCE) * tensor.is_floating_point()
    return got.shape == wanted.shape and np.allclose(got, wanted, 0, margin, equal_nan=True)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # whose fused operators ONNX lacks
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, training in modes.items():
            module.training = training


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn, log and print of much that a user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def brief(error: BaseException) -> str:
    """The first line of the first cause. PyTorch wraps that in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return f"{next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__):.300}"
