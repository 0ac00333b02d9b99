"""A small encoder in the spellings that exporters use."""

import numpy as np
from onnx import TensorProto

from tests.engine.graphs import Net

WIDTH, HEADS, WORDS, POSITIONS = 24, 3, 50, 40
LEAST = float(np.finfo(np.float32).min)


class Encoder(Net):
    def __init__(self, masking="subtract", layers=2):
        super().__init__()
        ids, self.mask = (self.input(name, ["batch", "length"], np.int64) for name in ("ids", "mask"))
        self.batch, self.length = (self.Unsqueeze(self.Gather(self.Shape(ids), axis), [0]) for axis in (0, 1))
        positions = self.Slice(self.random(1, POSITIONS, WIDTH), [0], self.length, [1])
        x = self.Add(self.Gather(self.random(WORDS, WIDTH), ids), positions)
        for _ in range(layers):
            x = self.norm(self.Add(x, self.linear(getattr(self, f"attend_{masking}")(x))))
            x = self.norm(self.Add(x, self.linear(self.Gelu(self.linear(x)))))
        self.hidden = x

    def linear(self, x):
        return self.Add(self.MatMul(x, self.random(WIDTH, WIDTH, scale=0.3)), self.random(WIDTH))

    def norm(self, x):
        return self.LayerNormalization(x, self.random(WIDTH), self.random(WIDTH))

    def dims(self, *sizes):
        return self.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def heads(self, x, order=(0, 2, 1, 3)):
        split = self.Reshape(self.linear(x), self.dims(self.batch, self.length, HEADS, -1))
        return self.Transpose(split, perm=order)

    def joined(self, context):
        return self.Reshape(self.Transpose(context, perm=(0, 2, 1, 3)), [0, 0, WIDTH])

    def scores(self, x):
        return self.Div(self.MatMul(self.heads(x), self.heads(x, (0, 2, 3, 1))), 8**0.5)

    def float_mask(self, axes):
        return self.Cast(self.Unsqueeze(self.mask, axes), to=TensorProto.FLOAT)

    def count(self, size, shape):
        return self.Reshape(self.Range(0, self.Squeeze(size), 1), shape)

    def attend_subtract(self, x, fill=LEAST):
        """Older BERT exports."""
        bias = self.Mul(self.Sub(1.0, self.float_mask([1, 2])), fill)
        return self.joined(self.MatMul(self.Softmax(self.Add(self.scores(x), bias)), self.heads(x)))

    def attend_mild(self, x):
        return self.attend_subtract(x, -10000.0)

    def attend_fill(self, x, fill=LEAST):
        """DistilBERT's masked_fill."""
        scores = self.scores(x)
        hidden = self.Expand(self.Unsqueeze(self.Equal(self.mask, 0), [1, 2]), self.Shape(scores))
        return self.joined(self.MatMul(self.Softmax(self.Where(hidden, fill, scores)), self.heads(x)))

    def attend_small_fill(self, x):
        return self.attend_fill(x, -3.0)

    def attend_dynamo(self, x):
        """The mask is read through GatherND, both sides are scaled, and NaN weights become 0."""
        grid = self.dims(self.batch, 1, 1, self.length, 1)
        rows, keys = self.count(self.batch, [-1, 1, 1, 1, 1]), self.count(self.length, [1, 1, 1, -1, 1])
        coordinates = self.Concat(self.Expand(rows, grid), self.Expand(keys, grid), axis=-1)
        seen = self.GatherND(self.Cast(self.mask, to=TensorProto.BOOL), coordinates)
        seen = self.And(self.GreaterOrEqual(self.count(self.length, [1, 1, -1, 1]), 0), seen)
        key = self.Transpose(self.Reshape(self.heads(x), self.dims(-1, self.length, 8)), perm=(0, 2, 1))
        key = self.Reshape(key, self.dims(self.batch, HEADS, 8, self.length))
        scores = self.MatMul(self.Mul(self.heads(x), 8**-0.25), self.Mul(key, 8**-0.25))
        weights = self.Softmax(self.Add(scores, self.Where(seen, 0.0, -np.inf)))
        return self.joined(self.MatMul(self.Where(self.IsNaN(weights), 0.0, weights), self.heads(x)))

    def attend_script(self, x):
        """The mask is read through a flat Gather, and heads are folded into the batch."""
        flat = self.Add(
            self.count(self.length, [1, 1, 1, -1]), self.Mul(self.count(self.batch, [-1, 1, 1, 1]), self.length)
        )
        seen = self.Gather(self.Reshape(self.Cast(self.mask, to=TensorProto.BOOL), [-1]), flat)
        bias = self.Where(self.Expand(seen, self.dims(self.batch, 1, self.length, self.length)), 0.0, LEAST)
        query, key, value = (self.Reshape(self.heads(x), self.dims(-1, self.length, 8)) for _ in range(3))
        scores = self.MatMul(query, self.Transpose(key, perm=(0, 2, 1)))
        scores = self.Add(self.Reshape(scores, self.dims(self.batch, HEADS, self.length, self.length)), bias)
        context = self.MatMul(self.Softmax(self.Reshape(scores, self.dims(-1, self.length, self.length))), value)
        return self.joined(self.Reshape(context, self.dims(self.batch, HEADS, self.length, 8)))

    def token(self, position):
        return self.Tanh(self.linear(self.Gather(self.hidden, position, axis=1)))

    def masked_sum(self):
        return self.ReduceSum(self.Mul(self.hidden, self.Expand(self.float_mask([2]), self.Shape(self.hidden))), [1])

    def masked_max(self):
        return self.ReduceMax(self.Where(self.Unsqueeze(self.Equal(self.mask, 0), [2]), -9.0, self.hidden), [1])

    def feeds(self):
        """Right and left padding, holes, a row with no token, one with a masked first token, and a mask of 2."""
        mask = np.ones((6, 21), np.int64)
        mask[1, 5:] = mask[2, :17] = mask[3, ::2] = mask[4] = mask[5, 0] = 0
        masks = [mask, mask[:1, :1], mask[1:2], np.array([[1, 2, 0, 1]])]
        return [{"ids": self.rng.integers(0, WORDS, mask.shape), "mask": mask} for mask in masks]
