import ctypes
import tempfile
from pathlib import Path

import pytest

from sparsec import OptionError, hardware
from sparsec.runtime import standalone, toolchain


def test_every_required_feature_can_be_detected():
    required = {feature for cpu in hardware.CPUS.values() for feature in cpu.features}
    assert required <= hardware.X86_FEATURES.keys() | hardware.ARM_FEATURES.keys()


def test_c_and_python_find_the_same_features():
    folder, triple = Path(standalone.__file__).parent, hardware.host_triple()
    code = toolchain.compile_c(
        folder / "loader/machine.c", triple, folder / "files/include", standalone.feature_macros()
    )
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(toolchain.link([code], "has_feature", triple))
        file.flush()
        has_feature = ctypes.CDLL(file.name).has_feature
    has_feature.restype = ctypes.c_bool
    known = hardware.X86_FEATURES.keys() | hardware.ARM_FEATURES.keys()
    assert {name for name in known if has_feature(name.encode())} == hardware.host_features() & known


def test_features_are_those_that_the_kernel_lists():
    known = hardware.X86_FEATURES.keys() | hardware.ARM_FEATURES.keys()
    assert hardware.host_features() & known == known & set(Path("/proc/cpuinfo").read_text().split())


def test_variants_come_fastest_first():
    assert [cpu.arch for cpu in hardware.find_cpus("x86-64-v2, x86-64-v4,x86-64-v2")] == ["x86-64-v4", "x86-64-v2"]
    with pytest.raises(OptionError, match="both x86 and Arm"):
        hardware.find_cpus("x86-64-v3,aarch64")


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, [8, 3]),
        ("0::/not/mounted/here", {"cpu.max": "50000 100000"}, [0]),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, [4]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("4:cpuset:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, groups, files, quotas):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(hardware.cgroup_quotas(tmp_path)) == quotas


def test_a_quota_under_one_core_still_gives_one_thread(monkeypatch):
    monkeypatch.setattr(hardware, "cgroup_quotas", lambda: [0])
    assert hardware.thread_count(None) == 1


@pytest.mark.parametrize(
    ("vendor", "family", "flags", "core"),
    [
        ("AuthenticAMD", 23, "avx2", "zen2"),
        ("AuthenticAMD", 25, "avx2", ""),
        ("AuthenticAMD", 25, "avx2 avx512_bf16", "zen4"),
        ("AuthenticAMD", 26, "avx2 avx512_bf16", "zen5"),
        ("GenuineIntel", 6, "avx2 avx512_bf16", ""),
    ],
)
def test_cores_with_prices_of_their_own_are_recognised(vendor, family, flags, core):
    assert hardware.core_of(f"vendor_id\t: {vendor}\ncpu family\t: {family}\nflags\t\t: {flags}\n") == core
