"""Triton source to machine code. This needs no GPU, and imports Triton only for a kernel that is not in the cache."""

import hashlib
import linecache
import os
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from trunkline import cache
from trunkline.providers.cuda.kernel import Source

_CACHE = "cuda"
_MOST_THREADS = 16
_SIGNATURE_NAMES = (("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i"))
_compiling = threading.Lock()


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    cubin: bytes


def build(sources: Iterable[Source], capability: int) -> dict[Source, Binary]:
    keys = {
        source: hashlib.sha256(repr((source, capability, _triton_version())).encode()).hexdigest() for source in sources
    }
    found = {source: _decoded(stored) for source, key in keys.items() if (stored := cache.read(_CACHE, key))}
    if missing := [source for source in keys if source not in found]:
        from triton import knobs

        threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        # Triton's own cache keeps every intermediate form, in a folder that nobody has checked.
        with _compiling, tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), threads:
            knobs.cache.dir = folder
            for source, binary in zip(
                missing, threads.map(partial(_compile, capability), missing, map(keys.get, missing))
            ):
                cache.write(
                    _CACHE, keys[source], b"%s %d " % (binary.name.encode(), binary.shared_bytes) + binary.cubin
                )
                found[source] = binary
    return found


def _compile(capability: int, source: Source, key: str) -> Binary:
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.language.extra import cuda, libdevice

    # Triton compiles a function from its text, which it asks `inspect` for.
    filename = f"<trunkline kernel {key}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": "kernel", "jit": triton.jit, "tl": tl, "cuda": cuda, "libdevice": libdevice}
    try:
        exec(compile(source.text, filename, "exec"), scope)
        signature = {name: _pointer_to(dtype) for name, dtype in source.parameters}
        aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(signature))}
        compiled = triton.compile(
            triton.compiler.ASTSource(next(reversed(scope.values())), signature, attrs=aligned),
            GPUTarget("cuda", capability, 32),
            {"num_warps": source.warps, "num_stages": source.stages, "enable_reflect_ftz": False},
        )
    finally:
        linecache.cache.pop(filename, None)
    return Binary(compiled.metadata.name, compiled.metadata.shared, compiled.asm["cubin"])


def _pointer_to(dtype: str) -> str:
    return next("*" + dtype.replace(long, short) for long, short in _SIGNATURE_NAMES if dtype.startswith(long))


def _decoded(stored: bytes) -> Binary:
    name, shared_bytes, cubin = stored.split(b" ", 2)
    return Binary(name.decode(), int(shared_bytes), cubin)


@once
def _triton_version() -> str:
    return metadata.version("triton")
