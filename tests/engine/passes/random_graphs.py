"""A seeded generator of graphs whose every operation is exact, or nearly, so that any real difference stands out.

Values are small multiples of a quarter, with NaNs, infinities and large integers mixed in. Inexact functions come only
last, since a comparison after them could turn a rounding error into any difference at all.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tests.engine.graphs import Net

SIZES = (1, 1, 2, 3, 5, 8, 17, 33, "n", "n", "m")
FLOAT, INT, BOOL = np.float32, np.int64, np.bool_


class Tensor(NamedTuple):
    name: str
    dtype: type
    shape: tuple


def is_found(dim):
    """Whether the data decides this size, which is then named after the value that first has it."""
    return isinstance(dim, str) and dim not in SIZES


class RandomGraph:
    def __init__(self, seed, special=True):
        self.net, self.special = Net(seed), special
        self.rng, self.inputs = self.net.rng, []
        self.tensors = [self.new_input(FLOAT, tuple(self.pick(SIZES) for _ in range(self.rng.integers(1, 5))))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_binary] * 3
        for _ in range(self.rng.integers(3, 14)):
            x = self.tensors[-1] if self.rng.random() < 0.65 else self.pick(self.tensors)
            self.tensors += filter(None, [self.pick(moves)(x)])
        ends = dict.fromkeys([self.tensors[-1], self.pick(self.tensors)][: self.rng.integers(1, 3)])
        self.model = self.net.model(*map(self.ending, ends))

    def feeds(self):
        for n, m in ((3, 7), (1, 1), (18, 2), (self.pick((0, 1, 4)), self.pick((0, 9)))):
            yield {
                x.name: self.values(x.dtype, [{"n": n, "m": m}.get(dim, dim) for dim in x.shape]) for x in self.inputs
            }

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def values(self, dtype, shape, special=True):
        values = self.rng.integers(-8, 9, shape)
        if dtype is BOOL:
            return np.asarray(values > 0)
        rare = (self.rng.random(shape) < 0.03) & (special and self.special) & (self.rng.random() < 0.3)
        if dtype is INT:
            return np.where(rare, values * (2**53 + 1), values)
        return np.where(rare, self.rng.choice([np.nan, np.inf, -np.inf], shape), values / 4).astype(FLOAT)

    def new_input(self, dtype, shape):
        self.inputs.append(x := Tensor(self.net.input(f"x{len(self.inputs)}", shape, dtype), dtype, shape))
        return x

    def partner(self, dtype, shape):
        """An operand that broadcasts to `shape`: an earlier value, a constant or a new input."""
        fits = [x for x in self.tensors if x.dtype is dtype and len(x.shape) <= len(shape)]
        fits = [x for x in fits if all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))]
        if fits and self.rng.random() < 0.5:
            return self.pick(fits).name
        smaller = tuple(
            1 if self.rng.random() < 0.3 or is_found(dim) else dim for dim in shape[self.rng.integers(len(shape) + 1) :]
        )
        if all(isinstance(dim, int) for dim in smaller) and self.rng.random() < 0.6:
            return self.values(dtype, smaller)
        return self.new_input(dtype, smaller).name

    def sizes(self, shape):
        """A shape operand, computed from the inputs as exporters do."""

        def size(dim):
            if isinstance(dim, int):
                return [dim]
            x = next(x for x in (*self.inputs, *self.tensors) if dim in x.shape)
            return self.net.Unsqueeze(self.net.Gather(self.net.Shape(x.name), x.shape.index(dim)), [0])

        return self.net.Concat(*map(size, shape), axis=0)

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def ending(self, x):
        inexact = ("Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Gelu", "Exp", "Sqrt", "Identity", "Identity")
        return getattr(self.net, self.pick(inexact) if x.dtype is FLOAT and x.shape else "Identity")(x.name)

    def add_unary(self, x):
        ops = {
            FLOAT: ("Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Sign"),
            INT: ("Neg", "Abs", "Sign"),
            BOOL: ("Not",),
        }
        return x._replace(name=getattr(self.net, self.pick(ops[x.dtype]))(x.name))

    def add_binary(self, x):
        ops = ("And", "Or", "Xor") if x.dtype is BOOL else ("Add", "Add", "Sub", "Mul", "Max", "Min", "Less", "Equal")
        op, operands = self.pick(ops), [x.name, self.partner(x.dtype, x.shape)][:: self.pick((1, -1))]
        return Tensor(getattr(self.net, op)(*operands), BOOL if op in ("Less", "Equal") else x.dtype, x.shape)

    def add_where(self, x):
        if x.dtype is BOOL and not self.special:
            return None  # ONNX Runtime lacks it
        choices = [x.name, self.partner(x.dtype, x.shape)][:: self.pick((1, -1))]
        return x._replace(name=self.net.Where(self.partner(BOOL, x.shape), *choices))

    def add_cast(self, x):
        dtype, to = self.pick(((FLOAT, TensorProto.FLOAT), (INT, TensorProto.INT64))) if x.dtype is BOOL else (BOOL, 9)
        return Tensor(self.net.Cast(x.name, to=to), dtype, x.shape)

    def add_reduce(self, x):
        if x.dtype is BOOL or not x.shape:
            return None
        axes, keep = sorted({self.axis(x), self.axis(x)}), self.pick((0, 1, 1))
        name = getattr(self.net, self.pick(("ReduceSum", "ReduceMax", "ReduceMin")))(x.name, axes, keepdims=keep)
        if keep and self.rng.random() < 0.5:
            return x._replace(name=self.net.Sub(x.name, name))
        return Tensor(
            name, x.dtype, tuple(1 if a in axes else d for a, d in enumerate(x.shape) if keep or a not in axes)
        )

    def add_matmul(self, x):
        if x.dtype is not FLOAT or not x.shape:
            return None
        shape = (*x.shape[: -2 * self.pick((1, 9))], x.shape[-1], self.pick(SIZES))
        if any(map(is_found, shape)):
            return None
        constant = all(isinstance(dim, int) for dim in shape)
        right = self.values(FLOAT, shape, special=False) if constant else self.new_input(FLOAT, shape).name
        return Tensor(self.net.MatMul(x.name, right), FLOAT, (*x.shape[:-1], shape[-1]))

    def add_flattened_layer(self, x):
        if x.dtype is not FLOAT or len(x.shape) < 3 or not isinstance(x.shape[-1], int):
            return None
        flat = self.net.Gemm(self.net.Flatten(x.name, axis=-1), self.values(FLOAT, (x.shape[-1], 4), False), 1.0)
        flat = self.pick((self.net.Relu, self.net.Identity, lambda y: self.net.Sub(y, self.net.ReduceMax(y, [0]))))(
            flat
        )
        shape = (*x.shape[:-1][:: self.pick((1, 1, -1))], 4)
        return Tensor(self.net.Reshape(flat, self.sizes(shape), allowzero=1), FLOAT, shape)

    def add_transpose(self, x):
        order = self.rng.permutation(len(x.shape)).tolist()
        return x.shape and Tensor(
            self.net.Transpose(x.name, perm=order), x.dtype, tuple(x.shape[axis] for axis in order)
        )

    def add_reshape(self, x):
        shape = [*x.shape, *[1] * (len(x.shape) < 4)]
        shape = tuple(shape[axis] for axis in self.rng.permutation(len(shape)))
        return Tensor(self.net.Reshape(x.name, self.sizes(shape), allowzero=1), x.dtype, shape)

    def add_expand(self, x):
        known = [dim for source in self.inputs for dim in source.shape] + [3]
        shape = tuple(self.pick(known) if dim == 1 else dim for dim in x.shape)
        return shape and Tensor(self.net.Expand(x.name, self.sizes(shape)), x.dtype, shape)

    def add_slice(self, x):
        if not x.shape:
            return None
        axis, step = self.axis(x), self.pick((1, 1, 2, -1, -3))
        if isinstance(size := x.shape[axis], str):
            return x._replace(name=self.net.Slice(x.name, [-1], [-(2**62)], [axis], [-1]))
        start, stop = self.rng.integers(-size, size + 1, 2).tolist()
        shape = (*x.shape[:axis], len(range(size)[start:stop:step]), *x.shape[axis + 1 :])
        return Tensor(self.net.Slice(x.name, [start], [stop], [axis], [step]), x.dtype, shape)

    def add_gather(self, x):
        if not x.shape or 0 in x.shape:
            return None
        axis = self.axis(x)
        size = x.shape[axis]
        count = self.net.Range(0, self.net.Squeeze(self.sizes([size])), 1)
        indices, shape = self.pick(((0, ()), (-1, ()), ([0, -1, 0], (3,)), ([[0]], (1, 1)), (count, (size,))))
        return Tensor(
            self.net.Gather(x.name, indices, axis=axis), x.dtype, (*x.shape[:axis], *shape, *x.shape[axis + 1 :])
        )

    def add_concat(self, x):
        if not x.shape or isinstance(x.shape[axis := self.axis(x)], str):
            return None
        other = self.pick([y for y in self.tensors if y[1:] == x[1:]])
        shape = (*x.shape[:axis], 2 * x.shape[axis], *x.shape[axis + 1 :])
        return Tensor(self.net.Concat(x.name, other.name, axis=axis), x.dtype, shape)

    def is_positive(self, x):
        return x.name if x.dtype is BOOL else self.net.Greater(x.name, x.dtype(0))

    def count_of_positives(self, x, axes):
        return self.net.ReduceSum(self.net.Cast(self.is_positive(x), to=TensorProto.INT64), axes, keepdims=0)

    def add_non_zero(self, x):
        if not x.shape:
            return None
        places = self.net.NonZero(self.is_positive(x))
        if self.rng.random() < 0.5:
            return Tensor(places, INT, (len(x.shape), places))
        return Tensor(self.net.GatherND(x.name, self.net.Transpose(places)), x.dtype, (places,))

    def add_compress(self, x):
        if len(x.shape) < 2:
            return None
        axis = self.axis(x)
        counts = self.count_of_positives(x, [other for other in range(len(x.shape)) if other != axis])
        name = self.net.Compress(x.name, self.net.Equal(self.net.Mod(counts, 2), 1), axis=axis)
        return Tensor(name, x.dtype, (*x.shape[:axis], name, *x.shape[axis + 1 :]))

    def add_if(self, x):
        """On the data or on a size. Its branches differ in the length of an axis."""
        if not x.shape:
            return None
        axis = self.axis(x)
        by_data = self.rng.random() < 0.5
        number = self.count_of_positives(x, list(range(len(x.shape)))) if by_data else self.sizes([x.shape[axis]])
        condition = self.net.Equal(self.net.Mod(number, 2), 1)

        def branch(label, copies):
            node = helper.make_node("Concat", [x.name] * copies, [f"{condition}_{label}"], axis=axis)
            return helper.make_graph([node], label, [], [helper.make_empty_tensor_value_info(node.output[0])])

        name = self.net.If(condition, then_branch=branch("then", 1), else_branch=branch("else", 2))
        return Tensor(name, x.dtype, (*x.shape[:axis], name, *x.shape[axis + 1 :]))
