import numpy as np
import pytest

from tests.engine.cpu.fences import assert_keeps_to_its_memory
from tests.engine.graphs import assert_compiles_right, session_of
from tests.engine.support import assert_same, node_model, run_onnxruntime
from trunkline.errors import TrunklineError


def suppression(count, most, least_score, centred=0):
    """Scores are rounded, so that many tie."""
    rng = np.random.default_rng(count)
    boxes, scores = rng.random((2, count, 4), np.float32), rng.standard_normal((2, 3, count), np.float32).round(1)
    inputs = [boxes, scores, np.array([most]), np.float32([0.3]), least_score and np.float32([least_score])]
    return node_model("NonMaxSuppression", inputs, constant=(2, 3), symbolic=True, center_point_box=centred)


@pytest.mark.parametrize("form", [(1, 5, None), (37, 2**40, None, 1), (300, 20, 0.5), (90, 9, 99.0), (20, 0, None)])
def test_the_kernel_keeps_the_boxes_that_the_peer_does(form, each_target, monkeypatch):
    model, feed = suppression(*form)
    session = session_of(model)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert ("trunkline.Survivors", "CPUExecutionProvider") in [place[1:] for place in session.get_placements()]
    assert_keeps_to_its_memory(model, [feed], True, monkeypatch)


def test_boxes_and_scores_may_hold_anything():
    model, feed = suppression(200, 150, None)
    for array in feed.values():
        array.flat[::7] = np.resize([np.nan, np.inf, -np.inf, 0], array.flat[::7].shape)
    assert_compiles_right(model, feed)


@pytest.mark.parametrize(
    ("edge", "image", "message"), [(3, 1, "not in the batch"), (3, -1, "not in the batch"), (np.nan, 0, "samples")]
)
def test_a_bad_region_is_refused(edge, image, message):
    model, feed = node_model(
        "RoiAlign", [np.ones((1, 2, 4, 4), "f4"), np.float32([[0, 0, edge, 2]]), np.array([image])]
    )
    with pytest.raises(TrunklineError, match=message):
        session_of(model).run(None, feed)


@pytest.mark.parametrize("reach", [3, 40, 5000])
def test_a_region_may_reach_far_beyond_the_image(reach):
    rng = np.random.default_rng(reach)
    regions = (rng.random((50, 4)) * reach * [-1, -1, 1, 1] + rng.integers(0, 20, (50, 1))).astype(np.float32)
    inputs = [rng.random((1, 2, 9, 30), np.float32), regions, np.zeros(50, np.int64)]
    assert_compiles_right(*node_model("RoiAlign", inputs, output_height=2, output_width=3), rtol=1e-3, atol=1e-12)
