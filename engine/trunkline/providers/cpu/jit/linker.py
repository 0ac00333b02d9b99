"""Places an ELF object in executable memory, so that a process whose kernels are all cached never loads LLVM."""

import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import NamedTuple

from trunkline.errors import Fail

_X86, _ARM = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _ALLOCATED = 2, 4, 2
_JUMPS = {_X86: bytes.fromhex("ff2502000000 0000"), _ARM: bytes.fromhex("50000058 00021fd6")}
"""To the address in the next 8 bytes. The C library, with its `memset` and `floorf`, is too far for a direct call."""
_STUB_BYTES = 16

_process = ctypes.CDLL(None, use_errno=True)


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: bytes
    section: int
    value: int


class _Field(NamedTuple):
    """The bits that a relocation fills, and their value from the symbol's address and the field's own."""

    nbytes: int
    mask: int
    value: Callable[[int, int], int]


def _arm_page(symbol: int, place: int) -> int:
    pages = (symbol >> 12) - (place >> 12)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _arm_offset(scale: int) -> _Field:
    return _Field(4, 0xFFF << 10, lambda symbol, _: (symbol & 0xFFF) // scale << 10)


_FIELDS = {
    **dict.fromkeys((1, 257), _Field(8, 2**64 - 1, lambda symbol, _: symbol)),  # X86_64_64, AARCH64_ABS64
    **dict.fromkeys((2, 4, 261), _Field(4, 2**32 - 1, int.__sub__)),  # X86_64_PC32 and PLT32, AARCH64_PREL32
    **dict.fromkeys((282, 283), _Field(4, 2**26 - 1, lambda symbol, place: symbol - place >> 2)),  # JUMP26, CALL26
    275: _Field(4, 0x60FFFFE0, _arm_page),  # ADR_PREL_PG_HI21
    **dict(zip((277, 278, 284, 285, 286, 299), map(_arm_offset, (1, 1, 2, 4, 8, 16)))),  # ADD and LDST, ABS_LO12_NC
}


def link(code: bytes, name: str) -> int:
    """The address of the function `name`. Its code and constants share one mapping, which is never freed."""
    (machine,), (table,), (count,) = (struct.unpack_from(f, code, at) for f, at in (("H", 18), ("Q", 40), ("H", 60)))
    sections = [_Section(*struct.unpack_from("IIQQQQIIQQ", code, table + 64 * index)) for index in range(count)]
    contents = [code[section.offset : section.offset + section.size] for section in sections]
    symbols = _symbols(sections, contents)

    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            starts[index] = _append(image, contents[index], section.alignment)
    offsets = [
        starts.get(symbol.section, 0) + symbol.value
        if symbol.section or not symbol.name
        else _append(image, _JUMPS[machine] + _library_address(symbol.name), _STUB_BYTES)
        for symbol in symbols
    ]
    memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for section, entries in zip(sections, contents):
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("QIIq", entries):
                _relocate(image, starts[section.info] + offset, kind, base + offsets[symbol] + addend, base)
    memory[:] = image
    # Linux brings the instruction cache up to date when a page first becomes executable.
    if _process.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise Fail(f"the system does not let this process run generated code (errno {ctypes.get_errno()})")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # even at exit, the pool's threads are still inside it
    return base + offsets[[symbol.name for symbol in symbols].index(name.encode())]


def _symbols(sections: list[_Section], contents: list[bytes]) -> list[_Symbol]:
    index = [section.type for section in sections].index(_SYMBOL_TABLE)
    names = contents[sections[index].link]
    return [
        _Symbol(names[start : names.index(0, start)], section, value)
        for start, section, value in struct.iter_unpack("I2xHQ8x", contents[index])
    ]


def _append(image: bytearray, data: bytes, alignment: int) -> int:
    image += bytes(-len(image) % max(alignment, 1)) + data
    return len(image) - len(data)


def _library_address(name: bytes) -> bytes:
    return bytes(ctypes.cast(_process[name.decode()], ctypes.c_void_p))


def _relocate(image: bytearray, place: int, kind: int, target: int, base: int) -> None:
    if kind not in _FIELDS:
        raise Fail(f"a kernel needs ELF relocation {kind}, which the linker lacks")
    nbytes, mask, value = _FIELDS[kind]
    word = int.from_bytes(image[place : place + nbytes], "little") & ~mask | value(target, base + place) & mask
    image[place : place + nbytes] = word.to_bytes(nbytes, "little")
