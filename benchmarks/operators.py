"""Times common operators alone, at a small and a large size, against ONNX Runtime. The worst ratios come last."""

import argparse
import fnmatch
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper, save

from benchmarks import contenders
from benchmarks.feeds import Feed
from benchmarks.measure import FLOAT_TOLERANCE, duration, relative_error

SIZES = {"small": 4, "large": 128}
ROW = "{:<28}{:<7}{:>12}{:>14}{:>8}  {}"
_OPSET, _IR_VERSION = 21, 10
_ROUNDS, _TURN_SECONDS = 5, 0.01
_rng = np.random.default_rng(0)


class Fed(NamedTuple):
    """An operand that each run is given. Any other is a constant."""

    array: np.ndarray


def weights(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def floats(*shape: int) -> Fed:
    return Fed(weights(*shape))


def integers(bound: int, *shape: int) -> Fed:
    return Fed(_rng.integers(1, bound, shape))


def rows(n: int) -> Fed:
    return floats(2 * n, 768)


def positive(n: int) -> Fed:
    return Fed(np.abs(rows(n).array) + 0.1)


def image(n: int) -> Fed:
    return floats(1, 32, n, n)


def boxes(count: int) -> np.ndarray:
    corners = 100 * np.abs(weights(count, 2))
    return np.hstack([corners, corners + 5 + 20 * np.abs(weights(count, 2))])


Operands = Callable[[int], list[Any]]
CASES: dict[str, tuple[Operands, dict[str, Any]]] = {}


def add(names: str, operands: Operands, **attrs: Any) -> None:
    """A name is an operator, and after a slash whatever tells its cases apart."""
    CASES.update(dict.fromkeys(names.split(), (operands, attrs)))


add("Relu LeakyRelu Sigmoid Tanh Erf Exp Gelu Elu HardSwish Softplus Mish Abs Floor Sin Atan", lambda n: [rows(n)])
add("Softmax LogSoftmax Transpose NonZero Trilu LpNormalization", lambda n: [rows(n)])
add("Cos Sqrt Log Reciprocal", lambda n: [positive(n)])
add("Add Mul Div Max Less PRelu", lambda n: [rows(n), rows(n)])
add("Add/bias LayerNormalization", lambda n: [rows(n), weights(768)])
add("Pow/square", lambda n: [rows(n), np.float32(2)])
add("Pow/general", lambda n: [positive(n), rows(n)])
add("Div/int Mod/int Equal/int", lambda n: [integers(9999, 2 * n, 768), np.int64(7)])
add("Clip", lambda n: [rows(n), np.float32(0), np.float32(6)])
add("Where", lambda n: [Fed(rows(n).array > 0), rows(n), rows(n)])
add("Cast/int64", lambda n: [rows(n)], to=7)
add("Cast/float16", lambda n: [rows(n)], to=10)
add("ReduceSum ReduceMean ReduceMax ReduceL2", lambda n: [rows(n), [1]])
add("ReduceSum/columns", lambda n: [rows(n), [0]])
add("ArgMax", lambda n: [rows(n)], axis=1)
add("TopK", lambda n: [rows(n), [5]])
add("CumSum", lambda n: [rows(n), 1])
add("MatMul Gemm", lambda n: [rows(n), weights(768, 768)])
add("MatMul/batched", lambda n: [floats(12, n, 64), floats(12, 64, n)])
add("Einsum", lambda n: [floats(12, n, 64), floats(12, n, 64)], equation="hqd,hkd->hqk")
add("Concat", lambda n: [rows(n), rows(n)], axis=1)
add("Slice", lambda n: [rows(n), [100], [600], [1]])
add("Split", lambda n: [rows(n)], axis=1, num_outputs=3)
add("Reshape", lambda n: [rows(n), [-1, 12, 64]])
add("Transpose/heads", lambda n: [floats(2, n, 12, 64)], perm=(0, 2, 1, 3))
add("Transpose/channels", lambda n: [image(n)], perm=(0, 2, 3, 1))
add("Expand", lambda n: [floats(2 * n, 1), [1, 768]])
add("Tile", lambda n: [rows(n), [2, 2]])
add("Gather", lambda n: [weights(5000, 768), integers(5000, 2 * n)])
add("Gather/columns", lambda n: [rows(n), integers(768, 256)], axis=1)
add("GatherElements", lambda n: [rows(n), integers(768, 2 * n, 256)], axis=1)
add("GatherND", lambda n: [rows(n), integers(2 * n, 64 * n, 2)])
add("ScatterND", lambda n: [rows(n), Fed(np.arange(n)[:, None] * 2), floats(n, 768)])
add("ScatterElements", lambda n: [rows(n), integers(768, 2 * n, 64), floats(2 * n, 64)], axis=1, reduction="add")
add("OneHot", lambda n: [integers(100, 16 * n), 100, np.array([0, 1], np.float32)])
add("Pad", lambda n: [image(n), [0, 0, 1, 1, 0, 0, 1, 1]])
add("Pad/reflect", lambda n: [image(n), [0, 0, 1, 1, 0, 0, 1, 1]], mode="reflect")
add("Conv/3x3", lambda n: [image(n), weights(32, 32, 3, 3)], pads=[1] * 4)
add("Conv/1x1", lambda n: [image(n), weights(64, 32, 1, 1)])
add("Conv/depthwise", lambda n: [image(n), weights(32, 1, 3, 3)], pads=[1] * 4, group=32)
add("Conv/1d", lambda n: [floats(1, 128, 16 * n), weights(128, 128, 5)], pads=[2, 2])
add("ConvTranspose", lambda n: [image(n), weights(32, 16, 4, 4)], strides=[2, 2], pads=[1] * 4)
add("MaxPool AveragePool", lambda n: [image(n)], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
add("GlobalAveragePool", lambda n: [image(n)])
add("InstanceNormalization", lambda n: [image(n), weights(32), weights(32)])
add("GroupNormalization", lambda n: [image(n), weights(32), weights(32)], num_groups=8)
add("BatchNormalization", lambda n: [image(n), weights(32), weights(32), weights(32), weights(32) ** 2 + 1])
add("DepthToSpace SpaceToDepth", lambda n: [image(n)], blocksize=2)
for _mode in ("nearest", "linear", "cubic"):
    add(f"Resize/{_mode}", lambda n: [image(n), None, np.array([1, 1, 2, 2], np.float32)], mode=_mode)
add("GridSample", lambda n: [image(n), Fed(np.tanh(weights(1, n, n, 2)))])
add(
    "NonMaxSuppression",
    lambda n: [Fed(boxes(30 * n)[None]), floats(1, 20, 30 * n), [100], np.float32([0.5]), np.float32([1.5])],
)
add(
    "RoiAlign",
    lambda n: [floats(1, 64, 50, 50), Fed(boxes(n) / 8), Fed(np.zeros(n, np.int64))],
    output_height=7,
    output_width=7,
    sampling_ratio=2,
)


def write_model(name: str, size: int, target: Path) -> Feed:
    """One node, with the first axis of each input left open as a batch axis would be."""
    make, attrs = CASES[name]
    operands = {f"x{position}": operand for position, operand in enumerate(make(size))}
    feed = {port: operand.array for port, operand in operands.items() if isinstance(operand, Fed)}
    constants = [
        numpy_helper.from_array(np.asarray(operand), port)
        for port, operand in operands.items()
        if operand is not None and port not in feed
    ]
    inputs = [
        helper.make_tensor_value_info(port, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        for port, x in feed.items()
    ]
    op = name.partition("/")[0]
    outputs = [f"y{position}" for position in range(attrs.get("num_outputs", 1 + (op == "TopK")))]
    node = helper.make_node(op, ["" if x is None else port for port, x in operands.items()], outputs, **attrs)
    graph = helper.make_graph([node], name, inputs, list(map(helper.make_empty_tensor_value_info, outputs)), constants)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION), target)
    return feed


def cpu_seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.thread_time()
    for _ in range(repeats):
        call()
    return (time.thread_time() - start) / repeats


def compare(name: str, size: int, path: Path) -> tuple[float, float, bool]:
    """The least CPU time of a call on one thread, ours and then theirs, and whether the answers agree."""
    feed = write_model(name, size, path)
    ours, theirs = (
        functools.partial(load(path, 1), feed) for load in (contenders.load_trunkline, contenders.load_onnxruntime)
    )
    agree = relative_error(ours(), theirs()) < FLOAT_TOLERANCE
    repeats = max(int(_TURN_SECONDS / max(cpu_seconds(ours, 2), cpu_seconds(theirs, 2))), 1)
    best = np.min([(cpu_seconds(ours, repeats), cpu_seconds(theirs, repeats)) for _ in range(_ROUNDS)], axis=0)
    return best[0], best[1], agree


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, with shell wildcards")
    patterns = parser.parse_args().patterns
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        parser.error(f"no case matches; there are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        results = {(name, label): compare(name, size, path) for name in names for label, size in SIZES.items()}
    print(ROW.format("operator", "size", "trunkline", "onnxruntime", "ratio", ""))
    for case, (ours, theirs, agree) in sorted(results.items(), key=lambda item: item[1][0] / item[1][1]):
        print(ROW.format(*case, duration(ours), duration(theirs), f"{theirs / ours:.2f}x", "" if agree else "WRONG"))
    return int(not all(agree for _, _, agree in results.values()))


if __name__ == "__main__":
    sys.exit(main())
