"""Model files as people have them, and as disks and downloads leave them."""

import contextlib
import gc
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import trunkline as rt
from tests.engine.graph.samples import damaged, samples, sparse_tensor
from tests.engine.session.support import model, normal, options
from tests.engine.support import assert_matches_onnxruntime, assert_same, make_model, run
from trunkline import errors

W = normal(0, 128, 128)
FEED = {"x": normal(1, 2, 128)}
PRODUCT = "g (float[n, 128] x) => (y) { y = MatMul(x, w) }"


def assert_multiplies(loaded, weight=W):
    assert_same(loaded.run(None, FEED), [FEED["x"] @ weight], atol=1e-4)


def with_external(location, **entries):
    proto = model(PRODUCT)
    tensor = proto.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=W.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return proto.SerializeToString()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def test_external_data_as_onnx_saves_it(tmp_path):
    onnx.save(model(PRODUCT, {"unused": W + 1, "w": W}), tmp_path / "m.onnx", save_as_external_data=True)
    assert_multiplies(rt.InferenceSession(tmp_path / "m.onnx"))


def test_external_data_of_a_model_in_bytes_needs_its_folder(tmp_path):
    put(tmp_path / "sub/w.bin", b"odd" + W.tobytes() + b"more")
    data = with_external("sub/w.bin", offset=3)
    with pytest.raises(errors.InvalidGraph, match="from its path"):
        rt.InferenceSession(data)
    folder = options({"session.model_external_initializers_file_folder_path": str(tmp_path)})
    assert_multiplies(rt.InferenceSession(data, folder))


def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path):
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(put(tmp_path / "blobs/1", with_external("w.bin")))
    (snapshot / "w.bin").symlink_to(put(tmp_path / "blobs/2", W.tobytes()))
    assert_multiplies(rt.InferenceSession(snapshot / "model.onnx"))


@pytest.mark.parametrize("location", ["../secret", "sub/../../secret", "{root}/secret", "link", "linked/secret"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    put(tmp_path / "secret", W.tobytes())
    path = put(tmp_path / "model/m.onnx", with_external(location.format(root=tmp_path)))
    (tmp_path / "model/link").symlink_to(tmp_path / "secret")
    (tmp_path / "model/linked").symlink_to(tmp_path)
    with pytest.raises(errors.InvalidGraph, match="outside the model's folder"):
        rt.InferenceSession(path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent", {}, "does not exist"),
        ("", {}, "does not exist"),
        ("pipe", {}, "does not exist"),
        ("circle", {}, "circle"),
        ("a\0b", {}, "damaged"),
        ("w.bin", {"offset": 4}, "damaged"),
        ("w.bin", {"offset": -4}, "too short"),
        ("w.bin", {"length": 2**40}, "too short"),
        ("w.bin", {"offset": "start"}, "damaged"),
    ],
)
def test_missing_or_short_external_data_is_explained(tmp_path, location, entries, message):
    put(tmp_path / "w.bin", W.tobytes())
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "circle").symlink_to("circle")
    with pytest.raises(errors.Fail, match=message) as caught:
        rt.InferenceSession(put(tmp_path / "m.onnx", with_external(location, **entries)))
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    rows, marks = 600_000, normal(0, 2, 1024)
    with open(tmp_path / "table.bin", "wb") as file:
        file.write(marks[0].tobytes())
        file.seek((rows - 1) * 4096)
        file.write(marks[1].tobytes())
    proto = model("g (int64[n] i) => (y) { y = Gather(table, i) }")
    table = proto.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, 1024])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    loaded = rt.InferenceSession(put(tmp_path / "m.onnx", proto.SerializeToString()))
    assert_same(loaded.run(None, {"i": np.int64([0, rows - 1])}), [marks])


def with_sparse(values, indices, shape=(2, 3)):
    feed = {"x": np.ones((2, 3), np.float32)}
    proto = make_model([helper.make_node("Add", ["x", "s"], ["y"])], feed, ["y"])
    proto.graph.sparse_initializer.append(sparse_tensor("s", np.float32(values), indices, shape))
    return proto, feed


@pytest.mark.parametrize(
    ("values", "indices"),
    [([5, 7], [1, 5]), ([5, 7], [[0, 1], [1, 2]]), ([5, 7, 9], np.int32([4, 0, 4])), ([], np.int64([]))],
)
def test_sparse_initializers_in_both_layouts(values, indices):
    assert_matches_onnxruntime(*with_sparse(values, indices))


@pytest.mark.parametrize(
    ("values", "indices", "shape"),
    [
        ([1], [6], (2, 3)),
        ([1], [-1], (2, 3)),
        ([1], [[0, 3]], (2, 3)),
        ([1], [0, 1], (2, 3)),
        ([1], [0], (2**30, 2**30)),
    ],
)
def test_a_damaged_sparse_initializer_is_named(values, indices, shape):
    with pytest.raises(errors.InvalidGraph, match="sparse tensor 's'"):
        run(*with_sparse(values, indices, shape))


def with_functions(functions):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[2] x) => (float[2] y, float[2] z) {{ y = local.Outer <gain = 3.0> (x)\n z = local.Outer(x) }}
        {functions}""")


_LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_local_functions_nest_and_pass_attributes_on():
    proto = with_functions(f"""
        {_LOCAL} Outer <gain: float = 0.5> (a) => (b) {{ t = local.Inner <slope: float = @gain> (a)\n b = Add(t, a) }}
        {_LOCAL} Inner <slope> (a) => (t) {{ t = LeakyRelu <alpha: float = @slope> (a) }}""")
    assert_same(run(proto, {"x": np.float32([-2, 2])}), [np.float32([-8, 4]), np.float32([-3, 4])])


def test_a_recursive_function_is_refused():
    with pytest.raises(errors.InvalidGraph, match="nest more than"):
        run(with_functions(f"{_LOCAL} Outer <gain> (a) => (b) {{ b = local.Outer(a) }}"), {})


def test_one_message_lists_every_missing_operator():
    proto = model("""g (bool c, float[1] x) => (y) {
        a = com.example.First(x)
        b = NoSuchOperator(a)
        y = If(c) <then_branch = t () => (r) { r = com.example.Hidden(b) }, else_branch = e () => (s) { s = Neg(b) }>
    }""")
    with pytest.raises(errors.NotImplemented) as caught:
        run(proto, {})
    assert str(caught.value).endswith(
        "NoSuchOperator (opset 21), com.example.First (opset 1), com.example.Hidden (opset 1)"
    )


@pytest.mark.parametrize(
    ("content", "error"),
    [(b"", errors.InvalidProtobuf), (b"version https://git-lfs", errors.InvalidProtobuf), (None, errors.NoSuchFile)],
)
def test_a_file_that_is_no_model(tmp_path, content, error):
    with pytest.raises(error):
        rt.InferenceSession(tmp_path / "m.onnx" if content is None else put(tmp_path / "m.onnx", content))


@pytest.mark.parametrize("name", samples())
def test_a_truncated_file_never_loads(name):
    proto, _ = samples()[name]
    del proto.metadata_props[:], proto.opset_import[3 if name == "control" else 1 :]
    data = proto.SerializeToString()
    for length in [*range(0, len(data), 1 + len(data) // 150), *range(len(data) - 30, len(data))]:
        with pytest.raises(errors.Fail):
            rt.InferenceSession(data[:length])


@pytest.mark.parametrize("seeds", [range(160), pytest.param(range(160, 5000), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", samples())
def test_a_damaged_file_works_or_gives_the_engines_own_error(name, seeds, monkeypatch):
    monkeypatch.setattr("trunkline.ops.limits.MAX_ITERATIONS", 100)
    (proto, feed), worked = samples()[name], 0
    for seed in seeds:
        with contextlib.suppress(errors.TrunklineError):
            chosen = options({"trunkline.generated_kernels": str(int(seed % 10 == 0))})
            rt.InferenceSession(damaged(proto, seed), chosen).run(None, feed)
            worked += 1
    assert 0 < worked < len(seeds)


def supplying(**arrays):
    chosen = options()
    for name, array in arrays.items():
        chosen.add_initializer(name, rt.OrtValue.ortvalue_from_numpy(array))
    return chosen


def test_a_supplied_initializer_is_what_gets_folded_and_packed_and_outlives_its_array():
    proto = model("g (float[n, 128] x) => (y) { m = Neg(w)\n y = MatMul(x, m) }", {"w": W})
    supplied = normal(5, 128, 128)
    loaded = rt.InferenceSession(proto.SerializeToString(), supplying(w=supplied, of_another_model=W))
    supplied[...] = 0
    del supplied
    gc.collect()
    assert_multiplies(loaded, -normal(5, 128, 128))


def test_a_supplied_initializer_reaches_subgraphs_and_replaces_missing_external_data():
    assert_multiplies(rt.InferenceSession(with_external("absent"), supplying(w=W)))
    branch = "b () => (r) <float[1] w = {1}> { r = Neg(w) }"
    proto = model(f"g (bool c) => (y) {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}")
    loaded = rt.InferenceSession(proto.SerializeToString(), supplying(w=np.float32([7])))
    assert_same(loaded.run(None, {"c": np.array(True)}), [np.float32([-7])])


@pytest.mark.parametrize("array", [W[:64], W.astype(np.float64), W.reshape(-1)], ids=["rows", "dtype", "rank"])
def test_a_supplied_initializer_must_have_the_models_type(array):
    with pytest.raises(errors.InvalidArgument, match=r"'w' is float32\[128, 128\] in the model"):
        rt.InferenceSession(model(PRODUCT, {"w": W}).SerializeToString(), supplying(w=array))


def test_an_opset_yet_to_come_is_refused():
    opset = onnx.defs.onnx_opset_version() + 1
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[2] x) => (float[2] y) {{ y = Relu(x) }}'
    with pytest.raises(rt.errors.NotImplemented, match=rf"Relu \(opset {opset}\)"):
        rt.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
