"""The CPU provider: kernels generated with LLVM, run on the process's one thread pool."""

from trunkline.providers.cpu.cores import default_thread_count
from trunkline.providers.cpu.provider import CpuProvider

__all__ = ["CpuProvider", "default_thread_count"]
