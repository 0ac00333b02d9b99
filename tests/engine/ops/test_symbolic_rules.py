"""Shape, content and axis rules against what the operators really compute. Generated kernels trust these rules."""

import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.engine.support import assert_same, make_model, run, run_onnxruntime
from tests.engine.test_onnx_nodes import CASES, as_value
from trunkline.errors import InvalidArgument, TrunklineError
from trunkline.graph import Type, Unknown
from trunkline.graph.dims import evaluator, is_symbol, symbols_in
from trunkline.graph.facts import Facts
from trunkline.graph.ir import placeholder
from trunkline.graph.model import load
from trunkline.ops.builder import Builder
from trunkline.ops.evaluate import evaluate
from trunkline.ops.registry import find
from trunkline.ops.sizes import SIZES
from trunkline.passes.rewrite import rewrite

INT_MAX, INT_MIN = 2**63 - 1, -(2**63)


class NotCovered(Exception):
    """The graph was typed under a guess that these inputs break, so the rules claim nothing."""


def typed_graph(model, arrays, known, is_symbolic):
    types = [Type(x.dtype, tuple(known.fresh() if is_symbolic(size) else size for size in x.shape)) for x in arrays]
    return rewrite(load(model.SerializeToString()).graph, Builder(known), types)


def compute(node, inputs):
    definition = find(node)
    return evaluate(node, definition, inputs, definition.keywords(node))


def interpret(graph, known, arrays):
    """Runs the graph node by node, holding each value to its type and content. Returns every value."""
    sizes, values = {}, {value: value.array for value in graph.uses if value.weight}

    def record(produced, results):
        for value, array in zip(produced, results):
            for dim, size in zip(value.type.dims or (), np.shape(array) if value.type.dims else ()):
                if is_symbol(dim):
                    sizes.setdefault(str(dim), size)
        due = [guard for guard in known.guards if symbols_in([guard]) <= sizes.keys()]
        if known.speculate and (0 in sizes.values() or min(evaluator(due)(sizes), default=0) < 0):
            raise NotCovered
        for value, array in zip(produced, results):
            if value.type.is_tensor:
                assert (array.dtype, array.shape) == (value.dtype, evaluator(value.shape)(sizes)), value.node
            if value.type.content is not None:
                assert tuple(array.flat) == evaluator(list(value.content.flat))(sizes), value.node
            values[value] = array

    record(graph.inputs, arrays)
    for node in graph.nodes:
        if node.kind == SIZES:
            results = [np.array(evaluator(node.attrs["dims"])(sizes), node.output.dtype).reshape(node.attrs["shape"])]
        elif find(node) is None or find(node).lowers:
            raise NotCovered
        else:
            results = compute(node, [value and values[value] for value in node.inputs])
        record(node.outputs, results)
    return values


def check_axis_rule(node, values, rng):
    """Picking positions along a mapped axis of the inputs must pick the same positions of the outputs."""
    rule = node.kind != SIZES and find(node).pure and find(node).axes
    if not rule or not all(value.type.is_tensor for value in (*node.operands, *node.outputs)):
        return
    try:
        maps = [axes or () for axes in rule(node)]
    except Unknown:
        return
    assert all(len(axes) in (0, value.rank) for value, axes in zip(node.inputs, maps) if value), node
    for target in {axis for axes in maps for axis in axes} - {None}:
        length = values[node.output].shape[target]
        order, inputs = rng.sample(range(length), length), [value and values[value] for value in node.inputs]
        for position, axes in enumerate(maps):
            for axis in (axis for axis, to in enumerate(axes) if to == target and inputs[position].shape[axis] != 1):
                inputs[position] = np.take(inputs[position], np.array(order, int), axis)
        for value, actual in zip(node.outputs, compute(node, inputs)):
            assert_same(actual, np.take(values[value], np.array(order, int), target), rtol=1e-2, atol=1e-4)


def check_rules(model, feed, rng):
    """Returns whether the guesses held. With or without guesses, typing must not change the answer or hide an error."""
    arrays, covered = list(feed.values()), False
    try:
        exact = Facts(speculate=True)
        graph = typed_graph(model, arrays, exact, lambda size: False)
        values = interpret(graph, exact, arrays)
        expected = [values.get(value) if not value.weight else value.array for value in graph.outputs]
    except TrunklineError:
        expected = None
    except NotCovered:
        return False
    for known in (Facts(speculate=False), Facts(speculate=True)):
        try:
            graph = typed_graph(model, arrays, known, lambda size: size > 1 or rng.random() < 0.3)
        except InvalidArgument:
            assert known.speculate or expected is None
            continue
        try:
            values = interpret(graph, known, arrays)
        except NotCovered:
            continue
        except InvalidArgument:
            assert expected is None
            continue
        assert expected is not None, "an invalid run went through"
        if all(find(node).pure for node in graph.nodes):
            assert_same([v.array if v.weight else values[v] for v in graph.outputs], expected, rtol=1e-2, atol=1e-4)
        if covered := known.speculate:
            with known.in_force():
                for node in graph.nodes:
                    check_axis_rule(node, values, rng)
    return covered


class Chain:
    """A random graph in the style of an exporter's: data movement whose parameters are computed from shapes."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], {}
        shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 4, 6, 6, 7]) for _ in range(rng.randint(1, 3))]
        self.feed = {"x": np.arange(np.prod(shape), dtype=np.float32).reshape(shape)}
        self.rank = len(shape)

    def op(self, op, *inputs, outputs=1, **attrs):
        names = [f"v{len(self.nodes)}_{slot}" for slot in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.name(value) for value in inputs], names, **attrs))
        return self.rng.choice(names)

    def name(self, value):
        if isinstance(value, str):
            return value
        self.constants[name := f"c{len(self.constants)}"] = np.array(value, np.int64)
        return name

    def axis(self, extra=0):
        return self.rng.randrange(-self.rank - extra, self.rank + extra)

    def size(self, depth=2):
        """A tensor of one integer."""
        kind = self.rng.randrange(7 if depth else 3)
        if kind == 0:
            return [self.rng.randint(-2, 5)]
        if kind < 4:
            return self.op("Gather", self.op("Shape", "x"), [self.rng.randrange(self.feed["x"].ndim)])
        a, b = self.size(depth - 1), self.size(depth - 1)
        if kind < 6:
            return self.op(self.rng.choice(["Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max"]), a, b)
        test = self.op(self.rng.choice(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]), a, b)
        return self.op("Where", test, self.op("Neg", a), self.op("Abs", b))

    def sizes(self, count, *others):
        parts = [[self.rng.choice(others)] if self.rng.random() < 0.6 else self.size() for _ in range(count)]
        return self.op("Concat", *parts, axis=0)

    def bound(self):
        return self.sizes(1, 0, 1, -1, -3, 9, -9, 10**6, -(10**6), 2**31 - 1, INT_MAX, INT_MIN)

    def step(self, x):
        rng, op = self.rng, self.op
        match rng.randrange(14):
            case 0 | 1 | 2:
                return op("Slice", x, self.bound(), self.bound(), [self.axis()], [rng.choice([1, 1, 2, 3, -1, -2])])
            case 3:
                kept = rng.randrange(self.rank + 1)
                self.rank = kept + 2
                return op("Reshape", x, op("Concat", [0] * kept, self.sizes(1, 1, 2), [-1], axis=0))
            case 4:
                self.rank += 1
                return op("Expand", x, self.sizes(self.rank, 1))
            case 5:
                return op("Tile", x, self.sizes(self.rank, 1, 1, 2))
            case 6:
                return op("Pad", x, self.sizes(2, 0, 1, -1), "", [self.axis()], mode=rng.choice(["constant", "edge"]))
            case 7:
                return op("Concat", x, rng.choice([x, "x"]), axis=self.axis())
            case 8:
                return op("Split", x, axis=self.axis(), num_outputs=2, outputs=2)
            case 9:
                start, limit = (op("Squeeze", self.size()) for _ in range(2))
                return op("Gather", x, op("Range", start, limit, rng.choice([1, 2, -1, -3])), axis=self.axis())
            case 10:
                return op(
                    "Add", x, op("ConstantOfShape", self.sizes(1, 1), value=numpy_helper.from_array(np.ones(1, "f")))
                )
            case 11:
                return op("Transpose", x, perm=rng.sample(range(self.rank), self.rank))
            case 12:
                axis, self.rank = self.axis(), 2
                return op("Flatten", x, axis=axis)
        axis, self.rank = self.axis(1), self.rank + 1
        return op("Unsqueeze", x, [axis])

    def model(self):
        x = "x"
        for _ in range(self.rng.randint(1, 3)):
            x = self.step(x)
        return make_model(self.nodes, self.feed, [x], self.constants, symbolic=True)


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.slow)], ids=str)
def test_rules_agree_with_random_exporter_chains(seeds):
    covered = 0
    for seed in seeds:
        chain = Chain(random.Random(seed))
        try:
            covered += check_rules(chain.model(), chain.feed, chain.rng)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert covered > len(seeds) / 4


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)], ids=str)
def test_sessions_agree_with_onnxruntime_on_random_exporter_chains(seeds):
    compared = 0
    for seed in seeds:
        chain = Chain(random.Random(seed))
        model = chain.model()
        try:
            expected = run_onnxruntime(model, chain.feed)
        except Exception:  # its errors share no base class
            continue
        assert_same(run(model, chain.feed), expected)
        compared += 1
    assert compared > len(seeds) / 2


def with_constant_parameters(case):
    """The case's model with its small inputs, all but the first, as initializers; and the feed that remains."""
    model, feed = type(case.model)(), {}
    model.CopyFrom(case.model)
    for position, (info, data) in enumerate(zip(case.model.graph.input, case.data_sets[0][0])):
        value = as_value(data)
        if not isinstance(value, np.ndarray):
            return None
        if position and value.ndim < 2 and value.size <= 8:
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
        else:
            feed[info.name] = value
    return model, feed


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_rules_agree_with_the_standards_cases(stride):
    covered, failures = 0, {}
    for name, case in list(CASES.items())[::stride]:
        nodes = case.model.graph.node
        if len(nodes) == 1 and not any(attr.HasField("g") for attr in nodes[0].attribute):
            try:
                covered += bool(prepared := with_constant_parameters(case)) and check_rules(*prepared, random.Random(0))
            except (AssertionError, TrunklineError, IndexError) as error:
                failures[name] = error
    assert not failures
    assert covered > 1000 / stride


def test_an_exporters_shape_arithmetic_leaves_no_work_for_the_run():
    known = Facts(speculate=True)
    b, batch, length = Builder(known), known.fresh(), known.fresh()
    x = placeholder("x", Type(np.dtype(np.float32), (batch, length, 12)))
    shape = b.op("Shape", x)
    steps = b.op("Gather", shape, 1)
    heads = b.op("Concat", b.op("Slice", shape, [0], [1]), b.op("Unsqueeze", steps, [0]), [-1, 4], axis=0)
    ones = b.op("ConstantOfShape", b.op("Shape", shape), value=np.ones(1, np.int64))
    wanted = b.op("Where", b.op("Equal", shape, b.op("Mul", ones, -1)), ones, shape)

    assert b.op("Reshape", x, heads).shape == (batch, length, 3, 4)
    assert b.op("Expand", 1.0, wanted).shape == (batch, length, 12)
    assert b.op("Range", 0, steps, 1).shape == (length,)
    assert [part.shape[2] for part in b.multi("Split", 3, x, axis=2)] == [4, 4, 4]
    assert not known.guards
    assert b.op("Slice", np.zeros((1, 512)), [0], b.op("Unsqueeze", steps, [0]), [1]).shape == (1, length)
    assert known.guards == {512 - length}


def test_nested_floor_divisions_have_one_form():
    rng, size = random.Random(0), Facts(speculate=True).fresh()
    assert (size // 5 // 2 + 1) // 4 == (size + 10) // 40
    for _ in range(300):
        symbolic, actual = size, (start := rng.randrange(500))
        for _ in range(rng.randint(1, 5)):
            factor, offset, divisor = rng.choice([1, 1, 1, -1, 3]), rng.randint(-7, 7), rng.choice([2, 3, 4, -2])
            symbolic, actual = ((dim * factor + offset) // divisor for dim in (symbolic, actual))
        assert evaluator([symbolic])({str(size): start}) == (actual,)
