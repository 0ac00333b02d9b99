import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.repository.support import scaler, token_sum, tokenizer, write
from trunkline_server.errors import InvalidRequest, NotFound, Unavailable
from trunkline_server.repository.config import TextConfig
from trunkline_server.repository.files import Files
from trunkline_server.repository.text import TextInput, read_text_assets

X = np.ones((2, 4), np.float32)
MEMBERS = {"two/1/model.onnx": scaler(2), "three/1/model.onnx": scaler(3)}
CHAIN = """
[[steps]]
model = "three"
inputs = { x = "doubled" }

[[steps]]
model = "two"
outputs = { y = "doubled" }
"""
TRITON_CHAIN = """
platform: "ensemble"
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [4] }]
ensemble_scheduling { step [
  { model_name: "two" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "mid" } },
  { model_name: "three" model_version: 1 input_map { key: "x" value: "mid" } output_map { key: "y" value: "y" } }
] }
"""


@pytest.mark.parametrize("config", [{"chain/model.toml": CHAIN}, {"chain/config.pbtxt": TRITON_CHAIN}])
def test_an_ensemble_follows_its_members(serve, root, config):
    served = serve(MEMBERS | config | {"outer/model.toml": '[[steps]]\nmodel = "chain"'})
    model = served.repository.get("chain")
    assert (model.platform, list(model.inputs), list(model.outputs)) == ("ensemble", ["x"], ["y"])
    assert (served.factor("chain"), served.factor("outer")) == (6, 6)

    write(root, {"two/2/model.onnx": scaler(20)})
    served.poll()
    assert (served.factor("chain"), served.factor("outer")) == (60, 60)

    write(root, {"two/3/model.onnx": scaler(200, y="renamed")})
    served.poll()
    assert served.factor("chain") == 60
    assert "step 'two' has no output 'y'" in served.failure("chain")


def test_members_load_with_their_ensemble_and_it_leaves_and_returns_with_them(serve):
    served = serve(MEMBERS | {"chain/model.toml": CHAIN}, model_control_mode="explicit", load_model=["chain"])
    repository = served.repository
    assert served.factor("chain") == 6
    served.run(repository.unload("two"))
    with pytest.raises(Unavailable, match="its step 'two' was unloaded"):
        served.factor("chain")
    served.run(repository.load("two"))
    assert served.factor("chain") == 6
    served.run(repository.unload("chain", unload_dependents=True))
    assert served.loaded() == []


def test_an_ensemble_loads_when_its_missing_member_arrives(serve, root):
    served = serve({"two.onnx": scaler(2), "chain/model.toml": CHAIN})
    assert "'three', which is not in the repository" in served.failure("chain")
    write(root, {"three.onnx": scaler(3)})
    served.poll()
    assert (served.factor("chain"), served.repository.ready) == (6, True)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ('{ model = "e" }', "contain each other"),
        ('{ model = "two" }, { model = "three" }', "two steps produce 'y'"),
        ('{ model = "two" }, { model = "three", inputs.x = "y", outputs.y = "x" }', "in a circle"),
        ('{ model = "two", inputs.z = "x" }', "no input 'z'"),
        ('{ model = "two", version = 7 }', "does not serve version 7"),
        ('{ model = "two" }, { model = "sum", inputs.input_ids = "y" }', "'y' is FP32, but model 'sum' takes INT64"),
    ],
)
def test_a_miswired_ensemble_says_why(serve, steps, reason):
    served = serve(MEMBERS | {"sum.onnx": token_sum(), "e/model.toml": f"steps = [{steps}]"})
    assert reason in served.failure("e")


def test_several_models_in_one_request(serve, root):
    served = serve(MEMBERS | {"wide.onnx": scaler(1, width=8)})
    answers = served.infer("two,three", x=X)
    assert {name: value[0, 0] for name, value in answers.items()} == {"two.y": 2, "three.y": 3}
    resolve = served.repository.resolve
    assert served.run(resolve("three, two,two")) is served.run(resolve("two,three"))
    assert [row.name for row in served.repository.index()] == ["three", "two", "wide"]

    write(root, {"two/2/model.onnx": scaler(20), "two/model.toml": 'versions = "all"'})
    served.poll()
    assert served.infer("two,three", x=X)["two.y"][0, 0] == 20
    assert {name: y[0, 0] for name, y in served.infer("two:1,two:2", x=X).items()} == {"two:1.y": 2, "two:2.y": 20}

    with pytest.raises(NotFound, match="'four'"):
        served.infer("two,four", x=X)
    with pytest.raises(InvalidRequest, match=r"takes FP32 \[-1, 8\]"):
        served.infer("two,wide", x=X)
    assert "two,wide" not in {stats.name for stats in served.metrics.models()}


def test_a_tokenizer_is_a_model_and_a_step(serve):
    steps = '{ model = "words", inputs.text = "q" }, { model = "sum" }'
    served = serve(
        {
            "words/tokenizer.json": tokenizer().to_str(),
            "words/model.toml": 'file = "tokenizer.json"\ntext.max_tokens = 5',
            "sum.onnx": token_sum(),
            "e/model.toml": f'serve_outputs = ["total"]\nsteps = [{steps}]',
        }
    )
    texts = np.array(["a b c", "d"], object)
    tokens = served.infer("words", text=texts)
    assert tokens["input_ids"].tolist() == [[1, 4, 5, 6, 2], [1, 7, 2, 0, 0]]
    assert tokens["attention_mask"].tolist() == [[1] * 5, [1, 1, 1, 0, 0]]
    assert served.repository.get("e").inputs["q"].shape == (-1,)
    assert served.infer("e", q=texts)["total"].tolist() == [18, 10]
    with pytest.raises(InvalidRequest, match="6 tokens; the most is 5"):
        served.infer("e", q=np.array(["a a a a"], object))


def test_truncation_matches_the_tokenizers_library(tmp_path):
    write(tmp_path, {"tokenizer.json": tokenizer().to_str()})
    text_input = TextInput("text", read_text_assets([tmp_path], TextConfig(max_tokens=10), Files(tmp_path)), True)
    oracle = tokenizer()
    oracle.enable_truncation(10)
    sentences = st.lists(st.sampled_from("abcd"), min_size=1, max_size=12).map(" ".join)

    @settings(derandomize=True, deadline=None, max_examples=150)
    @given(st.lists(sentences, min_size=1, max_size=2))
    def check(row):
        tensors, expected = text_input.tokenize(np.array([row], object)), oracle.encode(*row)
        assert tensors[text_input.feeds["input_ids"]].tolist() == [expected.ids]
        assert tensors[text_input.feeds["token_type_ids"]].tolist() == [expected.type_ids]

    check()


def test_text_settings_come_from_the_models_own_files_and_one_tokenizer_is_shared(serve):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": "1_Pooling"} for kind in ("Pooling", "Dense")]
    files = {f"{name}/onnx/model.onnx": token_sum() for name in "ab"}
    files |= {f"{name}/tokenizer.json": tokenizer().to_str() for name in "ab"}
    files |= {
        "a/modules.json": json.dumps(modules),
        "a/1_Pooling/config.json": '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}',
        "a/sentence_bert_config.json": '{"max_seq_length": 256}',
        "b/tokenizer_config.json": '{"model_max_length": 1e30}',
        "b/config.json": '{"max_position_embeddings": 128, "id2label": {"10": "last", "2": "first"}}',
    }
    a, b = (model.text for model in serve(files).repository.models())
    assert (a.pooling, a.normalize, a.max_tokens) == ("cls", False, 256)
    assert "Dense module" in a.embedding_problem
    assert (b.pooling, b.normalize, b.max_tokens, b.labels) == ("mean", True, 128, ("first", "last"))
    assert a.tokenizer is b.tokenizer


def test_a_custom_operator_is_a_model_and_a_step(serve, tmp_path, monkeypatch):
    module = "from trunkline.session.custom import custom_operator\n"
    module += "custom_operator('repository.test', 'Cap')(lambda x, *, limit: x.clip(max=limit))"
    monkeypatch.syspath_prepend(write(tmp_path / "site", {"repository_test_operators.py": module}))
    operator = """
        operator = { domain = "repository.test", name = "Cap", attributes = { limit = 2.5 } }
        inputs.y = { datatype = "FP32", shape = [-1, 4] }
        outputs.capped = { datatype = "FP32", shape = [-1, 4] }"""
    files = MEMBERS | {"op/model.toml": operator, "e/model.toml": 'steps = [{ model = "two" }, { model = "op" }]'}
    served = serve(files, operator_modules=["repository_test_operators"])
    assert served.infer("e", x=np.float32([[0, 1, 2, 3]]))["capped"].tolist() == [[0, 2, 2.5, 2.5]]
