"""The text routes on small made-up models, against NumPy."""

import contextlib
import json
from typing import NamedTuple

import httpx
import numpy as np
import onnx
import openai
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.server.repository.support import Served
from tests.server.support import PATIENCE, ServerProcess, save_model
from trunkline_server.api import TextModel
from trunkline_server.api.text.pooling import EMBEDDING
from trunkline_server.errors import NotFound

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefg"]
MAX_TOKENS = 12
_random = np.random.default_rng(0)
TABLE, SEGMENTS, HEAD = (_random.standard_normal(shape, np.float32) for shape in [(len(WORDS), 6), (2, 6), (6, 3)])
TEXTS = ["a b c d e f g", "", "g", "c c zebra", "b a"] * 9  # more than one group
POOLINGS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
}


def make_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def states_of(*texts):
    tokenizer = make_tokenizer()
    tokenizer.enable_truncation(MAX_TOKENS)
    encoding = tokenizer.encode(*texts)
    return TABLE[encoding.ids] + SEGMENTS[encoding.type_ids]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def write_text_model(folder, classes=0, shape="B, L", mask=True, **settings):
    names = ["input_ids", "token_type_ids", *["attention_mask"] * mask]
    body = "w = Gather(table, input_ids)  s = Gather(segments, token_type_ids)  last_hidden_state = Add(w, s)"
    output = f"float[{shape}, 6] last_hidden_state"
    if classes:
        body += """ m = Cast <to = 1> (attention_mask)  c = Unsqueeze(m, two)  k = Mul(last_hidden_state, c)
            total = ReduceSum <keepdims = 0> (k, one)  logits = MatMul(total, head)"""
        output = f"float[B, {classes}] logits"
    inputs = ", ".join(f"int64[{shape}] {name}" for name in names)
    path = save_model(folder / "model.onnx", f"g ({inputs}) => ({output}) {{ {body} }}")
    model = onnx.load(path)
    weights = {"table": TABLE, "segments": SEGMENTS, "head": HEAD[:, :classes], "one": [1], "two": [2]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), name) for name, v in weights.items())
    onnx.save(model, path)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in {"tokenizer_config": {"model_max_length": MAX_TOKENS}, **settings}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))


class Clients(NamedTuple):
    web: httpx.Client
    openai: openai.OpenAI


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    for mode in POOLINGS:
        write_text_model(root / mode, modules=modules, **{"1_Pooling/config": {f"pooling_mode_{mode}": True}})
    write_text_model(root / "plain")
    write_text_model(root / "fixed", shape=f"1, {MAX_TOKENS}")
    write_text_model(root / "maskless", mask=False)
    write_text_model(root / "dense", modules=[*modules, {"type": "sentence_transformers.models.Dense", "path": "2"}])
    write_text_model(root / "ranker", classes=1)
    write_text_model(root / "mood", classes=3, config={"id2label": {"0": "sad", "1": "calm", "2": "glad"}})
    save_model(root / "numbers.onnx", "g (float[N] x) => (float[N] y) { y = Identity(x) }")
    with ServerProcess(root) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE) as web:
        transport = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=transport) as client:
            yield Clients(web, client)


def test_the_pooled_graph_is_built_with_the_model_and_counts_no_request(tmp_path):
    write_text_model(tmp_path / "plain")
    with contextlib.closing(Served(tmp_path)) as served:
        served.repository.preparations.append(TextModel.prepare)
        served.run(served.repository.start())
        model, pooled = served.repository.get("plain").family()
        assert (list(pooled.outputs), model.stats.successes) == ([EMBEDDING], 0)

        served.repository.settings.model_repository.append("hf://owner/plain@main/model.onnx")
        assert served.run(TextModel.find(served.repository, "owner/plain", "embed")).served is model
        with pytest.raises(NotFound):
            served.run(TextModel.find(served.repository, "other/plain", "embed"))


def embed(clients, model, texts, **options):
    reply = clients.openai.embeddings.create(model=model, input=texts, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_follows_the_models_settings(clients, mode):
    assert_close(embed(clients, mode, TEXTS), [POOLINGS[mode](states_of(text)) for text in TEXTS])


@pytest.mark.parametrize("model", ["plain", "fixed", "maskless"])
def test_without_settings_it_is_the_normalised_mean(clients, model):
    assert_close(embed(clients, model, TEXTS), unit(np.array([states_of(text).mean(0) for text in TEXTS])))


def test_openais_options(clients):
    mean = states_of("a b").mean(0)
    assert_close(embed(clients, "plain", "a b", encoding_format="float"), [unit(mean)])
    assert_close(embed(clients, "plain", "a b", dimensions=2), [unit(mean[:2])])
    assert clients.openai.embeddings.create(model="plain", input=["a b", "c"]).usage.prompt_tokens == 7
    listed = {model.id for model in clients.openai.models.list()}
    assert "plain" in listed and "numbers" not in listed
    with pytest.raises(openai.NotFoundError):
        embed(clients, "text-embedding-3-small", "a")


@pytest.mark.parametrize("words", [MAX_TOKENS - 1, 100_000])
def test_long_text_is_refused_unless_it_may_be_cut(clients, words):
    text = "b " * words
    with pytest.raises(openai.BadRequestError, match="truncate"):
        embed(clients, "plain", text)
    assert_close(embed(clients, "plain", text, extra_body={"truncate": True}), [unit(states_of(text).mean(0))])


def test_embed_under_a_models_own_base_url(clients):
    reply = clients.web.post("/v2/models/plain/embed", content='{"inputs": "a", "normalize": false}')
    assert_close(reply.json(), [states_of("a").mean(0)])


def test_rerank_finds_the_only_reranker(clients):
    texts = ["a b c d e f g a b c d", "g", "c c"]
    logits = np.array([states_of("a f", text).sum(0) @ HEAD[:, 0] for text in texts])
    request = {"query": "a f", "texts": texts, "truncate": True}
    ranking = clients.web.post("/rerank", json=request | {"return_text": True}).json()
    assert [(each["index"], each["text"]) for each in ranking] == [(i, texts[i]) for i in np.argsort(-logits)]
    assert_close([each["score"] for each in ranking], sorted(1 / (1 + np.exp(-logits)), reverse=True))
    raw = clients.web.post("/rerank", json=request | {"raw_scores": True}).json()
    assert_close([each["score"] for each in raw], sorted(logits, reverse=True))


def test_classify_a_text_a_pair_and_a_batch(clients):
    def classify(inputs):
        return clients.web.post("/predict", json={"model": "mood", "inputs": inputs}).json()

    def check(classes, *texts):
        odds = np.exp(states_of(*texts).sum(0) @ HEAD)
        assert [each["label"] for each in classes] == [["sad", "calm", "glad"][i] for i in np.argsort(-odds)]
        assert_close([each["score"] for each in classes], sorted(odds / odds.sum(), reverse=True))

    check(classify("a b"), "a b")
    check(classify(["a", "b"]), "a", "b")
    batch = [["a", "g g"], ["c"], ["d e f"]]
    for classes, row in zip(classify(batch), batch, strict=True):
        check(classes, *row)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": "a"}, "set 'model' to one of"),
        ("/v1/embeddings", {"model": "numbers", "input": "a"}, "tokenizer.json"),
        ("/v1/embeddings", {"model": "mood", "input": "a"}, "cannot embed"),
        ("/v1/embeddings", {"model": "dense", "input": "a"}, "Dense"),
        ("/v1/embeddings", {"model": "plain", "input": [[5, 6]]}, "send text"),
        ("/v1/embeddings", {"model": "plain", "input": []}, "from 1 to 2048"),
        ("/v1/embeddings", {"model": "plain", "input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/embeddings", {"model": "plain", "input": "a", "dimensions": 7}, "has 6 dimensions"),
        ("/embed", {"model": "plain", "inputs": "a", "truncation_direction": "Left"}, "truncation_direction"),
        ("/rerank", {"model": "mood", "query": "a", "texts": ["b"]}, "cannot rerank"),
        ("/classify", {"model": "mood", "inputs": ["a", "b", "c"]}, "a batch such as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(clients, path, body, cause):
    reply = clients.web.post(path, json=body)
    assert (reply.status_code, cause in str(reply.json()["error"])) == (400, True), reply.text
