import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

from tests.engine.graphs import session_of
from tests.engine.passes.random_graphs import RandomGraph
from tests.engine.support import assert_same, run_onnxruntime
from trunkline.errors import InvalidArgument


def seeds(quick, slow):
    return pytest.mark.parametrize(
        "seed", [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]
    )


@seeds(120, 2000)
def test_optimised_and_unoptimised_runs_agree(seed):
    graph = RandomGraph(seed)
    compiled, plain = session_of(graph.model), session_of(graph.model, plain=True)
    for feed in graph.feeds():
        try:
            expected = plain.run(None, feed)
        except InvalidArgument as error:
            assert "outside the range [0, -1]" in str(error)  # taking a row of nothing
        else:
            assert_same(compiled.run(None, feed), expected)


@seeds(60, 2000)
def test_runs_agree_with_onnxruntime(seed):
    """Both sides above guess in the same way. This oracle has its own ideas of NaN and large integers, so gets none."""
    graph = RandomGraph(seed, special=False)
    compiled = session_of(graph.model)
    for feed in graph.feeds():
        try:
            expected = run_onnxruntime(graph.model, feed)
        except onnxruntime_pybind11_state.InvalidArgument as error:
            assert "range [0,-1]" in str(error)
        else:
            assert_same(compiled.run(None, feed), expected)
