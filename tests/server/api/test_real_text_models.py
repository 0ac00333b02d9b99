"""Opt-in: published models, against sentence-transformers."""

import shutil

import httpx
import numpy as np
import pytest

from tests.server.support import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TEXTS = [
    "A train leaves the station at noon.",
    "",
    "  Zürich, naïve café; 日本語 🙂\n",
    "When does the train leave?",
    "The timetable is long and nobody reads it. " * 80,
]


def post(server, path, **body):
    reply = httpx.post(server.url + path, json=body | {"truncate": True}, timeout=PATIENCE, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


def copy_settings(name, folder):
    from huggingface_hub import snapshot_download

    snapshot_download(name, allow_patterns=["*.json"], local_dir=folder)
    return folder


def test_embeddings(serve, tmp_path):
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copy(graph, copy_settings(name, tmp_path / "minilm"))
    reply = post(serve(tmp_path), "/v1/embeddings", input=TEXTS)
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose([item["embedding"] for item in reply["data"]], expected, atol=1e-5)


def test_rerank_scores(serve, tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "departure time"
    oracle = CrossEncoder(name, device="cpu")
    expected = oracle.predict([(query, text) for text in TEXTS])
    tokens = oracle.tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        oracle.model,
        (),
        copy_settings(name, tmp_path / "ranker") / "model.onnx",
        kwargs={key: tokens[key] for key in names},
        output_names=["logits"],
        dynamic_shapes={key: {0: "batch", 1: "length"} for key in names},
    )
    ranking = post(serve(tmp_path), "/rerank", query=query, texts=TEXTS, raw_scores=True)
    assert [each["index"] for each in ranking] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([each["score"] for each in ranking], np.sort(expected)[::-1], atol=1e-4)
