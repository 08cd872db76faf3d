"""onnxruntime, set up to give the file's plain meaning in little memory."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparsec.frontend.onnx.reading.order import all_nodes
from sparsec.frontend.onnx.sessions import beside, open_session, serialised
from sparsec.frontend.onnx.source import Source
from sparsec.verify import draws, unsigned
from sparsec.verify.patience import run_session

Feeds = Mapping[str, np.ndarray]


class Unavailable(Exception):
    """There is no reference answer, for this model or for these inputs."""


class Reference:
    def __init__(
        self,
        source: Source,
        probes: Sequence[str] = (),
        constants: Feeds | None = None,
        seconds: float = math.inf,
        optimised: bool = False,
    ) -> None:
        """`probes` are inner values that `run` is to return as well. `constants` replace the file's own.

        After one run has taken more than `seconds`, no other is tried.
        """
        self._seconds, self._gave_up, self._runtime = seconds, False, source.reference
        _check_memory(source)
        source.release()
        self._names = list(dict.fromkeys([*(port.name for port in source.outputs), *probes]))
        patch = onnx.ModelProto()
        for name, array in (constants or {}).items():
            patch.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for name in self._names[len({port.name for port in source.outputs}) :]:
            patch.graph.output.add(name=name)
        errors = []
        for edited in (True, False) if _needs_edits(source) else (False,):
            try:
                model, shared = _edited(source) if edited else (source.original, set())
                self._session = source.own_session() or _session(model, source, patch, optimised)
            except Exception as error:  # onnxruntime's errors have no common base
                errors.append(error)
                continue
            self.left_to_chance = draws.left_to_chance(source, shared)  # values whose random numbers are its own
            return
        raise Unavailable(f"{self._runtime} cannot load the model: {_brief(errors[-1])}") from errors[-1]

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        try:
            if not self._gave_up:
                return dict(
                    zip(self._names, run_session(self._session, self._names, feeds, self._seconds), strict=True)
                )
        except TimeoutError:
            self._gave_up = True
        except Exception as error:
            raise Unavailable(f"{self._runtime} cannot run the model: {_brief(error)}") from error
        raise Unavailable(f"one run in {self._runtime} takes more than {self._seconds:g} s")


def _needs_edits(source: Source) -> bool:
    return draws.is_random(source) or any(node.op_type in unsigned.SLOTS for node in all_nodes(source.nodes))


def _edited(source: Source) -> tuple[bytes, set[str]]:
    """The model, and the random values in it that are now the module's."""
    model = onnx.ModelProto.FromString(serialised(source.original))
    unsigned.make_weights_unsigned(model)
    shared = draws.share_draws(model, source)
    return model.SerializeToString(), shared


def rounds_inputs(source: Source) -> bool:
    """Whether some MatMulNBits lets its input be rounded to 8 bits."""
    layers = (node for node in all_nodes(source.nodes) if node.op_type == "MatMulNBits")
    return any(entry.name == "accuracy_level" and entry.i == 4 for node in layers for entry in node.attribute)


def _session(model: Path | bytes | onnx.ModelProto, source: Source, patch: onnx.ModelProto, optimised: bool) -> Any:
    config = {"session.intra_op.allow_spinning": "0", **beside(source.original)}
    if not rounds_inputs(source):  # without packed weights, MatMulNBits multiplies in fp32 whatever its level
        config["session.disable_prepacking"] = "1"
    lean = {"enable_cpu_mem_arena": False, "enable_mem_reuse": False}  # reuse takes two sizes of one name to be equal
    threads = len(os.sched_getaffinity(0))  # left to itself it would pin its threads
    return open_session(model, threads, optimised, config, patch.SerializeToString(), **lean)


def _check_memory(source: Source) -> None:
    expanded = sum(
        math.prod(value.shape) * value.dtype.itemsize
        for value in source.constants.values()
        if not isinstance(value, np.ndarray)
    )
    if expanded > 1 << 30:
        raise Unavailable(f"onnxruntime would expand the sparse weights to {expanded / 1e9:,.1f} GB")


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-240:]}"
