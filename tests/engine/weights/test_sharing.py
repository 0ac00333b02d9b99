"""Within a process, equal tensors exist once, and for no longer than their last user."""

import gc
import io

import numpy as np
import pytest

import trunkline as rt
from tests.engine.graph.samples import samples
from tests.engine.session.support import normal, session
from tests.engine.support import assert_same
from trunkline.weights import derive, intern, intern_from, registry

SIDE = 160
BYTES = SIDE * SIDE * 4
FEED = {"x": normal(9, 3, SIDE)}
A, B, C = (normal(seed, SIDE, SIDE) / 12 for seed in range(3))


def layers(a=A, b=B, c=C, names="abc", alpha=1.0):
    """The first weight is folded and then packed; the others are only packed."""
    text = f"""g (float[n, {SIDE}] x) => (y) {{
        minus = Neg({names[0]})
        h1 = MatMul(x, minus)
        h2 = MatMul(h1, {names[1]})
        h3 = Elu <alpha = {alpha}> (h2)
        y = MatMul(h3, {names[2]})
    }}"""
    loaded = session(text, dict(zip(names, (a, b, c))))
    hidden = FEED["x"] @ -a @ b
    assert_same(loaded.run(None, FEED), [np.where(hidden > 0, hidden, alpha * np.expm1(hidden)) @ c], atol=1e-4)
    return loaded


def large(loaded):
    return {key for key, nbytes in loaded.weight_usage().items() if nbytes >= BYTES}


def nudged(array):
    copy = array.copy()
    copy[-1, -1] = np.nextafter(copy[-1, -1], np.float32(9))
    return copy


@pytest.mark.parametrize(
    ("change", "shared"),
    [({"names": "pqr"}, 3), ({"alpha": 0.5}, 3), ({"a": nudged(A)}, 2), ({"b": nudged(B)}, 2), ({"b": C, "c": B}, 3)],
    ids=["names", "attribute", "one bit, folded", "one bit, packed", "order"],
)
def test_near_identical_models_share_what_is_equal_and_nothing_else(change, shared):
    first, second = layers(), layers(**change)
    assert len(large(first)) == len(large(second)) == 3, "only the packed form of each weight is resident"
    assert len(large(first) & large(second)) == shared


def test_a_remembered_kernel_serves_only_calls_of_the_same_form():
    feed = {"a": normal(0, 4, 4), "b": normal(1, 4, 4)}
    a, b = feed.values()
    cases = [("Sub(a, b)", a - b), ("Sub(b, a)", b - a), ("Sub(a, a)", a - a), ("Sub(a, turned)", a - b.T)]
    cases += [("Sub(a, w)", a - A[:4, :4]), ("Div(a, zero)", a * np.inf), ("Div(a, minus_zero)", a * -np.inf)]
    constants = {"w": A[:4, :4], "zero": np.array(0.0, np.float32), "minus_zero": np.array(-0.0, np.float32)}
    for call, expected in cases * 2:
        text = f"g (float[4, 4] a, float[4, 4] b) => (y) {{ turned = Transpose(b)\n y = {call} }}"
        assert_same(session(text, constants).run(None, feed), [expected])


def test_equal_bytes_of_another_type_shape_or_sign_of_zero_are_not_equal():
    zeros = np.zeros((2, 3), np.float32)
    arrays = [zeros, zeros.view(np.int32), zeros.reshape(3, 2), -zeros, np.array(["a", "bc"], object)]
    arrays.append(np.array(["ab", "c"], object))
    assert len({intern(array).key for array in arrays}) == len(arrays)


def test_a_tensor_from_a_file_has_the_same_name_and_its_own_values():
    array = normal(0, 300, 1000)
    held = intern_from(io.BytesIO(array.tobytes()), 0, array.dtype, array.shape)
    assert held is intern(array) is intern_from(io.BytesIO(b"ab" + array.tobytes()), 2, array.dtype, array.shape)
    other = intern_from(io.BytesIO(nudged(array).tobytes()), 0, array.dtype, array.shape)
    assert_same([held.array, other.array], [array, nudged(array)], rtol=0, atol=0)


def test_shared_buffers_are_read_only():
    weight = intern(A)
    for shared in (weight, derive("doubled", [weight], lambda: 2 * weight.array)):
        with pytest.raises(ValueError, match="read-only"):
            shared.array[0] = 0


def test_a_weight_that_gave_way_to_its_packed_form_is_recovered_for_another_use():
    packer = layers()
    rows = session("g (int64[n] i) => (y) { y = Gather(b, i) }", {"b": B})
    del packer
    assert_same(rows.run(None, {"i": np.int64([7, 0])}), [B[[7, 0]]], rtol=0, atol=0)


def test_a_paged_out_weight_keeps_its_values_but_no_memory():
    weight = intern(nudged(C))
    weight.page_out()
    assert weight.resident() == {}
    assert_same(weight.array, nudged(C), rtol=0, atol=0)


def _convolutional():
    text = """g (float[n, 32, 8, 8] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wide)
        b = Conv <group = 32> (a, deep)
        c = Flatten(b)
        d = Gemm <transB = 1> (c, dense)
        y = LayerNormalization(d, scale)
    }"""
    shapes = {"wide": (32, 32, 3, 3), "deep": (32, 1, 3, 3), "dense": (400, 32 * 36), "scale": (400,)}
    return session(text, {name: normal(77, *shape) for name, shape in shapes.items()}), {"x": normal(0, 1, 32, 8, 8)}


def _with_subgraphs():
    text = f"""g (float[n, {SIDE}] x, bool c) => (y) {{
        y = If(c) <then_branch = t () => (r) {{ r = MatMul(x, w) }}, else_branch = e () => (s) {{ s = Neg(x) }}>
    }}"""
    return session(text, {"w": normal(78, SIDE, SIDE)}), FEED | {"c": np.array(True)}


def _ensemble():
    steps = [rt.Step(layers(3 * A, 3 * B, scale * C), outputs={"y": str(scale)}) for scale in (0.5, 0.25)]
    return rt.compose(steps), FEED


def _from_file():
    proto, feed = samples()["large tensor"]
    return rt.InferenceSession(proto.SerializeToString()), feed


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live():
    return {key for key, weight in registry._live.items() if weight.nbytes > 1024}


def assert_freed_at_once(make):
    before = live()
    loaded, feed = make()
    loaded.run(None, feed)
    loaded.profile(None, feed)
    loaded.batching()
    with pytest.raises(rt.errors.InvalidArgument):
        loaded.run(None, {})
    assert loaded.weight_usage().keys() & (live() - before)
    del loaded
    assert live() <= before


@pytest.mark.parametrize("make", [_convolutional, _with_subgraphs, _ensemble, _from_file])
def test_weights_are_freed_with_their_last_user_without_a_collection(make, no_collector):
    assert_freed_at_once(make)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["family0-dynamo", "minilm-int8", "tiny-gpt2-sdpa-script", "resnet18-script", "lstm-script", "forest"]
)
def test_real_models_weights_are_freed_without_a_collection(name, no_collector):
    from benchmarks import models

    assert_freed_at_once(lambda: (rt.InferenceSession(models.path(name)), models.feed(name)))
