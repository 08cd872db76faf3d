"""The machine whose GPU runs the trials. A CUDA module's clock counts the GPU's own time, with a cold cache."""

import os
import platform

import tvm
from tvm import relax

from sparsec import backend, hardware
from sparsec.runtime.module import why_not_runnable
from sparsec.targets import Target
from sparsec.tuner.machines import Machine, RemoteMachine, ThisMachine


def gpu_machine(rpc: str | None, target: Target) -> Machine | None:
    """None if this machine is meant and has no such GPU. A server that has none fails its first trial."""
    if not rpc and why_not_runnable(backend.build(_identity(), target.generator)):
        return None
    machine = RemoteMachine(rpc, hardware.host_cpu()) if rpc else ThisMachine()
    machine.name = f"the GPU of {rpc or platform.node()} {os.environ.get('CUDA_VISIBLE_DEVICES', '')}".strip()
    return machine


def _identity() -> tvm.IRModule:
    x, builder = relax.Var("x", relax.TensorType([1], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(x)
    return builder.get()
