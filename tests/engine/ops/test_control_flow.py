"""If, Loop, Scan, sequences and optionals."""

import numpy as np
import pytest

from tests.engine.support import assert_matches_onnxruntime, assert_same, parse, run, run_onnxruntime
from trunkline.errors import InvalidArgument
from trunkline.plan import program

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)

BRANCHES = """
g (bool c, float[N, 4] x, int64 i) => (float[?, ?] y) {
    doubled = Add(x, x)
    picked = If(c) <
        then_branch = t () => (float[?, 4] row) { r = Gather(doubled, i) zero = Constant<value_ints = [0]>()
                                                  row = Unsqueeze(r, zero) },
        else_branch = e () => (float[4, ?] columns) { columns = Transpose(x) }>
    y = Relu(picked)
}"""

COUNTING = """
g (int64 trips, bool start, float[4] x, float bound) => (float[4] total, float[?, 4] history) {
    total, history = Loop(%s, x) <
    body = b (int64 i, bool go, float[4] sum) => (bool more, float[4] next, float[4] seen) {
        step = Cast<to = 1>(i)
        next = Add(sum, step)
        top = ReduceMax<keepdims = 0>(next)
        more = Less(top, bound)
        seen = Mul(next, x)
    }>
}"""


@pytest.mark.parametrize(("condition", "index"), [(True, 1), (False, 1), (False, 99)])
def test_only_the_chosen_branch_runs(condition, index):
    assert_matches_onnxruntime(parse(BRANCHES), {"c": np.array(condition), "x": ROWS, "i": np.array(index)})


@pytest.mark.parametrize("bounds", ["trips, start", '"", start', 'trips, ""'])
@pytest.mark.parametrize(("trips", "start"), [(3, True), (100, True), (0, True), (-1, True), (5, False)])
def test_loop_ends_by_count_or_by_condition(bounds, trips, start):
    feed = {"trips": np.array(trips), "start": np.array(start), "x": ROWS[0], "bound": np.array(20, np.float32)}
    assert_matches_onnxruntime(parse(COUNTING % bounds), feed)


def test_nested_loops_read_outer_values_and_grow_their_state():
    model = parse("""
    g (int64 n, float[?] x) => (float[?] y) {
        y = Loop(n, "", x) <body = outer (int64 i, bool a, float[?] s) => (bool a2, float[?] s2) {
            a2 = Identity(a)
            s2 = Loop(i, "", s) <body = inner (int64 j, bool b, float[?] t) => (bool b2, float[?] t2) {
                b2 = Identity(b)
                k = Add(i, j)
                f = Cast<to = 1>(k)
                scaled = Mul(x, f)
                t2 = Concat<axis = 0>(t, scaled)
            }>
        }>
    }""")
    assert_matches_onnxruntime(model, {"n": np.array(4), "x": ROWS[1]})


def test_a_loop_without_iterations_or_declared_types_still_types_its_scan_outputs():
    model = parse("""
    g (int64 n, int32[2] x) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool a) => (a2, seen) { a2 = Identity(a) seen = Neg(x) }>
    }""")
    assert_matches_onnxruntime(model, {"n": np.array(0), "x": np.ones(2, np.int32)})


def test_a_scan_output_that_changes_shape_is_refused():
    model = parse("""
    g (int64 n) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool a) => (a2, seen) {
            a2 = Identity(a) one = Constant<value_int = 1>() seen = Range(one, i, one)
        }>
    }""")
    with pytest.raises(InvalidArgument, match="changes shape"):
        run(model, {"n": np.array(3)})


SUMMING = """body = b (float[?] sum, float[?] row) => (float[?] next, float[?] seen) {
    next = Add(sum, row) seen = Neg(next) }, num_scan_inputs = 1"""


@pytest.mark.parametrize(
    ("layout", "width"),
    [
        ("scan_input_directions = [1]", 4),
        ("scan_input_axes = [-1], scan_output_axes = [1]", 3),
        ("scan_output_directions = [1], scan_output_axes = [-1]", 4),
    ],
)
def test_scan_axes_and_directions(layout, width):
    model = parse(f"g (float[?] s, float[?, ?] x) => (a, b) {{ a, b = Scan(s, x) <{SUMMING}, {layout}> }}")
    assert_matches_onnxruntime(model, {"s": np.ones(width, np.float32), "x": ROWS})


def test_opset_8_scans_each_row_to_its_own_length():
    text = f"g (int64[2] n, float[2, 2] s, float[2, 3, 2] x) => (a, b) {{ a, b = Scan(n, s, x) <{SUMMING}> }}"
    feed = {"n": np.array([3, 1]), "s": np.ones((2, 2), np.float32), "x": ROWS.reshape(2, 3, 2)}
    assert_matches_onnxruntime(parse(text, opset=8), feed)


EDITING = """
g (seq(float[?]) s, float[?] x, int64 at) => (seq(float[?]) longer, seq(float[?]) shorter, y, n, joined) {
    longer = SequenceInsert(s, x, at)
    shorter = SequenceErase(longer)
    y = SequenceAt(longer, at)
    n = SequenceLength(shorter)
    joined = ConcatFromSequence<axis = -1, new_axis = 1>(longer)
}"""


@pytest.mark.parametrize("position", [0, 2, -1, -2])
def test_editing_a_sequence_leaves_the_callers_list_alone(position):
    sequence = [ROWS[0], ROWS[1]]
    assert_matches_onnxruntime(parse(EDITING), {"s": sequence, "x": ROWS[2], "at": np.array(position)})
    assert_same(sequence, [ROWS[0], ROWS[1]])


def test_a_position_outside_a_sequence_is_named():
    with pytest.raises(InvalidArgument, match=r"position 2 is outside \[-1, 1\]"):
        run(parse(EDITING), {"s": [ROWS[0]], "x": ROWS[2], "at": np.array(2)})


def test_an_optional_input_may_be_left_out():
    model = parse("""
    g (optional(float[4]) given, float[4] fallback) => (y) {
        present = OptionalHasElement(given)
        y = If(present) <then_branch = t () => (float[4] a) { a = OptionalGetElement(given) },
                         else_branch = e () => (float[4] b) { b = Identity(fallback) }>
    }""")
    assert_matches_onnxruntime(model, {"fallback": ROWS[0]})
    assert_matches_onnxruntime(model, {"given": ROWS[1], "fallback": ROWS[0]})


def chain_of_ifs(length):
    """Each step halves or triples. The first value and a middle one are also read at the end."""
    step = """
        s{0} = ReduceMax <keepdims = 0> (x{0})
        c{0} = Greater (s{0}, one)
        x{1} = If (c{0}) <
            then_branch = t () => (float[N] a{0}) {{ a{0} = Div (x{0}, two) }},
            else_branch = e () => (float[N] b{0}) {{ b{0} = Mul (x{0}, three) }}
        >"""
    return parse(f"""g (float[N] x0) => (float[N] y, float[N] x3)
        <float one = {{1}}, float two = {{2}}, float three = {{3}}> {{
        {"".join(step.format(number, number + 1) for number in range(length))}
        y = Sum (x0, x{length // 2}, x{length})
    }}""")


def test_planning_a_chain_of_branches_takes_work_in_proportion_to_its_length(monkeypatch):
    planned, specialise = [], program.specialise
    monkeypatch.setattr(
        program,
        "specialise",
        lambda graph, *args, **options: planned.append(len(graph.nodes)) or specialise(graph, *args, **options),
    )
    model, feed = chain_of_ifs(60), {"x0": np.float32([0.1, 0.7])}
    assert_same(run(model, feed), run_onnxruntime(model, feed))
    assert sum(planned) < 25 * 60
