import ml_dtypes
import numpy as np
import pytest

import trunkline
from tests.engine.graphs import Net, session_of
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument
from trunkline.providers.cpu import provider
from trunkline.providers.cpu.jit import bfloat16, compiler, current_target
from trunkline.providers.cpu.jit.target import BFLOAT16_TARGETS, runnable_targets

PRODUCTS = [
    ("MatMul", (1, 70), (70, 50), {}),
    ("MatMul", (2, 37, 130), (130, 70), {}),
    ("MatMul", (9, 7), (7, 3), {}),
    ("MatMul", (13, 6), (3, 6, 20), {}),
    ("Conv", (2, 6, 9, 8), (10, 6, 3, 3), {"pads": (1, 1, 1, 1), "strides": (2, 2)}),
    ("Conv", (1, 8, 11), (6, 4, 2), {"group": 2}),
]


@pytest.fixture(params=[target.name for target in runnable_targets(bfloat16=True)])
def each_target(request, monkeypatch):
    monkeypatch.setenv("TRUNKLINE_CPU_TARGET", request.param)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def product(op, shape, weights, attrs):
    net = Net()
    return net.model(net.Neg(getattr(net, op)(net.input("x", shape), weights, **attrs)))


def in_bfloat16(model, precision="bf16"):
    return trunkline.InferenceSession(
        model.SerializeToString(), None, [("CPUExecutionProvider", {"precision": precision})]
    )


@pytest.mark.parametrize(("op", "shape", "weight_shape", "attrs"), PRODUCTS)
def test_a_product_is_the_float_product_of_rounded_operands(op, shape, weight_shape, attrs, each_target):
    net = Net()
    x, weights = net.random(*shape), net.random(*weight_shape, scale=0.2)
    in_pairs = bfloat16.has_pair_sums(current_target()) and weight_shape[1 if op == "Conv" else -2] % 2 == 0
    oracle = session_of(product(op, shape, rounded(weights), attrs), plain=True)
    actual = in_bfloat16(product(op, shape, weights, attrs)).run(None, {"x": x})
    assert_same(actual, oracle.run(None, {"x": rounded(x) if in_pairs else x}), rtol=2e-5, atol=2e-5)


def test_rounding_is_to_the_nearest_and_keeps_what_is_not_finite(each_target):
    column = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, np.inf, np.nan, -3e38], np.float32)
    column.view(np.uint32)[4] = 0x7F800001
    x = np.stack([column, np.zeros_like(column)], 1)
    (y,) = in_bfloat16(product("MatMul", x.shape, np.ones((2, 1), np.float32), {})).run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        expected = rounded(column) if bfloat16.has_pair_sums(current_target()) else column
    np.testing.assert_array_equal(-y[:, 0], expected)


def test_a_float32_session_of_the_same_weights_keeps_every_digit():
    net = Net()
    x, weights = net.random(3, 600), net.random(600, 600)
    model = product("MatMul", x.shape, weights, {})
    rough = in_bfloat16(model)
    assert_same(session_of(model).run(None, {"x": x}), [-(x @ weights)], rtol=1e-4, atol=1e-4)
    assert np.abs(rough.run(None, {"x": x})[0] + x @ weights).max() > 1e-2


@pytest.mark.parametrize("target", BFLOAT16_TARGETS.values(), ids=["x86", "arm"])
def test_products_compile_to_the_processors_own_instruction(target, monkeypatch):
    texts, compiled = [], compiler.object_code
    session_of(product("MatMul", (1, 2), np.ones((2, 2), np.float32), {}))  # the pool's own code is for this processor
    monkeypatch.setattr(provider, "current_target", lambda: target)
    monkeypatch.setattr(compiler, "_addresses", {})
    monkeypatch.setattr(compiler, "_link", lambda name, text, _: texts.append(text) or len(compiled(text, target)))
    op, shape, weight_shape, attrs = PRODUCTS[4]
    in_bfloat16(product(op, shape, np.ones(weight_shape, np.float32), attrs))
    assert any("dpbf16ps" in text or "bfdot" in text for text in texts)


def test_an_unknown_precision_is_refused():
    with pytest.raises(InvalidArgument, match=r"precision must be one of \['fp32', 'bf16'\], not 'fp8'"):
        in_bfloat16(product("MatMul", (1, 2), np.ones((2, 2), np.float32), {}), "fp8")
