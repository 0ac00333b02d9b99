"""From a function's text to its address, through a cache of object code."""

import ctypes
import hashlib
import threading
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from trunkline import cache as disk
from trunkline.forking import no_fork
from trunkline.providers.cpu.jit.function import NAME, Function
from trunkline.providers.cpu.jit.target import Target, current_target

_addresses: dict[str, int] = {}
_lock = threading.Lock()


def load(function: Function) -> int:
    """The address of the compiled function. Equal functions are compiled once, and stay for the life of the process."""
    text = function.text()
    source = f"{llvmlite.__version__}{function.target}{_addressing(function.target)}{text}"
    name = "k" + hashlib.sha256(source.encode()).hexdigest()[:40]
    if name not in _addresses:
        with no_fork(), _lock:
            if name not in _addresses:
                _addresses[name] = _link(name, text.replace(NAME, f"@{name}"), function.target)
    return _addresses[name]


def object_code(text: str, target: Target) -> bytes:
    machine = _machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Kernels choose their own vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _link(name: str, text: str, target: Target) -> int:
    if (code := disk.read("kernels", name)) is None:
        code = object_code(text, target)
        disk.write("kernels", name, code)
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def _addressing(target: Target) -> dict[str, str]:
    """On x86 the linker may map code and constants over 2 GiB apart. On Arm it reserves one block for both."""
    return {"reloc": "static", "codemodel": "large"} if target.is_x86 else {"reloc": "pic", "codemodel": "small"}


def _new_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True, **_addressing(target)
    )


_machine = cache(_new_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(current_target()))
    # Never disposed of, even at exit: the pool's threads are still inside its code.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
