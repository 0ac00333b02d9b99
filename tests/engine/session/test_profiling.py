import json
import re
import time
from itertools import pairwise
from pathlib import Path

from tests.engine.session.support import AFFINE, X, normal, session

MIXED = """g (float[n, 64] x) => (y) {
    [first] h = MatMul(x, w)
    [negate] r = Neg(h)
    [second] s = MatMul(r, v)
    [distinct] y = Unique(s)
}"""


def test_each_launch_has_its_nodes_shapes_and_a_time_within_the_run():
    loaded = session(MIXED, {"w": normal(0, 64, 32), "v": normal(1, 32, 8)})
    start = time.monotonic_ns()
    kernels = loaded.profile(None, {"x": normal(2, 300, 64)})
    end = time.monotonic_ns()
    assert [(kernel.provider, kernel.operators, kernel.node_names) for kernel in kernels] == [
        ("CPUExecutionProvider", ("MatMul", "Neg"), ("first", "negate")),
        ("CPUExecutionProvider", ("MatMul",), ("second",)),
        ("NumPy", ("Unique",), ("distinct",)),
    ]
    assert [(tensor.shape, tensor.constant) for tensor in kernels[0].inputs] == [((300, 64), False), ((64, 32), True)]
    assert [tensor.shape for tensor in kernels[1].outputs] == [(300, 8)]
    marks = [start, *(mark for k in kernels for mark in (k.start_ns, k.start_ns + k.duration_ns)), end]
    assert all(earlier <= later for earlier, later in pairwise(marks))
    assert all(kernel.duration_ns > 0 for kernel in kernels)


def test_the_trace_has_onnxruntimes_form(tmp_path):
    loaded = session(AFFINE, enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    for rows in (2, 1):
        loaded.run(["y"], {"x": X[:rows]})
    path = Path(loaded.end_profiling())
    assert re.fullmatch(r"trace_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d{3}\.json", path.name)
    events = json.loads(path.read_text())
    assert all(event.keys() == {"cat", "pid", "tid", "ts", "dur", "ph", "name", "args"} for event in events)
    assert [event["name"] for event in events] == [
        "model_loading_array",
        "session_initialization",
        *["model_run", "double_kernel_time"] * 2,
    ]
    arguments = events[-1]["args"]
    assert (arguments["op_name"], arguments["fused_nodes"]) == ("Mul", ["double", "rectify"])
    assert (arguments["output_type_shape"], arguments["output_size"]) == ([{"float": [1, 3]}], "12")
    assert 0 < loaded.get_profiling_start_time_ns() <= time.time_ns()
    assert loaded.end_profiling() == session(AFFINE).end_profiling() == ""
