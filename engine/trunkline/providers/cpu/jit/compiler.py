"""From a function's text to its address, through a cache of object code."""

import threading

import llvmlite
from blake3 import blake3

from trunkline import cache as disk
from trunkline.forking import no_fork
from trunkline.providers.cpu.jit.function import NAME, Function
from trunkline.providers.cpu.jit.linker import link
from trunkline.providers.cpu.jit.target import Target

_addresses: dict[str, int] = {}
_lock = threading.Lock()


def load(function: Function) -> int:
    """The address of the compiled function. Equal functions are compiled once, and stay for the life of the process."""
    text = function.text()
    name = "k" + blake3(f"{llvmlite.__version__}{function.target}{text}".encode()).hexdigest(20)
    if name not in _addresses:
        with no_fork(), _lock:
            if name not in _addresses:
                _addresses[name] = _link(name, text.replace(NAME, f"@{name}"), function.target)
    return _addresses[name]


def object_code(text: str, target: Target) -> bytes:
    from trunkline.providers.cpu.jit import backend

    return backend.compiled(text, target.triple, target.cpu, target.features)


def _link(name: str, text: str, target: Target) -> int:
    if (code := disk.read("kernels", name)) is None:
        code = object_code(text, target)
        disk.write("kernels", name, code)
    return link(code, name)
