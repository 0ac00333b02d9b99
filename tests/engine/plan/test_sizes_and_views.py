import operator
from itertools import pairwise

import numpy as np
import pytest

from trunkline.graph import Unknown
from trunkline.graph.dims import evaluator, exact_quotient, lower_bound, symbol
from trunkline.providers.memory_plan import assign_slots
from trunkline.providers.strided import Buffer, View


@pytest.mark.parametrize("seed", range(20))
def test_symbolic_arithmetic_is_integer_arithmetic(seed):
    rng = np.random.default_rng(seed)
    sizes = {f"s{number}": int(rng.integers(1, 40)) for number in range(3)}
    pool = [(symbol(number), sizes[f"s{number}"]) for number in range(3)] + [(n, n) for n in (-3, 1, 2, 6)]
    for _ in range(60):
        (a, x), (b, y) = (pool[index] for index in rng.integers(len(pool), size=2))
        operation = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)[rng.integers(5)]
        try:
            dim, value = operation(a, b), operation(x, y)
            assert b == 0 or exact_quotient(a * b, b) == a
        except (Unknown, ZeroDivisionError):
            continue
        assert evaluator([dim])(sizes) == (value,)
        assert lower_bound(dim) <= value
        pool.append((dim, value))


@pytest.mark.parametrize("seed", range(200))
def test_views_see_what_numpy_sees(seed):
    rng = np.random.default_rng(seed)
    array = buffer = np.arange(72, dtype=np.float32).reshape(2, 3, 1, 12)
    view = View.new(array.dtype, array.shape)
    for move in rng.integers(3, size=4):
        if move == 0:
            order = rng.permutation(array.ndim).tolist()
            array, view = array.transpose(order), view.permuted(order)
        elif move == 1:
            array = array[..., ::-2]
            view = view.sliced(array.ndim - 1, view.shape[-1] - 1, array.shape[-1], -2)
        else:
            first = int(rng.choice([size for size in range(1, 73) if array.size % size == 0]))
            if reshaped := view.reshaped((first, 1, array.size // first)):
                array, view = array.reshape(first, 1, -1), reshaped
        np.testing.assert_array_equal(view.over(buffer), array)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_share_a_slot_are_never_alive_together(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(int(size) * symbol(0)) for size in rng.integers(1, 9, 30)]
    uses = [[buffers[step], *(buffers[max(step - back, 0)] for back in rng.integers(5, size=2))] for step in range(30)]
    steps = {buffer: [step for step, used in enumerate(uses) if buffer in used] for buffer in buffers}
    slots = assign_slots(uses)
    assert sorted(map(len, slots))[-1] > 1 and sum(map(len, slots)) == len(buffers)
    assert all(steps[early][-1] < steps[late][0] for slot in slots for early, late in pairwise(slot))
