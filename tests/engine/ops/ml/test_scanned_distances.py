import numpy as np
import pytest

from tests.engine.ops.ml.support import assert_matches_peer, load
from tests.engine.support import parse

SCAN = """
g (float[N, 3] x, float[5, 3] points) => (float[?, ?] kept, float[?, ?] y) {
    kept, y = Scan <num_scan_inputs = 1, scan_input_directions = [0], body = b (float[?, 3] rows, float[3] point)
        => (float[?, ?] next, float[?] out) {
        next = Identity(rows)
        difference = Sub(rows, point)
        out = ReduceSumSquare <axes = [1], keepdims = 0> (difference)
    }> (x, points)
}"""


@pytest.mark.parametrize(
    ("old", "new", "fires"),
    [
        ("", "", True),
        ("Sub(rows, point)", "Sub(point, rows)", True),
        ("Sub(rows, point)", "Add(rows, point)", False),
        ("Sub(rows, point)", "Sub(rows, rows)", False),
        ("Identity(rows)", "Neg(rows)", False),
        ("axes = [1]", "axes = [0]", False),
        ("ReduceSumSquare", "ReduceL1", False),
        ("directions = [0]", "directions = [1]", False),
    ],
)
def test_only_a_plain_distance_becomes_one_operator(old, new, fires):
    rng, model = np.random.default_rng(0), parse(SCAN.replace(old, new), opset=17)
    assert_matches_peer(model, *(rng.normal(size=(rows, 3)).astype(np.float32) for rows in (19, 5)))
    assert ("Scan" not in [node.op for node in load(model).model.graph.nodes]) == fires
