import numpy as np
import onnx
import pytest

import trunkline as rt
from tests.engine.graphs import Net
from tests.engine.support import assert_same
from tests.tools import models
from tests.tools.support import command, refusal, report
from trunkline.tools.measure import difference
from trunkline.tools.samples import Sizes, sample_for


def quantize(source, target, *flags):
    return report("quantize", source, target, "--seconds", 0, *flags)


def assert_close_in_both_runtimes(source, target, feed, within):
    onnx.checker.check_model(target)
    expected = models.in_onnxruntime(source, feed)
    for outputs in models.in_onnxruntime(target, feed), rt.InferenceSession(target).run(None, feed):
        assert 0 < difference(outputs, expected).rms < within


@pytest.fixture
def images(tmp_path):
    np.save(path := tmp_path / "images.npy", np.random.default_rng(0).standard_normal((12, 3, 12, 12)))
    return path


def test_by_row_a_request_does_not_depend_on_its_batch(bert, tmp_path):
    np.savez(tmp_path / "feed.npz", **(feed := sample_for(rt.InferenceSession(bert), Sizes(6, 9, ragged=True), seed=5)))
    result = quantize(bert, target := tmp_path / "out.onnx", "--input", tmp_path / "feed.npz")
    assert result["quantised"] == {"MatMul": 6 * models.LAYERS + 2}
    assert result["file_bytes"] == {"before": bert.stat().st_size, "after": target.stat().st_size}
    session = rt.InferenceSession(target)
    (actual,), (expected,) = session.run(None, feed), models.in_onnxruntime(bert, feed)
    rms = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert result["errors"]["logits"]["rms"] == pytest.approx(rms, rel=1e-2)
    assert_close_in_both_runtimes(bert, target, feed, 0.05)
    alone = session.run(None, {name: array[2:3] for name, array in feed.items()})
    assert_same(alone[0], session.run(None, feed)[0][2:3])


def test_an_optimised_model_can_be_quantised(bert, tmp_path):
    report("optimize", bert, fused := tmp_path / "fused.onnx")
    assert quantize(fused, target := tmp_path / "out.onnx")["quantised"] == {"MatMul": 6 * models.LAYERS + 2}
    feed = sample_for(rt.InferenceSession(bert), Sizes(6, 9, ragged=True), seed=5)
    assert difference(models.in_onnxruntime(target, feed), models.in_onnxruntime(bert, feed)).rms < 0.05


def test_one_scale_a_tensor_rules_out_batching(perceptron, tmp_path):
    assert quantize(perceptron, tmp_path / "rows.onnx")["batches"] == {"before": True, "after": True}
    result = quantize(perceptron, target := tmp_path / "tensor.onnx", "--scale-per-tensor", "--reduce-range")
    assert result["batches"] == {"before": True, "after": False}
    assert_close_in_both_runtimes(perceptron, target, {"x": Net().random(5, 16)}, 0.04)
    whole = [array for array in map(onnx.numpy_helper.to_array, onnx.load(target).graph.initializer) if array.ndim == 2]
    assert [np.abs(array).max() for array in whole] == [63, 63]


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("attrs", [{}, {"transB": 1, "alpha": 0.5, "beta": 2.0}, {"transA": 1}])
def test_gemm(tmp_path, opset, attrs):
    net = Net()
    weights = net.random(8, 8) * np.array([0, 1e-3, 1, 1, 1, 1, 1, 10], np.float32)
    source = models.save(
        net, tmp_path / "in.onnx", net.Gemm(net.input("x", [8, 8]), weights, net.random(8), **attrs), opset=opset
    )
    quantize(source, tmp_path / "out.onnx")
    assert_close_in_both_runtimes(
        source, tmp_path / "out.onnx", {"x": net.random(8, 8) * np.arange(8, dtype="f4")[:, None]}, 0.02
    )


def test_lstm_and_embeddings(tmp_path):
    net = Net()
    x = net.Gather(net.random(4096, 16), net.input("ids", ["steps", "batch"], np.int64))
    weights = (net.random(2, *shape, scale=0.2) for shape in ((32, 16), (32, 8), (64,)))
    weights = [net.Identity(each) for each in weights]  # exporters seldom store them as the operator reads them
    source = models.save(net, tmp_path / "in.onnx", net.LSTM(x, *weights, hidden_size=8, direction="bidirectional"))
    result = quantize(source, tmp_path / "out.onnx", "--length", 2)
    assert result["quantised"] == {"Gather": 1, "LSTM": 1}
    assert result["file_bytes"]["after"] < result["file_bytes"]["before"] / 3
    assert_close_in_both_runtimes(source, tmp_path / "out.onnx", {"ids": net.rng.integers(4096, size=(7, 3))}, 0.03)


def test_static_runs_in_integers(tmp_path, images):
    source, target = models.residual_network(tmp_path / "in.onnx"), tmp_path / "out.onnx"
    result = quantize(source, target, "--calibration", images)
    assert result["quantised"] == {"Conv": 3, "MaxPool": 1, "Add": 1, "GlobalAveragePool": 1, "Gemm": 1}
    assert_close_in_both_runtimes(source, target, {"image": Net(1).random(4, 3, 12, 12)}, 0.02)
    operators = [placed.operator for placed in rt.InferenceSession(target).get_placements()]
    assert (operators.count("ConvInteger"), operators.count("Conv")) == (3, 0)


def test_calibration_from_a_folder_is_the_same(tmp_path, images):
    source, folder = models.residual_network(tmp_path / "in.onnx"), tmp_path / "samples"
    folder.mkdir()
    (folder / ".DS_Store").write_bytes(b"\0")
    for number, image in enumerate(np.load(images)):
        np.save(folder / f"{number:02}.npy", image if number % 2 else image[None])
    quantize(source, tmp_path / "a.onnx", "--calibration", images)
    assert (
        "same top class"
        in command("quantize", source, tmp_path / "b.onnx", "--calibration", folder, "--seconds", 0).stdout
    )
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize("static", [False, True])
def test_a_family_keeps_its_trunk_shared(tmp_path, images, static):
    build, flags = (models.residual_network, ["--calibration", images]) if static else (models.tensorflow_bert, [])
    members = [tmp_path / f"{classes}.onnx" for classes in (2, 3)]
    for classes, target in enumerate(members, 2):
        quantize(build(tmp_path / "in.onnx", classes=classes), target, *flags)
    result = report("inspect", *members)
    (shared,) = result["shared"]
    assert shared["products"] == shared["products_of_each"][0] - 1
    assert shared["weight_bytes"] > 0.7 * result["models"][0]["weight_bytes"]


def test_excluded_nodes_stay_in_floats(perceptron, tmp_path):
    assert quantize(perceptron, tmp_path / "out.onnx", "--exclude", "*0")["quantised"] == {"MatMul": 1}
    assert "no node is named 'typo'" in refusal("quantize", perceptron, tmp_path / "out.onnx", "--exclude", "typo")


def test_refusals_leave_no_file(tmp_path, images):
    net, target = Net(), tmp_path / "out.onnx"
    source = models.save(
        net, tmp_path / "in.onnx", net.Conv(net.input("image", ["n", 3, 12, 12]), net.random(4, 3, 1, 1))
    )
    assert "--calibration quantises them" in refusal("quantize", source, target)
    for problem, samples in {
        "not finite": np.full((2, 3, 12, 12), np.nan),
        "no sample": np.ones((0, 3, 12, 12)),
        "must have shape": np.ones((2, 12, 12, 3)),
    }.items():
        np.save(images, samples)
        assert problem in refusal("quantize", source, target, "--calibration", images)
    assert sorted(tmp_path.iterdir()) == [images, source]
