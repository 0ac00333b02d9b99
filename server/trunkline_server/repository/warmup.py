"""Runs a model before it takes traffic, so that no request pays for first-time work or finds it broken."""

import logging
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trunkline.errors import TrunklineError
from trunkline_server.errors import ServerError
from trunkline_server.repository.config import WarmupConfig, WarmupInput
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files
from trunkline_server.repository.model import Graph
from trunkline_server.request import DTYPES, TensorSpec

logger = logging.getLogger("trunkline")

_MAX_ELEMENTS = 1 << 28
# Ones, not zeros: they make a mask that hides nothing, and a valid size, count or divisor.
_MADE_UP = WarmupInput(data="ones")


def warm_up(graph: Graph, samples: Sequence[WarmupConfig] | None, folder: Path, files: Files) -> None:
    if samples is None:
        try:
            _run(graph, WarmupConfig(), folder, files)
        except LoadError as error:
            # Only the model's owner knows what its inputs mean, so this says nothing against the model.
            logger.debug("the model did not take a made-up request: %s", error)
    for sample in samples or ():
        _run(graph, sample, folder, files)


def _run(graph: Graph, sample: WarmupConfig, folder: Path, files: Files) -> None:
    for name in sample.inputs.keys() - graph.inputs.keys():
        raise LoadError(f"warm-up names input '{name}', which the model does not have")
    inputs = {
        name: _tensor(spec, sample.inputs.get(name, _MADE_UP), folder, files)
        for name, spec in graph.inputs.items()
        if name in sample.inputs or not spec.optional
    }
    try:
        for _ in range(sample.count):
            graph.session.run(list(graph.outputs), graph.feed(inputs))
    except (TrunklineError, ServerError) as error:
        raise LoadError(f"warm-up failed: {error}") from None


def _tensor(spec: TensorSpec, given: WarmupInput, folder: Path, files: Files) -> np.ndarray:
    shape = given.shape if given.shape is not None else tuple(abs(size) for size in spec.shape or ())
    if math.prod(shape) > _MAX_ELEMENTS:
        raise LoadError(f"warm-up input '{spec.name}' has more than {_MAX_ELEMENTS} elements")
    dtype = DTYPES[spec.datatype]
    if given.file:
        return _from_file(files.require(folder, given.file).read_bytes(), dtype, shape, given.file)
    if spec.datatype == "BYTES":
        return np.full(shape, "" if given.data == "zeros" else "1", dtype)
    if given.data == "random":
        # Integers come out as 0 or 1, which are valid as indices; Triton's random bytes seldom are.
        return np.asarray(np.random.default_rng(0).uniform(0, 2, shape)).astype(dtype)
    return np.full(shape, given.data == "ones", dtype)


def _from_file(data: bytes, dtype: np.dtype, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        values = np.array(_strings(data), object) if dtype.hasobject else np.frombuffer(data, dtype)
        if values.size == math.prod(shape):
            return values.reshape(shape)
        return np.broadcast_to(values.reshape(shape[1:]), shape).copy()
    except (ValueError, struct.error):
        raise LoadError(f"warm-up file {name!r} holds neither a tensor of shape {list(shape)} nor one row") from None


def _strings(data: bytes) -> list[str]:
    strings, end = [], 0
    while end < len(data):
        (length,) = struct.unpack_from("<I", data, end)
        strings.append(struct.unpack_from(f"{length}s", data, end + 4)[0].decode())
        end += 4 + length
    return strings
