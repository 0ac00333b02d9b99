"""The processors that code is generated for. Kernels ask for widths and counts, never for an instruction set."""

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from trunkline.errors import Fail


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int
    """32-bit values in a vector register."""
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_halves(self) -> bool:
        """Between float16 and float32, without a library call."""
        return self.name != "sse2"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _X86, "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2,+fma", 16, 32),
        Target("avx2", _X86, "x86-64-v3", "+avx2,+fma", 8, 16),
        Target("sse2", _X86, "x86-64", "+sse2", 4, 16),
        Target("neon", _ARM, "generic", "+neon", 4, 32),
    )
}
"""Best first, each with the least that it needs."""

BYTE_DOT_TARGETS = {
    name: replace(TARGETS[base], name=name, features=f"{TARGETS[base].features},+{name}")
    for name, base in (("avx512vnni", "avx512"), ("avxvnni", "avx2"), ("dotprod", "neon"))
}
"""The same with an instruction that sums products of bytes. They differ only in 8-bit products."""

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def current_target() -> Target:
    """The host, or the lesser target that `TRUNKLINE_CPU_TARGET` names."""
    return _chosen(os.environ.get("TRUNKLINE_CPU_TARGET", ""))


@cache
def _host_features() -> dict[str, bool]:
    present = dict(llvm.get_host_cpu_features())
    if llvm.get_process_triple().startswith("aarch64") and "linux" in llvm.get_process_triple():
        present["dotprod"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)  # LLVM does not look for it
    return present


@cache
def runnable_targets(byte_dots: bool = False) -> list[Target]:
    arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    present = _host_features() | {"neon": arm}
    return [
        target
        for target in (TARGETS | (BYTE_DOT_TARGETS if byte_dots else {})).values()
        if target.is_x86 != arm and all(present.get(feature[1:]) for feature in target.features.split(","))
    ]


@cache
def _chosen(name: str) -> Target:
    runnable = {target.name: target for target in runnable_targets(byte_dots=True)}
    if name and name not in runnable:
        raise Fail(f"TRUNKLINE_CPU_TARGET is {name!r}, but this processor runs only {list(runnable)}")
    base = runnable[name] if name else runnable_targets()[0]
    host = ",".join(f"{'+' if present else '-'}{feature}" for feature, present in sorted(_host_features().items()))
    cpu, features = (base.cpu, base.features) if name else (llvm.get_host_cpu_name(), host)
    return Target(base.name, llvm.get_process_triple(), cpu, features, base.lanes, base.registers)
