"""Compare a module that was compiled from Relax with TVM's own, unscheduled build of the same program."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from sparsec import progress
from sparsec.errors import SparsecWarning, VerificationError
from sparsec.frontend.relax import RelaxSource
from sparsec.options import Options
from sparsec.runtime.module import Module
from sparsec.verify.check import Report
from sparsec.verify.inputs import generate_inputs
from sparsec.verify.padding import with_hidden_zeroed
from sparsec.verify.tolerances import Tolerances
from sparsec.verify.uses import Uses


def verify_relax(source: RelaxSource, module: Module, inputs: Mapping[str, Any] | None, options: Options) -> Report:
    progress.report("verifying")
    ports = tuple(
        replace(port, shape=tuple(own.shape)) for port, own in zip(source.inputs, module.get_inputs(), strict=True)
    )
    feeds = generate_inputs(replace(source, inputs=ports)) if inputs is None else inputs
    got = module.run(None, feeds)
    arrays = {port.name: np.array(feeds[port.name], port.dtype, order="C") for port in source.inputs}
    try:
        machine = relax.VirtualMachine(tvm.compile(source.ir_module, "llvm"), tvm.cpu())
        wanted = machine["main"](*map(tvm.runtime.tensor, arrays.values()))
    except (RuntimeError, ValueError) as error:
        reason = f"TVM cannot run it: {str(error).strip().splitlines()[-1]:.200}"
        warnings.warn(f"{source.label} was not verified: {reason}", SparsecWarning, stacklevel=5)
        return Report(skipped=reason)
    tolerances = Tolerances(Uses(source), options.weights, options.precision)
    ours = {port.name: array for port, array in zip(source.outputs, got, strict=True)}
    theirs = with_hidden_zeroed(module, arrays, ours, {name: x.numpy() for name, x in zip(ours, wanted, strict=True)})
    differences = tuple(tolerances.compare(name, ours[name], theirs[name]) for name in ours)
    for difference in differences:
        if not difference.passed:
            raise VerificationError(f"the output {difference.name!r} differs from TVM's: {difference.detail}")
    return Report(differences, ({name: array.shape for name, array in arrays.items()},))
