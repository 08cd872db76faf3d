"""Where trials run: this machine, or one behind a TVM RPC server."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from sparsec import hardware
from sparsec.errors import OptionError
from sparsec.hardware import Cpu
from sparsec.runtime import storage, toolchain
from sparsec.runtime.manifest import WEIGHTS
from sparsec.runtime.module import Module
from sparsec.targets import Target

Stopwatch = Callable[[int, int], list[float]]  # (runs, bytes to read before each) to the seconds in the layer's kernels

_LINE = 64
_STOPWATCH = Path(__file__).with_name("stopwatch.c")
_CPUINFO_BYTES = 8192


class Machine(ABC):
    name: str  # of its processor

    @abstractmethod
    def can_run(self, cpu: Cpu) -> bool: ...

    @abstractmethod
    def load(self, module: Module, feed: Mapping[str, np.ndarray]) -> Stopwatch: ...


class ThisMachine(Machine):
    def __init__(self) -> None:
        self.name = _processor_name(Path("/proc/cpuinfo").read_text())
        self._others = np.ones(0, np.uint8)

    def can_run(self, cpu: Cpu) -> bool:
        return cpu.triple == hardware.host_triple() and hardware.host_features().issuperset(cpu.features)

    def load(self, module: Module, feed: Mapping[str, np.ndarray]) -> Stopwatch:
        def once(evicted: int) -> float:
            if len(self._others) < evicted:
                self._others = np.ones(evicted, np.uint8)
            self._others[:evicted:_LINE].max(initial=0)
            return sum(kernel.end - kernel.start for kernel in module.time_kernels(feed) if kernel.layers)

        module.run(None, feed)
        return lambda runs, evicted: [once(evicted) for _ in range(runs)]


class RemoteMachine(Machine):
    """The server needs only TVM: it is sent a small library that opens each trial and times it."""

    def __init__(self, address: str, cpu: Cpu) -> None:
        from tvm import rpc

        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise OptionError(f"rpc must be host:port, such as localhost:9090; got {address!r}")
        self._address = address
        with self._talking("cannot connect to", "start one with `python -m tvm.exec.rpc_server`"):
            self._session = rpc.connect(host.strip("[]"), int(port))
        library = toolchain.link([toolchain.compile_c(_STOPWATCH, cpu.triple)], "__tvm_ffi_*", cpu.triple)
        with self._talking(f"cannot run code for {cpu.triple} on", "name that machine's processor as arch"):
            self._session.upload(bytearray(library), "sparsec_stopwatch.so")
            self._library = self._session.load_module("sparsec_stopwatch.so")
            text = self._send(np.zeros(_CPUINFO_BYTES, np.uint8))
            self._library["describe"](text)
            cpuinfo = text.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        self.name, self._words = _processor_name(cpuinfo), set(cpuinfo.split())

    def can_run(self, cpu: Cpu) -> bool:
        return self._words.issuperset(cpu.features)

    def load(self, module: Module, feed: Mapping[str, np.ndarray]) -> Stopwatch:
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            module.save(Path(folder, "trial"))
            stored = storage.read(Path(folder, "trial"))
        (variant,) = stored.manifest.variants
        counted = np.array([bool(kernel.layers) for kernel in variant.kernels])
        files = [np.frombuffer(stored.contents[name], np.uint8) for name in (variant.library, WEIGHTS)]
        with self._talking("lost", "check that it is running"):
            tensors = [self._send(array) for array in (*files, *feed.values())]

        def time(runs: int, evicted: int) -> list[float]:
            with self._talking("lost", "check that it is running"):
                marks = self._send(np.zeros((runs, len(counted), 2)))
                self._library["time_trial"](marks, evicted, *tensors)
                seconds = np.diff(marks.numpy())[:, counted, 0].sum(axis=1)
            if not seconds.all():
                raise OptionError(f"a trial did not run on {self._address}; its server must be able to load libraries")
            return list(seconds)

        return time

    def _send(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(array, self._session.cpu())

    @contextmanager
    def _talking(self, trouble: str, advice: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:
            said = (str(error).strip().splitlines() or [""])[-1]
            raise OptionError(f"{trouble} the RPC server {self._address}; {advice}. TVM said: {said:.200}") from error


def cpu_machine(rpc: str | None, target: Target) -> Machine | None:
    """None if it cannot run the target's code."""
    machine = RemoteMachine(rpc, target.generator.host) if rpc else ThisMachine()
    return machine if machine.can_run(target.generator.host) else None


def _processor_name(cpuinfo: str) -> str:
    first = cpuinfo.partition("\n\n")[0]
    return ", ".join(re.findall(r"^(?:model name|model|cache size|CPU implementer|CPU part)\s*: (.*)", first, re.M))
