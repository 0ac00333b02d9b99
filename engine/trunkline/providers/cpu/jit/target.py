"""The processors that code is generated for. Kernels ask for widths and counts, never for an instruction set."""

import ctypes
import json
import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite
import numpy as np
from blake3 import blake3

from trunkline import cache as disk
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


def _extended(**bases: str) -> dict[str, Target]:
    return {
        name: replace(TARGETS[base], name=name, features=f"{TARGETS[base].features},+{name}")
        for name, base in bases.items()
    }


BYTE_DOT_TARGETS = _extended(avx512vnni="avx512", avxvnni="avx2", dotprod="neon")
"""The same with an instruction that sums products of bytes. They differ only in 8-bit products."""
BFLOAT16_TARGETS = _extended(avx512bf16="avx512", bf16="neon")

_ARM_CAPABILITIES = {"dotprod": (16, 20), "bf16": (26, 14)}
"""Which entry of the auxiliary vector, and which bit. LLVM does not look for these."""
_ON_ARM = os.uname().machine == "aarch64"
_IDENTIFYING = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ")


def current_target() -> Target:
    """The host, or the lesser target that `TRUNKLINE_CPU_TARGET` names."""
    return _chosen(os.environ.get("TRUNKLINE_CPU_TARGET", ""))


@cache
def _host() -> tuple[str, dict[str, bool]]:
    """The processor's name and features, which LLVM is asked for once on each kind of machine."""
    key = "host" + blake3(_fingerprint().encode()).hexdigest(20)
    if (answer := disk.read("kernels", key)) is None:
        from trunkline.providers.cpu.jit import backend

        disk.write("kernels", key, answer := json.dumps(backend.host()).encode())
    cpu, present = json.loads(answer)
    if _ON_ARM:
        entry = ctypes.CDLL(None).getauxval
        present |= {name: bool(entry(number) >> bit & 1) for name, (number, bit) in _ARM_CAPABILITIES.items()}
    return cpu, present


def _fingerprint() -> str:
    """Linux's description of the processor, and NumPy's, which is the true one under an emulator."""
    with open("/proc/cpuinfo") as lines:
        described = sorted({line for line in lines if line.startswith(_IDENTIFYING)})
    return f"{llvmlite.__version__}{described}{np.show_config('dicts')['SIMD Extensions']}"


@cache
def runnable_targets(byte_dots: bool = False, bfloat16: bool = False) -> list[Target]:
    present = _host()[1] | {"neon": _ON_ARM}
    return [
        target
        for target in (
            TARGETS | (BYTE_DOT_TARGETS if byte_dots else {}) | (BFLOAT16_TARGETS if bfloat16 else {})
        ).values()
        if target.is_x86 != _ON_ARM and all(present.get(feature[1:]) for feature in target.features.split(","))
    ]


@cache
def _chosen(name: str) -> Target:
    runnable = {target.name: target for target in runnable_targets(byte_dots=True, bfloat16=True)}
    if name and name not in runnable:
        raise Fail(f"TRUNKLINE_CPU_TARGET is {name!r}, but this processor runs only {list(runnable)}")
    base = runnable[name] if name else runnable_targets()[0]
    cpu, present = _host()
    features = ",".join(f"{'+' if has else '-'}{feature}" for feature, has in sorted(present.items()))
    return base if name else replace(base, cpu=cpu, features=features)
