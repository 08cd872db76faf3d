"""The processors that code is generated for, and what this machine is."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from sparsec.errors import OptionError

KIB = 1024
MOST_THREADS = 1024
DEFAULT_GPU = "sm_80"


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
    core: str = field(default="", repr=False)  # of this machine, where it differs from the usual one


@dataclass(frozen=True)
class Gpu:
    arch: str  # "sm_90", or several: "sm_80,sm_90"

    @property
    def architectures(self) -> list[str]:
        """The oldest first."""
        return sorted(self.arch.split(","), key=_generation)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"


_X86 = "x86_64-linux-gnu"
_ARM = "aarch64-linux-gnu"
_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_V4_BF16 = (*_V4, "avx512_vnni", "avx512_bf16")
_WIDE = ("-prefer-256-bit",)  # or LLVM splits each run of 512-bit stores in halves
_VNNI = (*_WIDE, "+avx512vnni")

# The C loader is built with these two tables, so a feature is written down only here.
# For each: CPUID's leaf, subleaf, register and bit, and the registers that the system must save, as bits of XCR0.
_EAX, _EBX, _ECX = 0, 1, 2
_XMM, _YMM, _ZMM = 0, 0x06, 0xE6
X86_FEATURES = {
    name: (leaf, subleaf, register, bit, saved)
    for leaf, subleaf, register, saved, bits in (
        (1, 0, _ECX, _XMM, {"ssse3": 9, "cx16": 13, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23}),
        (1, 0, _ECX, _YMM, {"fma": 12, "avx": 28, "f16c": 29}),
        (7, 0, _EBX, _XMM, {"bmi1": 3, "bmi2": 8, "sha_ni": 29}),
        (7, 0, _EBX, _YMM, {"avx2": 5}),
        (7, 0, _EBX, _ZMM, {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
        (7, 0, _ECX, _ZMM, {"avx512_vnni": 11}),
        (7, 1, _EAX, _YMM, {"avx_vnni": 4}),
        (7, 1, _EAX, _ZMM, {"avx512_bf16": 5}),
        (0x80000001, 0, _ECX, _XMM, {"abm": 5}),
    )
    for name, bit in bits.items()
}
_GLIBC_LEAVES = {(1, 0): 0, (7, 0): 1, (0x80000001, 0): 2, (7, 1): 6}  # its numbers for them
ARM_FEATURES = {"asimd": 1, "sha2": 6, "asimddp": 20}  # bits of AT_HWCAP
_AT_HWCAP = 16

# Within one triple, later entries are faster.
CPUS = {
    cpu.arch: cpu
    for cpu in (
        Cpu("x86-64-v2", _X86, "x86-64-v2", _V2, 4, 16),
        Cpu("x86-64-v3", _X86, "x86-64-v3", _V3, 8, 16),
        Cpu("x86-64-v3-vnni", _X86, "x86-64-v3", (*_V3, "avx_vnni"), 8, 16, llvm_features=("+avxvnni",)),
        Cpu("x86-64-v4", _X86, "x86-64-v4", _V4, 16, 32, 32 * KIB, 1024 * KIB, _WIDE),
        Cpu("x86-64-v4-vnni", _X86, "x86-64-v4", (*_V4, "avx512_vnni"), 16, 32, 32 * KIB, 1024 * KIB, _VNNI),
        Cpu("x86-64-v4-bf16", _X86, "x86-64-v4", _V4_BF16, 16, 32, 32 * KIB, 1024 * KIB, (*_VNNI, "+avx512bf16")),
        Cpu("aarch64", _ARM, "generic", ("asimd",), 4, 32, 64 * KIB, llvm_features=("+neon",)),
        Cpu(
            "aarch64-dotprod", _ARM, "generic", ("asimd", "asimddp"), 4, 32, 64 * KIB, 512 * KIB, ("+neon", "+dotprod")
        ),
    )
}


def find_cpus(arch: str | None, precision: int = 32) -> list[Cpu]:
    """Those of a list such as "x86-64-v3,x86-64-v4", the fastest first."""
    if arch is None:
        return [host_cpu(precision)]
    named = [find_cpu(name.strip()) for name in arch.split(",")]
    if len({cpu.triple for cpu in named}) > 1:
        raise OptionError(f"one module cannot hold both x86 and Arm code; compile one for each of {arch!r}")
    return [cpu for cpu in reversed(CPUS.values()) if cpu in named]


def find_gpu(arch: str | None) -> Gpu:
    names = [name.strip() for name in (DEFAULT_GPU if arch is None else arch).split(",")]
    for name in names:
        if not re.fullmatch(r"sm_\d{2,3}a?", name):
            raise OptionError(f"unknown GPU architecture {name!r}; name one such as sm_80 or sm_90")
        if _generation(name) < _generation(DEFAULT_GPU):
            raise OptionError(f"the GPU architecture {name} is too old; sparsec needs {DEFAULT_GPU} (Ampere) or later")
    return Gpu(",".join(dict.fromkeys(names)))


def _generation(architecture: str) -> int:
    return int(architecture.strip("sm_a"))


def find_cpu(arch: str | None) -> Cpu:
    """The named processor, or this machine's."""
    if arch is None:
        return host_cpu()
    if arch not in CPUS:
        hint = "; a GPU needs the target cuda" if arch.startswith("sm_") else ""
        raise OptionError(f"unknown CPU architecture {arch!r}; choose from {', '.join(CPUS)}{hint}")
    return CPUS[arch]


def host_cpu(precision: int = 32) -> Cpu:
    """A module does not demand bf16 of the machines that it runs on unless its precision may use that."""
    features = host_features() - ({"avx512_bf16"} if precision == 32 else set())
    usable = [cpu for cpu in CPUS.values() if cpu.triple == host_triple() and features.issuperset(cpu.features)]
    if not usable:
        raise OptionError(
            f"this {platform.machine()} processor is not supported; name one of {', '.join(CPUS)} as arch"
        )
    best = usable[-1]
    l1_bytes, l2_bytes = _cache_bytes(1) or best.l1_bytes, _cache_bytes(2) or best.l2_bytes
    return replace(best, l1_bytes=l1_bytes, l2_bytes=l2_bytes, core=core_of(_read(Path("/proc/cpuinfo"))))


def core_of(cpuinfo: str) -> str:
    """Zen 2 and those before it multiply integers on one pipe. "zen5" stands for later ones too."""
    if not (amd := re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", cpuinfo)):
        return ""
    if "avx512_bf16" in cpuinfo:
        return "zen4" if int(amd[1]) == 0x19 else "zen5"
    return "zen2" if int(amd[1]) == 0x17 else ""


def host_triple() -> str:
    return f"{platform.machine()}-{platform.system().lower()}-gnu"


@cache
def host_features() -> frozenset[str]:
    """Asks the C library first: /proc may be absent, and under an emulator it describes the machine underneath."""
    libc = ctypes.CDLL(None)
    if read_leaf := getattr(libc, "__x86_get_cpuid_feature_leaf", None):
        read_leaf.restype = ctypes.POINTER(ctypes.c_uint32 * 8)  # four registers as reported, then as usable
        return frozenset(
            name
            for name, (leaf, subleaf, register, bit, _) in X86_FEATURES.items()
            if read_leaf(_GLIBC_LEAVES[leaf, subleaf])[0][4 + register] >> bit & 1
        )
    if host_triple() == _ARM:
        return frozenset(name for name, bit in ARM_FEATURES.items() if libc.getauxval(_AT_HWCAP) >> bit & 1)
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return frozenset(next(listed, "").split())


def thread_count(threads: int | None) -> int:
    """What the user asked for, or else the cores that this process may use."""
    if threads is None:
        return usable_cores()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MOST_THREADS:
        raise OptionError(f"threads must be a whole number from 1 to {MOST_THREADS}, or None; got {threads!r}")
    return int(threads)


def usable_cores() -> int:
    """The affinity mask, cut down to a container's CPU quota."""
    return max(1, min(len(os.sched_getaffinity(0)), MOST_THREADS, *cgroup_quotas()))


def cgroup_quotas(root: Path = Path("/")) -> Iterator[int]:
    """In whole cores, for this process's control group and each one above it, under cgroup v2 or v1."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = mount / ("cpu" if controllers else "") / level.relative_to(level.anchor)
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() for word in words):
                yield int(words[0]) // int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cache_bytes(level: int) -> int | None:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if int((folder / "level").read_text()) == level and (folder / "type").read_text().strip() != "Instruction":
                return int((folder / "size").read_text().strip().removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return None
