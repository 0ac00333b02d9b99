"""Buckets, borders, limits and sharing."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trunkline
from tests.engine.cuda.cases import CASES, CUDA, encoder, floats, in_numpy, on_gpu, steps, text
from tests.engine.support import assert_same, node_model, parse
from trunkline.errors import Fail, InvalidArgument, ResourceExhausted, Terminated
from trunkline.providers.cuda.schedule import bucket

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
ENCODER, POOLED = CASES["encoder"][0], CASES["packed encoder"][0]
AROUND_THE_HOST = parse("""g (float[n, 32] x) => (float[n, 32] y) {
    turned = Transpose(x)
    square = MatMul(turned, x)
    a = MatMul(x, square)
    axis = Constant<value = int64 {1}>()
    running = CumSum(square, axis)
    y = MatMul(a, running)
}""")


def providers_of(session):
    return [step.provider for step in steps(session)]


def test_buckets_are_few_and_tight():
    assert all(size <= bucket(size) < 1.25 * size for size in range(1, 5000))
    assert len({bucket(size) for size in range(1, 513)}) == 32


@pytest.mark.parametrize("model", [ENCODER, POOLED], ids=["dense", "packed"])
def test_shapes_in_any_order_get_their_own_answers(gpu, model):
    session, oracle = on_gpu(model), in_numpy(model)
    for lengths in ([40, 9], [33, 33], [1], [2, 1, 7], [37, 40], [130], [40, 9]):
        feed = text(lengths)
        assert_same(session.run(None, feed), oracle.run(None, feed), **CLOSE)


def test_one_graph_serves_a_bucket(emulated):
    session = on_gpu(ENCODER)
    for length in range(40, 32, -1):
        session.run(None, text([length]))
    assert (emulated.graphs_recorded, emulated.replays) == (1, 8)


def test_a_size_that_shrinks_as_its_symbol_grows(gpu):
    model = parse("""g (float[n] x, float[4000] table) => (float[m] y) {
        n = Shape(x)
        hundred = Constant<value = int64[1] {100}>()
        end = Constant<value = int64[1] {4000}>()
        start = Mul(n, hundred)
        tail = Slice(table, start, end)
        y = Exp(tail)
    }""")
    session, table = on_gpu(model), floats(4000)
    for n in (39, 33, 17):
        assert_same(session.run(None, {"x": floats(n), "table": table}), [np.exp(table[100 * n :])])


def test_packing_costs_no_extra_trip(emulated):
    session = on_gpu(POOLED)
    assert providers_of(session).count(CUDA) == 1
    where = {(placement.operator, placement.provider) for placement in session.get_placements()}
    assert {("trunkline.PackTokens", "NumPy"), ("trunkline.PackedAttention", CUDA), ("MatMul", CUDA)} <= where


def test_queries_keys_and_values_are_one_product(emulated):
    (segment,) = steps(on_gpu(encoder(layers=1)))
    names = [launch.variants(lambda dim: 8)[0][0].name for launch in segment.launches]
    assert names.count("product") == 4


def test_shape_arithmetic_stays_on_the_host(gpu):
    model = parse("""g (float[n, m] x) => (float[n, m] y) {
        shape = Shape<start = 1>(x)
        width = Cast<to = 1>(shape)
        root = Sqrt(width)
        y = Div(x, root)
    }""")
    session, x = on_gpu(model), floats(2, 9)
    assert_same(session.run(None, {"x": x}), [x / 3])
    assert [placement.operator for placement in session.get_placements() if placement.provider == CUDA] == ["Div"]


def test_an_operator_on_the_host_splits_the_graph(gpu):
    session, feed = on_gpu(AROUND_THE_HOST), {"x": floats(500, 32, scale=0.03)}
    assert_same(session.run(None, feed), in_numpy(AROUND_THE_HOST).run(None, feed), **CLOSE)
    assert [provider == CUDA for provider in providers_of(session)] == [True, False, True]


def test_only_what_the_host_reads_is_copied_to_it(emulated):
    on_gpu(AROUND_THE_HOST).run(None, {"x": (x := floats(5000, 32))})
    assert emulated.downloaded_bytes == 32 * 32 * 4 + x.nbytes


def test_device_inputs_reach_steps_on_either_side(emulated):
    feed = text([5, 9])
    resident = {name: emulated.upload(array) for name, array in feed.items()}
    options = trunkline.RunOptions()
    options.keeps_on_device = True
    (result,) = on_gpu(POOLED).run(None, resident, options)
    assert_same([result.get()], in_numpy(POOLED).run(None, feed), **CLOSE)


def test_large_and_strided_inputs(gpu):
    x, y = floats(1100, 1000), floats(1000, 1100).T
    model, _ = node_model("Add", [x, y])
    assert_same(on_gpu(model).run(None, {"in0": x, "in1": y}), [x + y], rtol=0, atol=0)


@pytest.mark.parametrize("index", [50, -51, 2**40])
def test_a_bad_index_fails_only_its_run(gpu, index):
    session, feed = on_gpu(ENCODER), text([4, 6])
    with pytest.raises(InvalidArgument, match=rf"Gather.*index {index} is outside the range \[-50, 49\]"):
        session.run(None, feed | {"ids": np.where(np.arange(6) == 3, index, feed["ids"])})
    assert_same(session.run(None, feed), in_numpy(ENCODER).run(None, feed), **CLOSE)


def test_the_memory_limit_fails_only_the_run_that_passes_it(gpu):
    model, feed = node_model("Exp", [floats(10)], symbolic=True)
    session = on_gpu(model, gpu_mem_limit=100_000)
    with pytest.raises(ResourceExhausted, match="gpu_mem_limit is 100000"):
        session.run(None, {"in0": floats(20_000)})
    assert_same(session.run(None, feed), [np.exp(feed["in0"])])
    assert session.run(None, {"in0": floats(11_000)})[0].shape == (11_000,)  # its bucket alone would not fit
    with pytest.raises(ResourceExhausted, match="bytes of weights"):
        on_gpu(ENCODER, gpu_mem_limit=1000)


def test_sessions_share_weights_until_the_last_one_goes(gpu):
    model = encoder(layers=1)
    first, second = on_gpu(model), on_gpu(model)
    ours, theirs = ({weight for step in steps(session) for weight in step.weights} for session in (first, second))
    assert ours and ours == theirs
    held = [weakref.ref(weight) for weight in ours]
    del first, second, ours, theirs
    gc.collect()
    assert not any(weight() for weight in held)


def test_threads_and_priorities_do_not_mix_results(gpu):
    session, oracle = on_gpu(POOLED), in_numpy(POOLED)
    feeds = [text([3 + 5 * turn, 8]) for turn in range(8)]

    def run(turn):
        options = trunkline.RunOptions()
        options.priority = turn % 3
        return session.run(None, feeds[turn], options)

    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(run, range(8))), [oracle.run(None, feed) for feed in feeds], **CLOSE)


def test_run_options_reach_the_device(emulated):
    session, options = on_gpu(ENCODER), trunkline.RunOptions()
    options.priority = 2
    session.run(None, text([3]), options)
    options.terminate = True
    with pytest.raises(Terminated):
        session.run(None, text([3]), options)
    assert emulated.priorities == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 0}, "no option 'device'"),
        ({"device_id": -1}, "device_id must be a whole number"),
        ({"gpu_mem_limit": "2GB"}, "gpu_mem_limit must be a whole number"),
        ({"precision": "int8"}, "precision must be one of"),
        ({"cudnn_conv_algo_search": "BEST"}, "cudnn_conv_algo_search must be one of"),
    ],
)
def test_bad_options_are_named(emulated, options, message):
    with pytest.raises(InvalidArgument, match=message):
        on_gpu(ENCODER, **options)


def test_a_device_that_is_not_there_is_an_error():
    with pytest.raises(Fail, match=f"{CUDA} cannot start: .+"):
        on_gpu(ENCODER, device_id=99)
