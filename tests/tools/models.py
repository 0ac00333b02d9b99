"""Small seeded models for the tools to work on."""

import math

import numpy as np
import onnx
import onnxruntime

from tests.engine.graphs import Net
from tests.engine.support import make_model

HIDDEN, HEADS, LAYERS, VOCABULARY, POSITIONS = 32, 4, 2, 50, 128


def save(net, path, *outputs, opset=17):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = make_model(net.nodes, net.inputs, outputs, net.constants, opset=opset)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def in_onnxruntime(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums may saturate without VNNI
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def dense(net, x, inputs, outputs):
    return net.Add(net.MatMul(x, net.random(inputs, outputs, scale=inputs**-0.5)), net.random(outputs, scale=0.1))


def tensorflow_norm(net, x, axis):
    """`tf.nn.moments`, then `tf.nn.batch_normalization`."""
    mean = net.ReduceMean(x, axes=[axis])
    difference = net.Sub(x, mean)
    variance = net.ReduceMean(net.Mul(difference, difference), axes=[axis])
    inverse = net.Mul(net.Reciprocal(net.Sqrt(net.Add(variance, 1e-12))), 1 + net.random(HIDDEN, scale=0.1))
    return net.Add(net.Mul(x, inverse), net.Sub(net.random(HIDDEN, scale=0.1), net.Mul(mean, inverse)))


def tanh_gelu(net, x, cubic=0.044715):
    inner = net.Mul(math.sqrt(2 / math.pi), net.Add(x, net.Mul(cubic, net.Pow(x, 3.0))))
    return net.Mul(x, net.Mul(0.5, net.Add(1.0, net.Tanh(inner))))


def tensorflow_bert(path, inputs=3, classes=2, opset=12):
    """Google's BERT as tf2onnx spells it: tokens flattened to rows, one-hot segments, and sizes in int32."""
    net = Net()
    names = ["input_ids:0", "input_mask:0", "segment_ids:0"][:inputs]
    ids, mask, segments = [*(net.input(name, ["unk_1", "unk_2"], np.int32) for name in names), None, None][:3]
    sizes = net.Cast(net.Shape(ids), to=onnx.TensorProto.INT32)
    batch, length = (net.Slice(sizes, [axis], [axis + 1], [0]) for axis in (0, 1))

    def shape(*dims):
        parts = (np.array([dim], np.int32) if isinstance(dim, int) else dim for dim in dims)
        return net.Cast(net.Concat(*parts, axis=0), to=onnx.TensorProto.INT64)

    words = net.Gather(net.random(VOCABULARY, HIDDEN), net.Reshape(ids, [-1]))
    x = net.Reshape(words, shape(batch, length, HIDDEN))
    if segments:
        flat = net.Cast(net.Reshape(segments, [-1]), to=onnx.TensorProto.INT64)
        kinds = net.MatMul(net.OneHot(flat, [2], np.array([0, 1], np.float32)), net.random(2, HIDDEN))
        x = net.Add(x, net.Reshape(kinds, shape(batch, length, HIDDEN)))
    places = net.Slice(net.random(POSITIONS, HIDDEN), [0], shape(length), [0])
    x = net.Reshape(tensorflow_norm(net, net.Add(x, net.Reshape(places, shape(1, length, HIDDEN))), 2), [-1, HIDDEN])
    mask = mask or net.Expand(np.int32(1), shape(batch, length))
    keys = net.Cast(net.Reshape(mask, shape(batch, 1, length)), to=onnx.TensorProto.FLOAT)
    square = net.Mul(net.Expand(1.0, shape(batch, length, 1)), keys)
    for _ in range(LAYERS):
        split = shape(batch, length, HEADS, HIDDEN // HEADS)
        q, k, v = (net.Reshape(dense(net, x, HIDDEN, HIDDEN), split) for _ in range(3))
        scores = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
        adder = net.Mul(net.Sub(1.0, net.Reshape(square, shape(batch, 1, length, length))), -10000.0)
        weights = net.Softmax(net.Add(net.Mul(scores, (HIDDEN // HEADS) ** -0.5), adder), axis=3)
        context = net.Transpose(net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
        context = net.Reshape(context, shape(net.Mul(batch, length), HIDDEN))
        x = tensorflow_norm(net, net.Add(dense(net, context, HIDDEN, HIDDEN), x), 1)
        wide = tanh_gelu(net, dense(net, x, HIDDEN, 2 * HIDDEN))
        x = tensorflow_norm(net, net.Add(dense(net, wide, 2 * HIDDEN, HIDDEN), x), 1)
    first = net.Squeeze(net.Slice(net.Reshape(x, shape(batch, length, HIDDEN)), [0], [1], [1]), axes=[1])
    net.nodes.append(onnx.helper.make_node("Identity", [dense(net, first, HIDDEN, classes)], ["logits"]))
    logits = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["unk_1", classes])
    return save(net, path, logits, opset=opset)


def perceptron(path, seed=0, classes=3):
    net = Net(seed)
    hidden = net.Relu(dense(net, net.input("x", ["rows", 16]), 16, 64))
    net.nodes.append(onnx.helper.make_node("Identity", [dense(net, hidden, 64, classes)], ["y"]))
    return save(net, path, "y")


def residual_network(path, classes=5, opset=11):
    """With batch norms still in it, a grouped convolution and a ReLU6."""
    net = Net()

    def conv(x, inputs, outputs, group=1):
        weights = net.random(outputs, inputs // group, 3, 3, scale=(9 * inputs // group) ** -0.5)
        statistics = (offset + net.random(outputs, scale=0.1) for offset in (1, 0, 0, 1))
        return net.BatchNormalization(net.Conv(x, weights, pads=[1] * 4, group=group), *statistics)

    x = net.Relu(conv(net.input("image", ["batch", 3, 12, 12]), 3, 16))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Relu(net.Add(x, conv(net.Clip(conv(x, 16, 16, group=4), 0.0, 6.0), 16, 16)))
    features = net.Flatten(net.GlobalAveragePool(x))
    return save(net, path, net.Gemm(features, net.random(classes, 16), net.random(classes), transB=1), opset=opset)
