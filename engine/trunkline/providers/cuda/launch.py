"""What lowering hands to a segment."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from trunkline.graph import Dim
from trunkline.providers.cuda.compiler import Binary
from trunkline.providers.cuda.kernel import Kernel
from trunkline.providers.strided import Buffer


class LibraryCall(NamedTuple):
    """A call into cuBLAS or cuDNN. Its sizes are those of a whole bucket, so it only suits rows that do not mix."""

    name: str
    identity: Hashable
    """Equal for calls that take equally long."""
    buffers: Sequence[Buffer]
    scratch_bytes: int
    enqueue: Callable[..., None]
    """Takes a stream, and then the address of each buffer."""


Variant: TypeAlias = Sequence[Kernel | LibraryCall]
SizeOf: TypeAlias = Callable[[Dim], int]
"""The value of a size at the top of a bucket."""


class Fault(NamedTuple):
    """A word in which a kernel stores an index that is out of range."""

    word: Buffer
    explain: Callable[[int], str]


class Launch(NamedTuple):
    variants: Callable[[SizeOf], list[Variant]]
    """Ways to do the same work on the same buffers. The fastest on the device is used."""
    buffers: Sequence[Buffer]


class Call(NamedTuple):
    """A kernel or library call, placed in a workspace."""

    what: Kernel | LibraryCall
    binary: Binary | None
    programs: int
    addresses: Sequence[int]
