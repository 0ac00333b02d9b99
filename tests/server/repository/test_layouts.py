import json
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.server.repository.support import model_of, scaler, tensor, token_sum, write, write_with_external_data
from trunkline_server.errors import InvalidRequest, NotFound, Unavailable
from trunkline_server.repository import RepositoryError


def test_every_layout_in_one_folder(serve):
    served = serve(
        {
            "flat.onnx": scaler(1),
            "plain/model.onnx": scaler(2),
            "numbered/9/model.onnx": scaler(3),
            "numbered/10/model.onnx": scaler(4),
            "exported/onnx/model.onnx": scaler(5),
            "exported/onnx/model_quantized.onnx": scaler(0),
            "named/weights.onnx": scaler(6),
            "nested/1/model.onnx/model.onnx": scaler(7),
            "docs/README.md": "not a model",
            ".hidden.onnx": b"half a copy",
        }
    )
    assert served.repository.ready
    factors = {name: served.factor(name) for name, _ in served.loaded()}
    assert factors == {"flat": 1, "plain": 2, "numbered": 4, "exported": 5, "named": 6, "nested": 7}
    assert served.repository.versions("numbered") == ["10"]


@pytest.mark.parametrize("at", ["m.onnx", "m"])
def test_the_path_may_be_one_model(serve, root, at):
    served = serve({"m.onnx": scaler(2), "m/3/model.onnx": scaler(2), "other.onnx": scaler(1)}, at=root / at)
    assert [name for name, _ in served.loaded()] == ["m"]
    assert served.factor("m") == 2


@pytest.mark.parametrize(
    ("file", "policy", "expected"),
    [
        ("model.toml", 'versions = "all"', ["1", "2", "3"]),
        ("model.toml", "latest_versions = 2", ["2", "3"]),
        ("model.toml", "versions = [1, 3]", ["1", "3"]),
        ("config.pbtxt", "version_policy { all {} }", ["1", "2", "3"]),
        ("config.pbtxt", "version_policy: { latest: { num_versions: 2 } }", ["2", "3"]),
        ("config.pbtxt", "version_policy { specific { versions: [2] } }", ["2"]),
    ],
)
def test_version_policies(serve, file, policy, expected):
    served = serve({f"m/{file}": policy} | {f"m/{version}/model.onnx": scaler(version) for version in (1, 2, 3)})
    assert served.repository.versions("m") == expected
    assert [served.factor("m", version) for version in expected] == list(map(int, expected))
    assert served.factor("m") == int(expected[-1])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"bad/model.onnx": b"\xff not protobuf"}, "ONNX"),
        ({"bad/1/model.py": "print()"}, "export the model to ONNX"),
        ({"bad/a.onnx": scaler(1), "bad/b.onnx": scaler(1)}, "choose one of a.onnx, b.onnx"),
        ({"bad.onnx": scaler(1), "bad/model.onnx": scaler(1)}, "rename one"),
        ({"bad/1/model.onnx": scaler(1), "bad/model.toml": "versions = [2]"}, "version 2, which has no folder"),
        ({"bad/tokenizer.json": "{}"}, "no model.onnx"),
    ],
)
def test_one_bad_model_stops_only_readiness(serve, root, files, reason):
    served = serve({"good.onnx": scaler(2)} | files)
    assert served.factor("good") == 2
    assert not served.repository.ready
    with pytest.raises(Unavailable, match=reason) as refusal:
        served.factor("bad")
    assert str(root) not in str(refusal.value)
    assert [(row.name, row.state) for row in served.repository.index()] == [("bad", "UNAVAILABLE"), ("good", "READY")]


def test_readiness_can_be_lenient(serve):
    assert serve({"bad.onnx": b"\xff"}, strict_readiness=False).repository.ready


def test_a_missing_repository_or_start_up_model_is_an_error(serve, root):
    with pytest.raises(RepositoryError, match="No such file"):
        serve(at=root / "absent")
    with pytest.raises(RepositoryError, match="no model 'typo'"):
        serve({"m.onnx": scaler(1)}, load_model=["typo"])


@pytest.mark.parametrize("name", ["../outside", "m/", "./m", "m/../m", "/etc", "m\0", "", "..", "M"])
def test_names_are_never_paths(serve, root, name):
    write(root.parent, {"outside/model.onnx": scaler(1)})
    served = serve({"m/model.onnx": scaler(1)}, model_control_mode="explicit", load_on_demand=True)
    with pytest.raises(NotFound):
        served.run(served.repository.load(name))
    with pytest.raises(NotFound, match="Request for unknown model"):
        served.factor(name)
    assert served.loaded() == []


@pytest.mark.parametrize("way", ["../../secret", "{secret}", "link", "folder-link/secret"])
@pytest.mark.parametrize(
    "setting",
    [
        'outputs.y.labels_file = "WAY"',
        'warmup = [{ inputs.x.file = "WAY" }]',
        'shared_tensors = [{ file = "WAY" }]',
    ],
)
def test_side_files_stay_inside_the_repository(serve, root, setting, way):
    secret = write(root.parent, {"secret": "sixteen bytes..."}) / "secret"
    write(root, {"m/model.onnx": scaler(1), "m/model.toml": setting.replace("WAY", way.format(secret=secret))})
    (root / "m/link").symlink_to(secret)
    (root / "m/folder-link").symlink_to(root.parent)
    assert "leads outside the repository" in serve().failure("m")


def test_external_data_stays_inside_the_repository(serve, root):
    write_with_external_data(root / "m/model.onnx", scaler(3), "weights.bin")
    assert serve().factor("m") == 3
    (root / "m/weights.bin").rename(root.parent / "weights.bin")
    (root / "m/weights.bin").symlink_to(root.parent / "weights.bin")
    assert "leads outside the repository" in serve().failure("m")


def test_hugging_face_cache_links_work(serve, root):
    cache = root.parent / "hub/models--owner--m"
    snapshot = cache / "snapshots/abc"
    write_with_external_data(snapshot / "onnx/model.onnx", scaler(3), "model.onnx_data")
    (cache / "blobs").mkdir()
    for index, file in enumerate(list((snapshot / "onnx").iterdir())):
        file.rename(cache / f"blobs/{index}")
        file.symlink_to(f"../../../blobs/{index}")
    (root / "m").symlink_to(snapshot)
    assert serve().factor("m") == 3
    assert serve(at=snapshot / "onnx/model.onnx").factor("model") == 3


def test_kubernetes_volume_links_work_and_their_swap_reloads(serve, root):
    for stamp, factor in (("..old", 2), ("..new", 3)):
        write_with_external_data(root / stamp / "m/model.onnx", scaler(factor), "weights.bin")
        write(root / stamp, {"m/model.toml": 'outputs.y.labels_file = "labels.txt"', "m/labels.txt": stamp})
    (root / "..data").symlink_to("..old")
    (root / "m").symlink_to("..data/m")
    served = serve()
    assert served.loaded() == [("m", "1")]
    assert served.factor("m") == 2

    (root / "..data_tmp").symlink_to("..new")
    (root / "..data_tmp").rename(root / "..data")
    served.poll()
    assert served.factor("m") == 3
    assert served.repository.get("m").outputs["y"].labels == ("..new",)


def test_an_mlserver_folder(serve):
    settings = {"name": "iris", "implementation": "mlserver_onnx.OnnxModel", "max_batch_time": 0.1}
    files = {"a/model-settings.json": json.dumps(settings | {"parameters": {"uri": "./net.onnx"}})}
    files |= {"b/model-settings.json": json.dumps({"implementation": "mine.Runtime"})}
    served = serve(files | {"a/net.onnx": scaler(2), "a/old.onnx": scaler(1), "b/model.onnx": scaler(1)})
    assert served.factor("iris") == 2
    assert served.repository.get("iris").warnings == ("model-settings.json: max_batch_time has no effect",)
    assert "'mine.Runtime' runtime is not supported" in served.failure("b")


@pytest.mark.parametrize("classes", [{"classlabels_strings": ["cat", "dog"]}, {"classlabels_int64s": [7, 9]}])
def test_zipmap_is_served_as_scores_with_labels(serve, classes):
    nodes = [
        helper.make_node("Neg", ["x"], ["scores"]),
        helper.make_node("ZipMap", ["scores"], ["probability"], domain="ai.onnx.ml", **classes),
    ]
    key = TensorProto.STRING if "classlabels_strings" in classes else TensorProto.INT64
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(key, tensor("", None).type))
    served = serve({"m.onnx": model_of(nodes, [tensor("x", ["n", 2])], [helper.make_value_info("probability", maps)])})
    spec = served.repository.get("m").outputs["probability"]
    assert (spec.datatype, spec.shape, spec.labels) == ("FP32", (-1, 2), tuple(map(str, *classes.values())))
    assert served.infer("m", x=np.float32([[1, 2]]))["probability"].tolist() == [[-1, -2]]


@pytest.mark.parametrize("width", [2, 256])
def test_a_zipmap_model_finds_its_external_data_and_reloads_with_it(serve, root, width):
    def save(factor):
        model = scaler(factor, width, y="scores")
        labels = list(range(width))
        model.graph.node.append(
            helper.make_node("ZipMap", ["scores"], ["y"], domain="ai.onnx.ml", classlabels_int64s=labels)
        )
        maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, tensor("", None).type))
        model.graph.output[0].CopyFrom(helper.make_value_info("y", maps))
        (root / "m/1/weights.bin").unlink(missing_ok=True)
        write_with_external_data(root / "m/1/model.onnx", model, "weights.bin")

    save(2)
    served = serve()
    assert (served.factor("m", width=width), len(served.repository.get("m").outputs["y"].labels)) == (2, width)
    save(3)
    served.poll()
    assert served.factor("m", width=width) == 3


@pytest.mark.parametrize(("model", "file"), [("flat", "notes.txt"), ("own", "../notes.txt")])
def test_a_clients_configuration_cannot_read_other_files_as_labels(serve, model, file):
    files = {"flat.onnx": scaler(1), "own/model.onnx": scaler(1), "notes.txt": "private"}
    served = serve(files, model_control_mode="explicit")
    with pytest.raises(InvalidRequest, match="not in a folder of the model's own"):
        served.run(served.repository.load(model, json.dumps({"output": [{"name": "y", "label_filename": file}]})))


def test_without_the_tokenizers_package_a_text_model_still_takes_tensors(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = serve({"m/model.onnx": token_sum(), "m/tokenizer.json": "{}"}).repository.get("m")
    assert model.text is None
    assert "trunkline[text]" in model.warnings[0]


def test_a_wrongly_fixed_batch_axis_on_an_output_is_shown_as_free(serve):
    negate = model_of([helper.make_node("Neg", ["x"], ["y"])], [tensor("x", ["n", 2])], [tensor("y", [1, 2])])
    models = serve({"wrong.onnx": negate, "fixed.onnx": scaler(1, batch=1)}).repository.models()
    assert [(model.outputs["y"].shape, model.has_batch_axis) for model in models] == [((1, 4), False), ((-1, 2), True)]
