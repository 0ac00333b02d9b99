import pytest

from tests.engine.graphs import session_of
from tests.engine.passes.random_graphs import RandomGraph
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument


@pytest.mark.parametrize(
    "seed", [*range(150), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(150, 2000))]
)
def test_optimised_and_unoptimised_runs_agree(seed):
    graph = RandomGraph(seed)
    compiled, plain = session_of(graph.model), session_of(graph.model, plain=True)
    for feed in graph.feeds():
        try:
            expected = plain.run(None, feed)
        except InvalidArgument:
            assert any(0 in array.shape for array in feed.values())  # such as taking row 0 of nothing
        else:
            assert_same(compiled.run(None, feed), expected)
