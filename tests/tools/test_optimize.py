from collections import Counter

import numpy as np
import onnx
import pytest

import trunkline as rt
from benchmarks import models as exports
from tests.engine.graphs import Net
from tests.engine.support import assert_same
from tests.tools import models
from tests.tools.support import command, refusal, report
from trunkline.tools import draft, optimise
from trunkline.tools.samples import Sizes, sample_for


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def assert_fused_and_unchanged(source, target, layers):
    assert report("inspect", source)["models"][0]["recognised"]["attention"] == layers
    report("optimize", source, target)
    written = operators(target)
    assert written["MultiHeadAttention"] == written["Gelu"] + written["FastGelu"] == layers
    assert not written.keys() & {"Softmax", "Erf", "ReduceMean"}
    assert report("inspect", target)["models"][0]["recognised"]["attention"] == layers
    original, fused = rt.InferenceSession(source), rt.InferenceSession(target)
    assert fused.batching().rows_independent == original.batching().rows_independent
    for sizes in Sizes(1, 1), Sizes(5, 19, ragged=True):
        feed = sample_for(original, sizes, seed=7)
        expected = models.in_onnxruntime(source, feed)
        for outputs in original.run(None, feed), fused.run(None, feed), models.in_onnxruntime(target, feed):
            assert_same(outputs, expected, atol=2e-5)


@pytest.mark.parametrize("inputs", [1, 2, 3])
def test_tensorflow_bert(tmp_path, inputs):
    source = models.tensorflow_bert(tmp_path / "bert.onnx", inputs)
    assert_fused_and_unchanged(source, tmp_path / "out.onnx", models.LAYERS)
    assert operators(tmp_path / "out.onnx")["LayerNormalization"] == 2 * models.LAYERS + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in exports.MODELS if n.startswith("tiny-")])
def test_pytorch_exports(tmp_path, name):
    assert_fused_and_unchanged(exports.path(name), tmp_path / "out.onnx", 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in exports.MODELS if n.startswith("tiny-") and "vit" not in n])
def test_every_token_keeps_its_answer_under_any_mask(tmp_path, name):
    report("optimize", exports.path(name), target := tmp_path / "out.onnx")
    feed = exports.feed(name, 4)
    mask = feed["attention_mask"]
    mask[1, :5] = mask[2, ::2] = mask[3] = 0
    assert_same(*(models.in_onnxruntime(path, feed) for path in (target, exports.path(name))), atol=2e-5)


@pytest.mark.slow
def test_exported_longformer_takes_memory_in_proportion_to_length():
    largest = []
    for name in ("longformer512", "longformer2048"):
        session, feed = rt.InferenceSession(exports.path(name)), exports.feed(name)
        feed["attention_mask"][:, -37:] = 0
        assert_same(session.run(None, feed), models.in_onnxruntime(exports.path(name), feed), atol=2e-5)
        largest.append(max(tensor.nbytes for kernel in session.profile(None, feed) for tensor in kernel.outputs))
    assert largest[1] < 4.5 * largest[0]


def test_optimising_twice_changes_nothing(bert, tmp_path):
    assert "2 MultiHeadAttention" in command("optimize", bert, tmp_path / "once.onnx").stdout
    assert report("optimize", tmp_path / "once.onnx", tmp_path / "twice.onnx")["fused"] == {}
    assert operators(tmp_path / "once.onnx") == operators(tmp_path / "twice.onnx")


def centred(net, x, axis):
    return net.Sub(x, net.ReduceMean(x, axes=[axis]))


def norm(net, x, axis=-1, degrees=1.0):
    variance = net.Mul(net.ReduceMean(net.Pow(centred(net, x, axis), 2.0), axes=[axis]), degrees)
    return net.Div(centred(net, x, axis), net.Sqrt(net.Add(variance, 1e-5)))


def erf_gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


SPELLINGS = {
    "norm without weights": (norm, {"LayerNormalization": 1}),
    "norm of another axis": (lambda net, x: norm(net, x, axis=1), {}),
    "norm with Bessel's correction": (lambda net, x: norm(net, x, degrees=8 / 7), {}),
    "RMS norm": (lambda net, x: net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-5))), {}),
    "erf GELU": (erf_gelu, {"Gelu": 1}),
    "GELU, then more": (lambda net, x: net.Mul(erf_gelu(net, x), 3.0), {"Gelu": 1}),
    "tanh GELU": (models.tanh_gelu, {"FastGelu": 1}),
    "GELU with another constant": (lambda net, x: models.tanh_gelu(net, x, cubic=0.045), {}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_the_real_thing_is_recognised(tmp_path, name):
    (build, fused), net = SPELLINGS[name], Net()
    source = models.save(net, tmp_path / "in.onnx", build(net, net.input("x", ["batch", 8, 8])))
    assert report("optimize", source, tmp_path / "out.onnx")["fused"] == fused
    feed = {"x": net.random(2, 8, 8, scale=3)}
    assert_same(*(models.in_onnxruntime(path, feed) for path in (tmp_path / "out.onnx", source)), atol=1e-5)


def test_attention_that_multiplies_its_scores_by_an_input_is_kept(tmp_path):
    net = Net()
    x, gate = net.input("x", ["batch", 2, 6, 4]), net.input("gate", ["batch", 1, 6, 6])
    scores = net.Mul(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])), gate)
    source = models.save(net, tmp_path / "in.onnx", net.MatMul(net.Softmax(scores), x))
    result = report("optimize", source, tmp_path / "out.onnx")
    assert result["fused"] == {}
    assert "multiplied by a tensor" in result["notes"][0]


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(("padding_bias", "fused"), [(-3.4e38, {"MultiHeadAttention": 1}), (-1e4, {})])
def test_scores_zeroed_by_a_causal_mask_keep_their_answers_after_left_padding(tmp_path, opset, padding_bias, fused):
    net, causal = Net(), np.tril(np.ones((1, 1, 6, 6), np.float32))
    x, mask = net.input("x", ["batch", 2, 6, 4]), net.input("mask", ["batch", 1, 1, 6])
    scores = net.Add(net.Mul(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])), causal), (1 - causal) * -1e4)
    weights = net.Softmax(net.Add(scores, net.Mul(net.Sub(1.0, mask), padding_bias)), axis=3)
    source = models.save(net, tmp_path / "in.onnx", net.MatMul(weights, x), opset=opset)
    target = tmp_path / "out.onnx"
    assert report("optimize", source, target)["fused"] == fused
    masks = np.float32([[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0]])
    feed = {"x": net.random(4, 2, 6, 4), "mask": masks[:, None, None]}
    assert_same(*(models.in_onnxruntime(path, feed) for path in (target, source)), atol=1e-5)


def test_batch_norms_are_folded(tmp_path):
    source = models.residual_network(tmp_path / "in.onnx")
    assert report("optimize", source, tmp_path / "out.onnx")["fused"] == {"Conv with BatchNormalization": 3}
    assert "BatchNormalization" not in operators(tmp_path / "out.onnx")


def test_a_wrong_result_is_never_written(bert, tmp_path, monkeypatch):
    (target := tmp_path / "out.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(optimise, "_gelu", lambda speller, gelu: speller.patch.op("Relu", speller.name(gelu.x)))
    assert "nothing was written" in command("optimize", bert, target, status=1).stderr
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"earlier"


@pytest.mark.parametrize("tool", ["optimize", "quantize"])
def test_no_input_is_overwritten(perceptron, tmp_path, tool):
    onnx.save(onnx.load(perceptron), perceptron, save_as_external_data=True, location="weights.bin")
    (tmp_path / "link.onnx").symlink_to(perceptron)
    (tmp_path / "hard.onnx").hardlink_to(perceptron)
    np.save(tmp_path / "x.npy", np.ones((2, 16)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in before:
        assert "is an input" in refusal(tool, perceptron, target, "--input", tmp_path / "x.npy")
    assert "does not exist" in refusal(tool, perceptron, tmp_path / "no" / "out.onnx")
    assert "is a folder" in refusal(tool, perceptron, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weights_too_large_for_one_file_go_beside_it(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "LARGEST_SINGLE_FILE", 1000)
    report("optimize", bert, first := tmp_path / "first.onnx")
    report("optimize", first, second := tmp_path / "second.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{n}.onnx{s}" for n in ("first", "second") for s in ("", ".data")
    }
    feed = sample_for(rt.InferenceSession(bert), Sizes(2, 5))
    assert_same(models.in_onnxruntime(second, feed), models.in_onnxruntime(bert, feed), atol=2e-5)
