"""Build each variant's library, and gather the libraries, the weights and the manifest into a Module."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm import relax

from sparsec import ir, progress
from sparsec.backend import host, llvm
from sparsec.backend.caches import with_lent_caches
from sparsec.backend.generator import Generator
from sparsec.backend.host import Signature
from sparsec.backend.weights import Weights
from sparsec.errors import ModuleError
from sparsec.runtime import storage, toolchain
from sparsec.runtime.manifest import WEIGHTS, Decoder, Layer, Manifest, Padding, Port, Variant
from sparsec.runtime.module import Module
from sparsec.version import __version__

_RUNTIME_SOURCES = ("module.c", "host.c", "memory.c", "threads.c")


@dataclass(frozen=True)
class Lowered:
    """A module whose `main` holds only kernel calls, `call_tir`, views, tuples, `match_cast` and `If`."""

    ir_module: tvm.IRModule
    generator: Generator
    layers: Sequence[Layer] = ()
    dump: Path | None = None  # a folder for the generated code
    decoder: Decoder | None = None
    general: Iterable[tvm.IRModule] = ()  # programs for the inputs that this one refuses
    padding: Padding | None = None


def build(
    ir_module: tvm.IRModule,
    generator: Generator,
    inputs: Sequence[Port] | None = None,
    outputs: Sequence[Port] | None = None,
    layers: Sequence[Layer] = (),
    threads: int | None = None,
) -> Module:
    """Without ports, inputs are named as `main`'s parameters, and outputs "output0", "output1" and so on."""
    own_inputs, own_outputs = ports_of(ir_module["main"])
    signature = Signature(inputs or own_inputs, outputs or own_outputs)
    return build_variants([Lowered(ir_module, generator, layers)], signature, threads)


def build_variants(
    variants: Iterable[Lowered],
    signature: Signature,
    threads: int | None = None,
    narrowed_weights: str | None = None,
    precision: int = 32,
) -> Module:
    """One module that holds the same model for several processors, the fastest first. They share equal weights."""
    built, contents, digests = [], dict[str, storage.Contents](), {}
    try:
        with tempfile.TemporaryFile(prefix="sparsec-") as file:
            weights = Weights(file)
            for lowered in variants:
                library, variant = _build_library(lowered, signature, weights)
                digest = storage.digest_of(library)
                name = storage.library_name(digest)
                contents[name], digests[name] = library, digest
                built.append(replace(variant, library=name))
            contents[WEIGHTS], digests[WEIGHTS] = weights.finish()
    except OSError as error:
        raise ModuleError(f"cannot write to the temporary folder: {error.strerror}; set TMPDIR to another") from error
    versions = {"sparsec": __version__, "tvm": tvm.__version__}
    inputs, outputs = tuple(signature.inputs), tuple(signature.outputs)
    manifest = Manifest(lowered.generator.name, inputs, outputs, tuple(built), digests, narrowed_weights, versions)
    feedable = signature.overridable if all(variant.programs > 1 for variant in built) else ()
    manifest = replace(
        manifest,
        overridable=tuple(feedable),
        not_overridable=dict(signature.refusals),
        precision=precision,
        metadata=signature.metadata,
    )
    return Module(storage.Stored(manifest, contents), threads)


def ports_of(main: relax.Function) -> tuple[list[Port], list[Port]]:
    inputs = [_port(parameter.name, parameter.ty) for parameter in main.params]
    return inputs, [_port(f"output{number}", result) for number, result in enumerate(host.results_of(main))]


def _port(name: str, tensor: relax.TensorType) -> Port:
    sizes = [None] * tensor.ndim if tensor.shape is None else tensor.shape.values
    return Port(name, str(tensor.dtype), [ir.describe_size(size) for size in sizes])


def _build_library(lowered: Lowered, signature: Signature, weights: Weights) -> tuple[bytes, Variant]:
    generator, cpu = lowered.generator, lowered.generator.host
    progress.report("writing weights")
    main = host.translate(lowered.ir_module, lowered.general, signature, weights)
    if lowered.dump:
        lowered.dump.mkdir(parents=True, exist_ok=True)
        (lowered.dump / "host.py").write_text(tvm.IRModule(main.functions).script())
    objects = [llvm.compile_host(main.functions, cpu), *generator.compile(main.needed, lowered.dump)]
    progress.report("linking")
    objects += [toolchain.compile_c(toolchain.NATIVE / name, cpu.triple) for name in _RUNTIME_SOURCES]
    library = toolchain.link(objects, "sparsec_module_*", cpu.triple)
    decoder = lowered.decoder and with_lent_caches(lowered.decoder, lowered.ir_module["main"])
    layers = tuple(lowered.layers)
    return library, Variant(
        generator.arch, cpu.triple, cpu.features, "", layers, main.kernels, decoder, main.programs, lowered.padding
    )
