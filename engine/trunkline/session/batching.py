"""Whether requests to a graph may be merged, cut or padded without changing any answer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Padding:
    """Requests of different lengths may be merged after padding them with zeros at the end of axis 1.

    This holds if the mask has only zeros and ones, and a one in every row.
    """

    mask: str
    inputs: tuple[str, ...]
    """The inputs to pad, the mask among them."""
    outputs: tuple[str, ...]
    """The outputs whose axis 1 must be cut back to each request's length."""


@dataclass(frozen=True, slots=True)
class Batching:
    rows_independent: bool
    """Whether it is proven that row `i` of every output depends only on row `i` of the inputs."""
    reason: str = ""
    """Why not."""
    padding: Padding | None = None
    rows_mix: bool = False
    """Whether rows are known to affect one another, and not just unproven to stay apart."""
    predictable: bool = False
    """Whether the inputs' sizes alone, and not their values, decide how long a run takes."""
