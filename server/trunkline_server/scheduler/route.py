"""Which requests to a model may share a batch."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from trunkline.bounded import Bounded
from trunkline.session.batching import Batching, Feed, Padding
from trunkline_server.scheduler.cost import Quickness

MAX_FREE_PADDING = 8.0
"""Where the engine skips padding, it still takes memory in the merged inputs and outputs."""
MAX_COMPUTED_PADDING = 1.15
"""Where the engine computes it, padding must cost less than merging saves."""
MAX_ROW_SHAPES = 1024


@dataclass(frozen=True, slots=True)
class Layout:
    """What the names, datatypes and shapes of a request's inputs decide."""

    rows: int
    nbytes: int
    text_inputs: tuple[str, ...]
    predictable: bool
    quickness: Quickness
    exact_key: Hashable = None
    padded_key: Hashable = None
    mask: str = ""

    def size(self, inputs: Feed) -> int:
        size = self.nbytes
        for name in self.text_inputs:
            size += sum(map(len, inputs[name].flat))
        return size

    def merge_key(self, inputs: Feed) -> Hashable:
        """Return what the request must have in common with its batch-mates, or None if it runs alone and whole."""
        return self.padded_key if self.padded_key and _is_proper_mask(inputs[self.mask]) else self.exact_key


class Route:
    """How requests for one list of outputs run. Whether rows stay apart depends on which outputs are wanted."""

    def __init__(self, outputs: tuple[str, ...], proof: Batching, merges: bool, padding: Padding | None) -> None:
        self.outputs = outputs
        self.padding = padding
        self.max_padding = math.inf if padding is None else MAX_FREE_PADDING if padding.free else MAX_COMPUTED_PADDING
        self.warm = False
        """The first run plans and compiles, so it says nothing of the cost."""
        self.skips_padding = bool(padding and padding.free and padding.outputs)
        """Whether a batch of several lengths takes `PaddedRuns`, which has a first run of its own."""
        self.padded_warm = False
        self._proof = proof
        self._merges = merges
        self._identity = object()
        self._quickness: Bounded[Hashable, Quickness] = Bounded(MAX_ROW_SHAPES)

    def layout_of(self, inputs: Feed) -> Layout:
        nbytes = sum(array.nbytes for array in inputs.values())
        text_inputs = tuple(name for name, array in inputs.items() if array.dtype.hasobject)
        covered = self._proof.covers(inputs)
        predictable = self._proof.predictable and covered and not self.skips_padding
        counts = {len(array) if array.ndim else 0 for array in inputs.values()}
        rows = counts.pop() if len(counts) == 1 else 0
        if not (rows and self._merges and covered):
            return Layout(rows or 1, nbytes, text_inputs, predictable, Quickness())
        exact_key, padding = self._key(inputs, ()), self.padding
        quickness = self._quickness.get(exact_key) or self._quickness.put(exact_key, Quickness())
        if padding is None or len({inputs[name].shape[:2] for name in padding.inputs}) > 1:
            return Layout(rows, nbytes, text_inputs, predictable, quickness, exact_key)
        padded_key = self._key(inputs, padding.inputs)
        return Layout(rows, nbytes, text_inputs, predictable, quickness, exact_key, padded_key, padding.mask)

    def _key(self, inputs: Feed, padded: tuple[str, ...]) -> Hashable:
        shapes = ((name, array.dtype, array.shape[2 if name in padded else 1 :]) for name, array in inputs.items())
        return self._identity, padded, frozenset(shapes)


def _is_proper_mask(mask: np.ndarray) -> bool:
    """Padding changes nothing only under a mask of zeros and ones that leaves every row a token to attend to."""
    ones = mask == 1
    count = np.count_nonzero(ones)
    return count == mask.size or (count == np.count_nonzero(mask) and bool(ones.any(axis=1).all()))
