"""The processors that code is generated for, and what this machine is."""

import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from sparsec.errors import OptionError

KIB = 1024


@dataclass(frozen=True)
class Cpu:
    """All that a schedule or the cost model knows of a processor."""

    arch: str
    triple: str
    llvm_cpu: str
    features: tuple[str, ...]  # required to run, as /proc/cpuinfo spells them
    lanes: int  # fp32 values in a vector register
    registers: int
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    llvm_features: tuple[str, ...] = ()  # beyond those of llvm_cpu


@dataclass(frozen=True)
class Gpu:
    arch: str  # "sm_90"


_X86 = "x86_64-linux-gnu"
_ARM = "aarch64-linux-gnu"
_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Within one triple, later entries are faster.
CPUS = {
    cpu.arch: cpu
    for cpu in (
        Cpu("x86-64-v2", _X86, "x86-64-v2", _V2, 4, 16),
        Cpu("x86-64-v3", _X86, "x86-64-v3", _V3, 8, 16),
        Cpu("x86-64-v4", _X86, "x86-64-v4", _V4, 16, 32, l2_bytes=1024 * KIB),
        Cpu("x86-64-v4-vnni", _X86, "x86-64-v4", (*_V4, "avx512_vnni"), 16, 32, 32 * KIB, 1024 * KIB, ("+avx512vnni",)),
        Cpu("aarch64", _ARM, "generic", ("asimd",), 4, 32, 64 * KIB, llvm_features=("+neon",)),
        Cpu("aarch64-dotprod", _ARM, "generic", ("asimd", "asimddp"), 4, 32, 64 * KIB, 512 * KIB, ("+neon", "+dotprod")),
    )
}


def find_cpu(arch: str | None) -> Cpu:
    """The named processor, or this machine's."""
    if arch is None:
        return host_cpu()
    if arch not in CPUS:
        raise OptionError(f"unknown CPU architecture {arch!r}; choose from {', '.join(CPUS)}")
    return CPUS[arch]


def host_cpu() -> Cpu:
    features = host_features()
    usable = [cpu for cpu in CPUS.values() if cpu.triple == host_triple() and features.issuperset(cpu.features)]
    if not usable:
        raise OptionError(f"this {platform.machine()} processor is not supported; name one of {', '.join(CPUS)} as arch")
    best = usable[-1]
    return replace(best, l1_bytes=_cache_bytes(1) or best.l1_bytes, l2_bytes=_cache_bytes(2) or best.l2_bytes)


def host_triple() -> str:
    return f"{platform.machine()}-{platform.system().lower()}-gnu"


def host_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return frozenset(next(listed, "").split())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _cache_bytes(level: int) -> int | None:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if int((cache / "level").read_text()) == level and (cache / "type").read_text().strip() != "Instruction":
                return int((cache / "size").read_text().strip().removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return None
