"""From an ONNX file to a module: read, import, plan, lower, build, verify."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm

from sparsec import backend, description, progress
from sparsec.errors import SparsecError, SparsecWarning
from sparsec.frontend.models import Model, open_model
from sparsec.frontend.onnx.programs import General
from sparsec.frontend.onnx.source import Source
from sparsec.hardware import Cpu, Gpu
from sparsec.options import Options
from sparsec.passes import pipeline
from sparsec.passes.decoders.logits import last_logits
from sparsec.passes.find_layers import Findings
from sparsec.passes.manager import blaming, run_passes, write_ir
from sparsec.passes.select.sharing import share_with
from sparsec.plan import LayerPlan
from sparsec.runtime import toolchain
from sparsec.runtime.manifest import Decoder
from sparsec.runtime.module import Module, why_not_runnable
from sparsec.targets import Target, target_for
from sparsec.tuner.search import tune_formats
from sparsec.verify import Report
from sparsec.verify import verify as verify_module


@dataclass(frozen=True)
class Plan:
    """A model whose every layer has its format, for one processor. No code has been generated yet."""

    source: Source
    options: Options
    target: Target
    ir_module: tvm.IRModule
    layers: tuple[LayerPlan, ...]
    imported: tvm.IRModule  # before any pass
    findings: Findings

    @property
    def device(self) -> Cpu | Gpu:
        return self.target.device


@dataclass(frozen=True)
class Compiled:
    module: Module
    report: Report | None  # None when verification is off
    layers: tuple[LayerPlan, ...]  # of the variant that `module.layers` describes


def compile(
    model: Model,
    target: str = "cpu",
    arch: str | Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    format: str = "auto",
    layer_formats: Mapping[str, str] | None = None,
    fuse: bool = True,
    tune: bool = False,
    threads: int | None = None,
    verify: bool = True,
    *,
    inputs: Mapping[str, Any] | None = None,
    weights: str | None = None,
    sparse_inputs: Sequence[str] | None = None,
    tune_budget: float = Options.tune_budget,
    rpc: str | None = None,
    dump_ir: str | os.PathLike[str] | None = None,
    precision: int = 32,
    skip_padding: bool = False,
) -> Module:
    """Compile ONNX (a path, bytes or a proto), a Relax or PyTorch module, or a Hugging Face folder or "hf:NAME".

    Args:
        target: "cpu" or "cuda".
        arch: the processor, such as "x86-64-v3", "aarch64" or "sm_90", or a list of them. None means this machine's.
        input_shapes: shapes to fix. Dimensions that are not fixed here stay dynamic.
        format: "auto", or one storage format for every layer that it can hold.
        layer_formats: a format for the layers whose names match each glob.
        fuse: whether a layer's bias, activation, residual and norm join its kernel.
        tune: choose formats by measuring, for at most `tune_budget` seconds, here or on the TVM RPC server `rpc`.
        threads: None means the cores that this process may use.
        verify: compare with onnxruntime before returning, on `inputs` or else on generated ones.
        inputs: real inputs. A PyTorch module is exported on them.
        weights: "fp16", "bf16" or "int8" narrows the stored weights, which changes the answers a little.
        sparse_inputs: the inputs that `run` takes as scipy.sparse matrices.
        dump_ir: a folder to write the IR into after each pass.
        precision: 16 or 8 lets layers multiply in so many bits, which is faster and changes the answers a little.
        skip_padding: do not compute the tokens that the attention mask hides. Their outputs are zero.
    """
    arguments = {name: value for name, value in locals().items() if name not in ("model", "inputs")}
    return compile_model(model, Options(**arguments), inputs).module


def compile_model(
    model: Model,
    options: Options,
    inputs: Mapping[str, Any] | None = None,
    inspect: Callable[[Plan], object] = lambda plan: None,
) -> Compiled:
    """`inspect` is shown the plan that `module.layers` describes."""
    targets = [target_for(options, device) for device in options.devices()]
    for target in targets:  # now, not after minutes of work
        toolchain.find_compiler(target.generator.host.triple)
    source, inputs = open_model(model, inputs, options.input_shapes)
    plans = [plan(source, options, target) for target in targets]
    module = build(*plans)
    own = next(planned for planned in plans if planned.device.arch == module.arch)
    inspect(own)
    layers = own.layers
    if options.skip_padding and not (module.padding and module.padding.skipped):
        reason = module.padding.reason if module.padding else "no fused self-attention has a padding mask"
        warnings.warn(f"skip_padding has no effect on {source.label}: {reason}", SparsecWarning, stacklevel=3)
    del plans, own  # onnxruntime needs the room
    source.release()
    return Compiled(module, _verify(source, module, options, inputs) if options.verify else None, layers)


def plan(model: Model, options: Options, target: Target | Cpu | Gpu | None = None) -> Plan:
    """For the given target or processor, or else the fastest that the options name."""
    source, target = open_model(model)[0], target if isinstance(target, Target) else target_for(options, target)
    progress.report("importing")
    with blaming("importing"):
        imported = source.imported(options)
    write_ir(imported, options.dump_ir, "0-imported")
    findings, tuning = Findings(), [tune_formats(options, target)] if options.tune else []
    passes = pipeline.planning_passes(options, target, tuning, findings)
    planned = run_passes(imported, passes, "planning", _dump(options, target.device, "1-planning"))
    return Plan(source, options, target, planned, pipeline.layer_plans(planned), imported, findings)


def build(*plans: Plan) -> Module:
    """One module, with a variant for each plan. They are of one model, the fastest processor first."""
    source, options = plans[0].source, plans[0].options
    with blaming("importing"):
        general = source.general_programs(options, plans[0].imported)
    signature = description.signature_of(plans[0], general)
    decoder = description.decoder_of(plans[0], signature)
    variants = (replace(_lower(planned, decoder), general=_lower_general(planned, general)) for planned in plans)
    with blaming("generating code"):
        return backend.build_variants(variants, signature, options.threads, options.weights, options.precision)


def _lower(planned: Plan, decoder: Decoder | None) -> backend.Lowered:
    options, device = planned.options, planned.device
    passes = [*([last_logits(decoder.logits)] if decoder else []), *pipeline.lowering_passes(options, planned.target)]
    lowered = run_passes(planned.ir_module, passes, "lowering", _dump(options, device, "2-lowering"))
    return backend.Lowered(
        lowered,
        planned.target.generator,
        description.layer_table(planned),
        _dump(options, device, "3-code"),
        decoder,
        padding=description.padding(planned),
    )


def _lower_general(usual: Plan, general: General) -> Iterator[tvm.IRModule]:
    """One at a time, since each holds packed weights. The module is still of use without one that cannot compile."""
    options, target = usual.options, usual.target
    for number, program in enumerate(general.programs, 1):
        passes = pipeline.planning_passes(options, target, [share_with(usual.ir_module, options, target)])
        passes += pipeline.lowering_passes(options, target)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SparsecWarning)  # the usual program has given them
                lowered = run_passes(program, passes, "generalising", _dump(options, usual.device, f"general-{number}"))
        except SparsecError as error:
            message = f"the module will refuse some sizes or initializers that onnxruntime takes. For those, {error}"
            warnings.warn(message, SparsecWarning, stacklevel=2)
            continue
        yield lowered


def _verify(source: Source, module: Module, options: Options, inputs: Mapping[str, Any] | None) -> Report:
    if reason := why_not_runnable(module):
        message = f"{source.label} was not verified: {reason}. Run `sparsec verify` where the module can run"
        warnings.warn(message, SparsecWarning, stacklevel=4)
        return Report(skipped=reason)

    def rebuild(part: Source) -> Module:
        return build(plan(part, replace(options, arch=module.arch, tune=False, dump_ir=None)))

    return verify_module(source, module, inputs, weights=options.weights, rebuild=rebuild)


def _dump(options: Options, device: Cpu | Gpu, stage: str) -> Path | None:
    variant = device.arch if len(options.devices()) > 1 else ""
    return options.dump_ir and options.dump_ir / variant / stage
