"""A compiled model, used like an `onnxruntime.InferenceSession`."""

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sparsec import hardware
from sparsec.errors import InputError, ModuleError, OptionError
from sparsec.runtime import device, storage, tensors
from sparsec.runtime.decoder import find_decoder
from sparsec.runtime.library import ON_DEVICE, ON_HOST, Lent, Library, choose_variant, refusal
from sparsec.runtime.manifest import MANIFEST, Decoder, Layer, Metadata, Padding, Port
from sparsec.runtime.outputs import as_output
from sparsec.runtime.sparse import as_sparse_input


@dataclass(frozen=True)
class KernelTime:
    """One kernel of a timed call, in seconds since the call's first kernel began. A loop's runs of it add up."""

    symbol: str
    layers: tuple[str, ...]
    start: float
    end: float


class Module:
    """Made by `sparsec.compile` or `sparsec.load`. Any number of threads may call `run` at once."""

    def __init__(self, stored: storage.Stored, threads: int | None = None) -> None:
        self._stored = stored
        self._asked_threads = threads
        self._threads = hardware.thread_count(threads)
        self._variant = choose_variant(stored.manifest)
        self._inputs = stored.manifest.inputs
        self._outputs = stored.manifest.outputs
        self._positions = {port.name: position for position, port in enumerate(self._outputs)}
        self._opened: Library | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._variant.layers

    @property
    def target(self) -> str:
        return self._stored.manifest.target

    @property
    def arch(self) -> str:
        return self._variant.arch

    @property
    def narrowed_weights(self) -> str | None:
        """The `weights` option that it was compiled with."""
        return self._stored.manifest.narrowed_weights

    @property
    def precision(self) -> int:
        """The `precision` option that it was compiled with."""
        return self._stored.manifest.precision

    @property
    def padding(self) -> Padding | None:
        """Whether hidden tokens are `skipped`, and the `reason`. None if no self-attention has a padding mask."""
        return self._variant.padding

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def nbytes(self) -> int:
        """The size of the files that `save` writes."""
        return sum(map(len, self._stored.contents.values())) + len(self._stored.manifest.encode())

    def get_inputs(self) -> list[Port]:
        return [replace(port, shape=list(port.shape)) for port in self._inputs]

    def get_overridable_initializers(self) -> list[Port]:
        """The inputs that have a default in the file, which `run` takes but does not need."""
        return [replace(port, shape=list(port.shape)) for port in self._stored.manifest.overridable]

    def get_outputs(self) -> list[Port]:
        return [replace(port, shape=list(port.shape)) for port in self._outputs]

    def get_modelmeta(self) -> Metadata:
        metadata = self._stored.manifest.metadata
        return replace(metadata, custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_providers(self) -> list[str]:
        """Under onnxruntime's names, by which callers tell where to put the inputs."""
        return [*["CUDAExecutionProvider"] * (self.target == "cuda"), "CPUExecutionProvider"]

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any] | None = None,
        run_options: object = None,
    ) -> list[np.ndarray]:
        """The named outputs, or all of them, as arrays that the caller owns. `run_options` is ignored."""
        listed = output_names is None or (
            isinstance(output_names, Iterable) and not isinstance(output_names, str | bytes)
        )
        if input_feed is None or not listed:
            raise InputError("run takes a list of output names, or None, and then a dict of inputs")
        if output_names is None or not (output_names := list(output_names)):
            return self._call(input_feed, None)
        if unknown := [name for name in output_names if not isinstance(name, str) or name not in self._positions]:
            raise tensors.unknown_name("output", unknown[0], self._positions)
        outputs = self._call(input_feed, None)
        return [outputs[self._positions[name]] for name in output_names]

    def time_kernels(self, input_feed: Mapping[str, Any]) -> list[KernelTime]:
        """Run once, and tell when each kernel that ran began and ended."""
        marks = np.zeros((len(self._variant.kernels), 2))
        self._call(input_feed, marks)
        timed = [(kernel, mark) for kernel, mark in zip(self._variant.kernels, marks.tolist(), strict=True) if mark[1]]
        first = timed[0][1][0] if timed else 0.0
        return [KernelTime(kernel.symbol, kernel.layers, start - first, end - first) for kernel, (start, end) in timed]

    def with_threads(self, threads: int | None) -> "Module":
        """The same code and weights, with a thread pool of another size."""
        return Module(self._stored, threads)

    def trim(self) -> None:
        """Give back the memory that is kept between calls. Calls that are running keep theirs."""
        if (library := self._opened) and library.can_trim:
            library.exports.sparsec_module_trim(ctypes.c_void_p(library.handle))
        else:
            self._opened = None  # closing it frees the same, and the next call opens it again

    def save(self, path: str | os.PathLike[str], *, standalone: bool = False) -> None:
        """Write the module's folder. A standalone one also holds what Python and C need to run it without sparsec."""
        folder = _as_path(path)
        extras: Mapping[str, bytes] = {}
        if standalone:
            from sparsec.runtime.standalone import standalone_files

            extras = standalone_files(self._stored.manifest, self._variant.triple)
        storage.write(self._stored, folder, extras)

    def __reduce__(self) -> tuple[Callable[..., "Module"], tuple[Any, ...]]:
        return Module, (self._stored, self._asked_threads)

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._inputs, self._outputs))
        return f"<sparsec.Module {inputs} -> {outputs}, {len(self.layers)} layers, {self.arch}>"

    def _library(self) -> Library:
        """Opened at the first call, since a module that was compiled for another machine can still be saved.

        It takes no lock, which a fork could leave held: of several threads' libraries, the last one stays.
        """
        if self._opened is None:
            self._opened = Library(self._stored, self._variant, self._threads)
        return self._opened

    def _decoder(self) -> Decoder:
        """A module of format 1 does not say what its ports are for."""
        return self._variant.decoder or find_decoder(self._inputs, self._outputs)

    def _call(self, feed: Mapping[str, Any], marks: np.ndarray | None, last: int | None = None) -> list[np.ndarray]:
        """A decoder may give logits for only the `last` positions. The output for a lent cache is None."""
        library = self._library()
        try:
            values = [feed[port.name] for port in self._inputs]
            more = len(feed) > len(values)
        except (KeyError, IndexError, TypeError):
            raise self._wrong_names(feed) from None
        fed, overrides = self._overrides(feed) if more else ((), ())
        on_gpu = self.target != "cpu"
        request: list[int] = []
        for position, port in enumerate(self._inputs):  # `values` keeps each converted input alive during the call
            if type(values[position]) is Lent:
                request += values[position]
                continue
            if on_gpu and (resident := device.as_input(library, port, values[position])) is not None:
                values[position] = resident
                request += (resident.address, ON_DEVICE, *resident.shape)
                continue
            if port.sparse:
                array, shape = as_sparse_input(port, values[position])
            else:
                array = tensors.as_input(port, values[position])
                shape = array.shape
            values[position] = array
            request += (tensors.address(array), ON_HOST, *shape)
        reply = library.run(request, marks, last if self._variant.decoder else None, overrides)
        del fed  # alive until here
        outputs: list[Any] = []
        start = 0
        for position, port in enumerate(self._outputs):
            end = start + 2 + len(port.shape)
            if reply[start + 1] < 0:
                outputs.append(None)
                start = end
                continue
            shape = reply[start + 2 : end]
            if -1 in shape:  # the rank depends on the inputs
                shape = shape[: shape.index(-1)]
            tensor = reply[start], shape, tensors.numpy_dtype(port.dtype)
            on_device = reply[start + 1] == ON_DEVICE
            outputs.append(device.as_output(library, *tensor) if on_device else as_output(library, position, *tensor))
            start = end
        return outputs

    def _overrides(self, feed: Mapping[str, Any]) -> tuple[list[np.ndarray], list[int]]:
        """The fed initializers, and their words."""
        ports = self._stored.manifest.overridable
        fed = {port.name: tensors.as_input(port, feed[port.name]) for port in ports if port.name in feed}
        if len(feed) > len(self._inputs) + len(fed):
            raise self._wrong_names(feed)
        words: list[int] = []
        for port in ports:
            array = fed.get(port.name)
            words += [0] * (2 + len(port.shape)) if array is None else (tensors.address(array), ON_HOST, *array.shape)
        return list(fed.values()), words

    def _wrong_names(self, feed: object) -> InputError:
        manifest, names = self._stored.manifest, [port.name for port in self._inputs]
        if not isinstance(feed, Mapping):
            return InputError(f"the inputs must be a dict from {names} to arrays, not a {type(feed).__name__}")
        known = [*names, *(port.name for port in manifest.overridable)]
        if unknown := [name for name in feed if name not in known]:
            if reason := manifest.not_overridable.get(unknown[0]):
                advice = "Compile a file with the new value, or with no initializer for it"
                return InputError(f"the initializer {unknown[0]!r} cannot be fed: {reason}. {advice}")
            return tensors.unknown_name("input", unknown[0], known)
        return InputError(f"missing input {', '.join(repr(name) for name in names if name not in feed)}")


def load(path: str | os.PathLike[str], threads: int | None = None) -> Module:
    """Check a saved module's files and open it. A module is native code: load only those that you trust."""
    folder = _as_path(path)
    module = Module(storage.read(folder.parent if folder.name == MANIFEST else folder), threads)
    module._library()  # a module that cannot run here fails now, not at its first call
    return module


def why_not_runnable(module: Module) -> str | None:
    """None if the module can run on this machine."""
    try:
        module._library()
    except ModuleError as error:
        return refusal(module._variant) or str(error)
    return None


def with_draws_held(module: Module) -> Module:
    """Another handle of a random model, which draws the same numbers in every call."""
    held = module.with_threads(module.threads)
    library = held._library()
    library.exports.sparsec_module_hold_draws(ctypes.c_void_p(library.handle))
    return held


def has_general_programs(module: object) -> bool:
    return isinstance(module, Module) and module._variant.programs > 1


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise OptionError(f"a module's path must be a folder's name, not {path!r:.80}")
    return Path(os.fsdecode(path))
