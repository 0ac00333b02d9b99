import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from tests.engine.graphs import Net
from tests.engine.support import assert_same
from tests.server.support import save_model
from tests.tools import models
from tests.tools.support import command, refusal, report

X = np.arange(32).reshape(2, 16) / 8


def test_the_installed_command(perceptron):
    executable = Path(sys.executable).with_name("trunkline")
    done = subprocess.run([executable, "inspect", perceptron], capture_output=True, text=True, check=True)
    assert "[rows, 16]" in done.stdout
    assert "Batching: yes" in done.stdout
    assert not done.stderr


def test_inspect(bert):
    (model,) = report("inspect", bert)["models"]
    assert model["inputs"][0] == {"name": "input_ids:0", "type": "tensor(int32)", "shape": ["unk_1", "unk_2"]}
    assert (model["file_bytes"], model["operators"]["Softmax"]) == (bert.stat().st_size, 2)
    assert model["recognised"] == {"layer norm": 5, "attention": 2, "GELU": 2}
    assert any(label.startswith("MatMul +") and "Tanh" in label for label in model["kernels"])


def test_inspect_says_why_not(tmp_path):
    net = Net()
    x = net.input("x", ["rows", 4])
    weights = net.Softmax(net.MatMul(x, net.Transpose(x)), axis=0)
    text = command("inspect", models.save(net, tmp_path / "m.onnx", net.MatMul(weights, x))).stdout
    assert "Near miss: MatMul node 'v3': attention is not fused, since its softmax is not over the keys" in text
    assert "Batching: no: " in text


def test_inspect_several(tmp_path):
    paths = [models.perceptron(tmp_path / f"{n}.onnx", *spec) for n, spec in enumerate([(0, 2), (0, 3), (1, 2)])]
    kin, *strangers = report("inspect", *paths)["shared"]
    assert (kin["products"], kin["products_of_each"]) == (1, [2, 2])
    assert kin["weight_bytes"] >= 4 * 16 * 64
    assert all(pair["products"] == 0 and pair["weight_bytes"] < 100 for pair in strangers)
    assert "1 of 2 and 2" in command("inspect", *paths).stdout


def test_names_stay_text(tmp_path):
    net = Net()
    path = models.save(net, tmp_path / "m.onnx", net.Relu(net.input("[/bold]\x1b[2J", [1])))
    for tool in ("inspect", "run"):
        assert r"[/bold]\x1b[2J" in command(tool, path).stdout


@pytest.mark.parametrize("tool", ["inspect", "run", "profile", "optimize", "quantize"])
def test_a_file_that_is_no_model(tmp_path, tool):
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path in (tmp_path / "text.onnx", tmp_path / "missing.onnx", tmp_path):
        message = refusal(tool, path, *[tmp_path / "out.onnx"] * tool.endswith("ize"))
        assert message.startswith("error: ")
        assert message.count("\n") == 1


REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 16], "data": X.ravel().tolist()}]}
WAYS_TO_SAVE = {
    "float64.npy": lambda path: np.save(path, X),
    "fortran-big-endian.npy": lambda path: np.save(path, np.asfortranarray(X, ">f4")),
    "named.npz": lambda path: np.savez_compressed(path, x=X),
    "unnamed.npz": lambda path: np.savez(path, X),
    "list.json": lambda path: path.write_text(json.dumps(X.tolist())),
    "a=b.json": lambda path: path.write_text(json.dumps({"x": X.tolist()}), "utf-8-sig"),
    "request.JSON": lambda path: path.write_text(json.dumps(REQUEST), "utf-16"),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_run_reads_inputs_as_people_save_them(perceptron, tmp_path, name):
    WAYS_TO_SAVE[name](tmp_path / name)
    expected = models.in_onnxruntime(perceptron, {"x": X.astype(np.float32)})
    for argument in (tmp_path / name, f"x={tmp_path / name}"):
        assert_same([np.array(report("run", perceptron, "-i", argument)["y"], np.float32)], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"ids": [[1, 2], [3]], "mask": [[1]]}', "different lengths"),
        ('{"ids": [[1.5]], "mask": [[1]]}', "1.5"),
        ('{"ids": [[1]]}', "also needs ['mask']"),
        ('{"idz": [[1]]}', "not one of the model's inputs"),
        ("[[1]]", "say which"),
        ('{"ids": [1], "mask": [[1]]}', "must have shape"),
        ('{"ids": ', "cannot read"),
        (np.array([[0.5]]), "whole numbers"),
        (np.array([[2**40]]), "cannot hold"),
        (np.array([[None]]), "not an array of numbers"),
    ],
)
def test_run_refuses_inputs_that_it_would_have_to_guess_at(tmp_path, content, problem):
    model = save_model(
        tmp_path / "m.onnx", "g (int32[b, n] ids, int32[b, n] mask) => (int32[b, n] y) { y = Mul(ids, mask) }"
    )
    path = tmp_path / ("in.json" if isinstance(content, str) else "ids.npy")
    path.write_text(content) if isinstance(content, str) else np.save(path, content)
    assert problem in refusal("run", model, "--input", path)


def test_run_saves_outputs_and_texts(tmp_path):
    model = save_model(
        tmp_path / "m.onnx",
        "g (string[n] text) => (string[n] file, int64 count) { file = Identity(text)  count = Size(text) }",
    )
    np.save(source := tmp_path / "in.npy", np.array(["é", "b c"]))
    assert "'é', 'b c'" in command("run", model, "-i", source, "--save", tmp_path / "out.npz").stdout
    assert {name: array.tolist() for name, array in np.load(tmp_path / "out.npz").items()} == {
        "file": ["é", "b c"],
        "count": 2,
    }
    assert "--output" in refusal("run", model, "-i", source, "--save", tmp_path / "out.npy")
    assert not (tmp_path / "out.npy").exists()
    assert "is an input" in refusal("run", model, "-i", source, "--output", "count", "--save", source)


def test_run_on_generated_inputs(bert):
    assert np.shape(report("run", bert, "--batch", 3)["logits"]) == (3, 2)
    assert np.shape(report("run", bert, "--shape", "input_ids:0=4x7")["logits"]) == (4, 2)
    assert "--length" in refusal("run", bert, "--length", models.POSITIONS + 1)
    assert "limit" in refusal("run", bert, "--batch", 10**10)


def test_profile(bert, tmp_path):
    files = ["--trace", tmp_path / "trace.json", "--plot", tmp_path / "plot.png"]
    profiles = report("profile", bert, "--batch", "1,3", "--length", "8, 20", "--seconds", 0, *files)["profiles"]
    assert [each["shapes"]["input_ids:0"] for each in profiles] == [[1, 8], [1, 20], [3, 8], [3, 20]]
    for each in profiles:
        assert sum(cost["share"] for cost in each["by_node"]) == pytest.approx(1)
        assert sum(cost["calls"] for cost in each["by_operator"] if "Attention" in cost["name"]) == models.LAYERS
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [event["name"] for event in events if event["cat"] == "Session"] == ["1x8", "1x20", "3x8", "3x20"]
    assert all(event["ph"] == "X" and event["dur"] >= 0 <= event["ts"] for event in events)
    assert imread(tmp_path / "plot.png").std() > 0


def test_profile_counts_the_arithmetic(perceptron):
    (profile,) = report("profile", perceptron, "--batch", 5, "--length", "1,2", "--seconds", 0)["profiles"]
    operations = {cost["name"]: cost["gflops"] * 1e9 * cost["seconds"] for cost in profile["by_node"]}
    assert operations == pytest.approx({"v0": 2 * 5 * 16 * 64, "v3": 2 * 5 * 64 * 3})
    assert "GFLOP/s" in command("profile", perceptron, "--seconds", 0).stdout
    assert "positive whole numbers" in refusal("profile", perceptron, "--batch", "1,0")
