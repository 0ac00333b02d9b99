"""The proof that rows stay apart: it must never be wrong, and must find the graphs that people really have."""

import random

import numpy as np
import onnxruntime
import pytest

from tests.engine.analysis.graphs import INT64_MAX, build, chained, uncompiled

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "four": [4],
    "minus": [-1],
    "far": [INT64_MAX],
    "first": 0,
    "second": 1,
    "back": [-1, 4, 4],
    "flat": [-1, 4],
    "by_column": [4, -1, 4],
    "wide": [4, -1],
    "thrice": [1, 3, 1],
    "twice": [2, 1, 1],
    "v": [1.0, 2, 3, 4],
    "token": [[[1.0, -1, 2, 0]]],
    "w": np.sin(np.arange(16.0) ** 2).reshape(4, 4),
    "kernel": np.cos(np.arange(16.0) ** 2).reshape(4, 4, 1),
}

# Each takes `@x` of shape [N, 4, 4] to `@y` of the same shape.
KEEP_ROWS_APART = {
    "elementwise": "@a = Tanh(@x) @y = Mul(@a, v)",
    "softmax": "@y = Softmax<axis=1>(@x)",
    "product": "@y = MatMul(@x, w)",
    "product from the left": "@y = MatMul(w, @x)",
    "product of rows with themselves": "@a = Tanh(@x) @t = Transpose<perm=[0,2,1]>(@a) @y = MatMul(@a, @t)",
    "centring": "@m = ReduceMean(@x, two) @y = Sub(@x, @m)",
    "layer norm": "@y = LayerNormalization(@x, v, v)",
    "convolution": "@y = Conv(@x, kernel)",
    "flat product": "@f = Reshape(@x, flat) @g = Gemm(@f, w, v) @y = Reshape(@g, back)",
    "sequence first": """@t = Transpose<perm=[1,0,2]>(@x) @f = Reshape(@t, flat) @g = MatMul(@f, w)
        @r = Reshape(@g, by_column) @y = Transpose<perm=[1,0,2]>(@r)""",
    "shape arithmetic": """@s = Shape(@x) @n = Gather(@s, zero) @d = Concat<axis=0>(@n, minus) @f = Reshape(@x, @d)
        @p = Softmax<axis=1>(@f) @y = Reshape(@p, @s)""",
    "class token": """@n = Shape<end=1>(@x) @d = Concat<axis=0>(@n, one, one) @e = Expand(token, @d)
        @c = Concat<axis=1>(@e, @x) @y = Slice(@c, zero, four, one)""",
    "tiled token": "@n = Shape<end=1>(@x) @d = Concat<axis=0>(@n, four, one) @e = Tile(token, @d) @y = Add(@x, @e)",
    "zero state": "@s = Shape(@x) @z = ConstantOfShape(@s) @y = Max(@x, @z)",
    "slice to the end": "@y = Slice(@x, zero, far, zero)",
    "running sum of a row": "@y = CumSum(@x, second)",
    "first token": "@g = Gather<axis=1>(@x, first) @u = Unsqueeze(@g, one) @y = Add(@x, @u)",
    "tile within a row": "@t = Tile(@x, thrice) @s = Slice(@t, minus, far, one) @y = Sub(@x, @s)",
}
MIX_ROWS = {
    "softmax": "@y = Softmax<axis=0>(@x)",
    "centring": "@m = ReduceMean(@x, zero) @y = Sub(@x, @m)",
    "global maximum": "@m = ReduceMax(@x) @y = Sub(@x, @m)",
    "running sum": "@y = CumSum(@x, first)",
    "first row": "@g = Gather(@x, first) @y = Sub(@x, @g)",
    "reversal": "@n = Neg(far) @y = Slice(@x, minus, @n, zero, minus)",
    "batch size as a number": "@n = Shape<end=1>(@x) @f = Cast<to=1>(@n) @y = Mul(@x, @f)",
    "row number": """@s = Shape(@x) @n = Gather(@s, first) @r = Range(first, @n, second) @f = Cast<to=1>(@r)
        @d = Concat<axis=0>(minus, one, one) @u = Reshape(@f, @d) @y = Add(@x, @u)""",
    "reshape for a transpose": "@r = Reshape(@x, by_column) @y = Transpose<perm=[1,0,2]>(@r)",
    "transpose for a reshape": "@t = Transpose<perm=[1,0,2]>(@x) @y = Reshape(@t, back)",
    "two layouts meet": """@t = Transpose<perm=[1,0,2]>(@x) @a = Reshape(@t, flat) @b = Reshape(@x, flat)
        @c = Add(@a, @b) @y = Reshape(@c, back)""",
    "softmax over folded rows": "@r = Reshape(@x, wide) @s = Softmax<axis=1>(@r) @y = Reshape(@s, back)",
    "similarity of rows": """@a = Tanh(@x) @f = Flatten(@a) @t = Transpose(@f) @p = MatMul(@f, @t) @g = MatMul(@p, @f)
        @y = Reshape(@g, back)""",
    "repeated batch": """@t = Tile(@x, twice) @n = Shape<end=1>(@x) @e = Add(@n, one) @y = Slice(@t, one, @e, zero)""",
    "dynamic quantisation": "@q, @s, @z = DynamicQuantizeLinear(@x) @y = DequantizeLinear(@q, @s, @z)",
}


def model(body, inputs="float[N,4,4] x", outputs="float[] y"):
    return build(body, inputs, outputs, CONSTANTS)


def chain(steps):
    return model(chained(steps))


def merging_changes_answers(source, seed=0):
    session = onnxruntime.InferenceSession(source)
    x = np.random.default_rng(seed).normal(size=(6, 4, 4)).astype(np.float32)
    alone = np.concatenate([session.run(None, {"x": part})[0] for part in np.split(x, [1, 3])])
    return not np.allclose(session.run(None, {"x": x})[0], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", KEEP_ROWS_APART)
def test_rows_are_proven_apart(name):
    source = chain([KEEP_ROWS_APART[name]])
    verdict = uncompiled(source).batching()
    assert (verdict.rows_independent, verdict.reason, verdict.predictable) == (True, "", True)
    assert not merging_changes_answers(source)


@pytest.mark.parametrize("name", MIX_ROWS)
def test_graphs_that_mix_rows_are_declined_with_a_reason(name):
    source = chain([MIX_ROWS[name]])
    verdict = uncompiled(source).batching()
    assert not verdict.rows_independent
    assert verdict.reason
    assert merging_changes_answers(source)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_batched_if_its_steps_are_safe_and_never_if_merging_would_show(seed):
    rng = random.Random(seed)
    steps = rng.choices(list(KEEP_ROWS_APART.values()), k=rng.randint(2, 4))
    assert uncompiled(chain(steps)).batching().reason == ""
    steps.insert(rng.randint(0, len(steps)), rng.choice(list(MIX_ROWS.values())))
    source = chain(steps)
    assert not (uncompiled(source).batching().rows_independent and merging_changes_answers(source, seed))


@pytest.mark.parametrize(
    ("body", "inputs", "reason"),
    [
        ("y = ReduceSum<keepdims=0>(x)", "float[N,4] x", "works across the axis"),
        ("y = Identity(v)", "float[N,4] x", "output 'y' has no batch axis"),
        ("s = Shape(x) y = Cast<to=1>(s)", "float[N,4] x", "size of the axis"),
        ("y = Transpose(x)", "float[N,4] x", "does not have the batch as its first axis"),
        ("y = Reshape(x, minus)", "float[N,4] x", "does not have the batch as its first axis"),
        ("y = Relu(x)", "float[1,4] x", "input 'x' has a fixed first dimension of 1"),
        ("y = Add(x, w)", "float[N,4] x", "only on a batch of 4"),
        ("y = MatMul(x, k)", "float[N,M] x, float[M,4] k", "as long as the batch"),
        ("y = Slice(x, zero, two, zero)", "float[N,4] x", "different batch sizes"),
        ("q, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(q)", "float[N,4] x", "quantises dynamically"),
    ],
)
def test_the_reason_names_the_obstacle(body, inputs, reason):
    verdict = uncompiled(model(body, inputs)).batching()
    assert reason in verdict.reason
    assert (verdict.rows_independent, verdict.rows_mix) == (False, True)


@pytest.mark.parametrize(
    "body",
    [
        "r = RandomUniform<shape=[4]>() y = Add(x, r)",
        "y = Squeeze(x)",
        """y = Scan<num_scan_inputs=1, body=b (float[4] row) => (float[4] out) { out = Relu(row) }>(x)""",
    ],
)
def test_what_the_analysis_cannot_follow_is_not_batched(body):
    assert not uncompiled(model(body, "float[N,4] x")).batching().rows_independent


def test_the_verdict_depends_on_the_outputs_asked_for():
    session = uncompiled(model("y = Relu(x) total = ReduceSum(x)", outputs="float[] y, float[] total"))
    verdicts = [session.batching(names).rows_independent for names in (["y"], ["total"], ["y", "total"], None)]
    assert verdicts == [True, False, False, False]


def test_inputs_may_name_their_batch_axes_differently():
    source = model("y = Concat<axis=1>(a, b)", "float[rows,2] a, float[?,3] b")
    assert uncompiled(source).batching().rows_independent


def test_a_list_of_maps_has_a_row_each():
    body = "p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p)"
    verdict = uncompiled(model(body, "float[N,2] x", "seq(map(int64,float)) y")).batching()
    assert (verdict.rows_independent, verdict.predictable) == (True, True)


def test_the_proof_covers_only_feeds_that_meet_its_assumptions():
    verdict = uncompiled(model("s = Add(a, b) y = Mul(s, v)", "float[N,A] a, float[N,B] b, float[4] v")).batching()
    full, narrow, empty = (np.ones(shape, np.float32) for shape in ((2, 4), (2, 1), (0, 4)))
    assert verdict.rows_independent
    assert verdict.covers({"a": full, "b": full})
    assert not verdict.covers({"a": full, "b": narrow})
    assert not verdict.covers({"a": empty, "b": empty})
    assert not verdict.covers({"a": full, "b": full, "v": full[0]})


@pytest.mark.parametrize("body", ["n = Gather(x, first) y = Range(first, n, second)", "y = NonZero(x)"])
def test_a_graph_whose_values_decide_its_cost_is_not_predictable(body):
    assert not uncompiled(model(body, "int64[N] x", "int64[] y")).batching().predictable


@pytest.mark.parametrize("body", ["y = RoiAlign(x, boxes, zero)", "y = MaxRoiPool<pooled_shape=[2,2]>(x, regions)"])
def test_the_size_of_a_region_decides_its_cost(body):
    inputs = "float[1,2,9,9] x, float[1,4] boxes, float[1,5] regions"
    assert not uncompiled(model(body, inputs)).batching().predictable
