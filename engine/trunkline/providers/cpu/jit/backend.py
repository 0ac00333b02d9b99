"""All that needs LLVM itself. Loading it takes 50 MiB, so this module is only imported when the cache has a miss."""

import ctypes
import mmap
import re
from functools import cache

import llvmlite.binding as llvm

_FIELDS = r"(?:[A-Z].*\n)*?"
_UNCHANGED_MAPPING = re.compile(
    rf"^(\w+)-(\w+) r-.p .*libllvmlite.*\n{_FIELDS}Anonymous: +0 kB\n{_FIELDS}Swap: +0 kB", re.MULTILINE
)
"""Pages that the loader relocated are read-only too, and count as anonymous or as swapped out."""

_madvise = ctypes.CDLL(None).madvise


def host() -> tuple[str, dict[str, bool]]:
    """The processor's name and features."""
    return llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features())


def compiled(text: str, triple: str, cpu: str, features: str) -> bytes:
    machine = _machine(triple, cpu, features)
    _unmap_pages()
    # Kernels choose their own vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        _unmap_pages()
        code = machine.emit_object(module)
    _unmap_pages()
    return code


@cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _unmap_pages() -> None:
    """LLVM's own code would stay resident for the life of the process. The file gives it back when it is next run."""
    for start, end in _read_only_ranges():
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _read_only_ranges() -> list[tuple[int, int]]:
    with open("/proc/self/smaps", errors="replace") as mappings:
        return [(int(start, 16), int(end, 16)) for start, end in _UNCHANGED_MAPPING.findall(mappings.read())]
