"""Real partitioning: OpenVINO takes the float arithmetic, and the CPU provider and NumPy take the rest."""

import numpy as np
import pytest

import trunkline
from tests.engine.cuda.cases import CASES, in_numpy, text
from tests.engine.support import assert_same
from trunkline.errors import Fail, InvalidArgument

OPENVINO = "OpenVINOExecutionProvider"
ENCODER = CASES["encoder"][0]


def with_openvino(model, **options):
    return trunkline.InferenceSession(model.SerializeToString(), providers=[(OPENVINO, options)])


def operators_on(provider, session):
    return {placement.operator for placement in session.get_placements() if placement.provider == provider}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    model, feed = CASES[name]
    assert_same(with_openvino(model).run(None, feed), in_numpy(model).run(None, feed), rtol=1e-4, atol=1e-4)


def test_a_graph_is_shared_between_providers():
    session = with_openvino(ENCODER)
    assert session.get_providers() == [OPENVINO, "CPUExecutionProvider"]
    assert {"MatMul", "trunkline.Attention", "Erf"} <= operators_on(OPENVINO, session)
    assert "Gather" in operators_on("CPUExecutionProvider", session)
    first, second = text([9, 4]), text([2, 2, 5])
    results = [session.run(None, feed) for feed in (first, second)]
    assert_same(results, [in_numpy(ENCODER).run(None, feed) for feed in (first, second)], rtol=1e-4, atol=1e-4)
    with pytest.raises(InvalidArgument, match="index 50 is outside"):
        session.run(None, first | {"ids": np.full_like(first["ids"], 50)})


@pytest.mark.parametrize("device", ["CPU", "HETERO:CPU", "MULTI:CPU"])
def test_devices_and_threads(device):
    model, feed = CASES["residual network"]
    session = with_openvino(model, device_type=device, num_of_threads=1, precision="FP32")
    assert_same(session.run(None, feed), in_numpy(model).run(None, feed), rtol=1e-4, atol=1e-4)
    assert {"Conv", "MaxPool"} <= operators_on(OPENVINO, session)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_type": "ABACUS"}, Fail, "cannot start: .*ABACUS"),
        ({"num_of_threads": "many"}, Fail, "cannot start: .*NUM_THREADS"),
        ({"precision": "INT3"}, InvalidArgument, "precision must be one of"),
        ({"threads": 2}, InvalidArgument, "no option 'threads'"),
    ],
)
def test_what_cannot_start_says_why(options, error, message):
    with pytest.raises(error, match=message):
        with_openvino(ENCODER, **options)
