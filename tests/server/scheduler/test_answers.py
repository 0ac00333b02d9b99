"""The scheduler over the real engine: an answer is the same alone and among any batch-mates."""

import asyncio

import numpy as np
import pytest
import uvloop
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import trunkline as rt
from tests.engine.analysis.graphs import MASKINGS, attention, build, chained, encoder
from trunkline_server.errors import InvalidRequest
from trunkline_server.scheduler import Scheduler, SchedulerLimits
from trunkline_server.telemetry import Metrics


def through_scheduler(session, requests):
    """Returns each request's outputs or error, and the model's counters."""

    async def serve():
        scheduler = Scheduler(Metrics(), SchedulerLimits(threads=2))
        lane = scheduler.register("m", "1", session)
        answers = await asyncio.gather(*(scheduler.submit(lane, *r) for r in requests), return_exceptions=True)
        await scheduler.close()
        return answers, lane.stats

    return uvloop.run(serve())


def assert_as_alone(session, requests, answers):
    for (feed, outputs, *_), answer in zip(requests, answers, strict=True):
        for actual, expected in zip(answer, session.run(outputs, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def tokens(rng, most_rows=3):
    shape = (rng.integers(1, most_rows + 1), rng.integers(1, 17))
    return {"ids": rng.integers(0, 20, shape), "mask": rng.choice([0, 1, 2], shape, p=[0.2, 0.79, 0.01])}


@pytest.mark.parametrize("masking", MASKINGS)
def test_ragged_requests_merge_and_keep_their_answers(masking):
    source = encoder(
        [attention(MASKINGS[masking])] * 2, "float[] y, float[] pooled", "pooled = Gather<axis=1>(y, first)"
    )
    session, rng = rt.InferenceSession(source), np.random.default_rng(0)
    choices = (["y"], ["pooled"], ["pooled", "y"])
    requests = [(tokens(rng), choices[rng.integers(3)], int(rng.integers(1, 3))) for _ in range(120)]
    requests.append(({"ids": np.ones((900, 5), np.int64), "mask": np.ones((900, 5), np.int64)}, ["y"]))
    answers, stats = through_scheduler(session, requests)
    assert_as_alone(session, requests, answers)
    assert stats.executions < len(requests)


def test_requests_of_different_lengths_share_one_run():
    session = rt.InferenceSession(encoder([attention(MASKINGS["product"])]))
    requests = [({"ids": np.arange(n)[None], "mask": np.ones((1, n), np.int64)}, ["y"]) for n in (15, 16, 14)]
    answers, stats = through_scheduler(session, requests)
    assert_as_alone(session, requests, answers)
    assert stats.executions == 1


def test_a_bad_token_fails_only_its_own_request():
    session, rng = rt.InferenceSession(encoder([attention(MASKINGS["product"])])), np.random.default_rng(1)
    requests = [(tokens(rng, 1), ["y"]) for _ in range(20)]
    bad = ({"ids": np.array([[3, 20]]), "mask": np.array([[1, 1]])}, ["y"])
    answers, _ = through_scheduler(session, [*requests[:7], bad, *requests[7:]])
    assert isinstance(answers.pop(7), InvalidRequest)
    assert_as_alone(session, requests, answers)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "m = ReduceMean(x, zero) y = Sub(x, m)",
        "y = ReduceSum<keepdims=0>(x, zero)",
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    ],
)
def test_a_graph_that_mixes_rows_is_neither_merged_nor_cut(body):
    session, rng = (
        rt.InferenceSession(build(body, "float[N,4] x", "float[] y", {"zero": [0]})),
        np.random.default_rng(2),
    )
    requests = [({"x": rng.normal(size=(rows, 4)).astype(np.float32) * rows}, ["y"]) for rows in (1, 2, 5000, 3, 1)]
    answers, stats = through_scheduler(session, requests)
    assert_as_alone(session, requests, answers)
    assert stats.executions == len(requests)


def tabular_pipeline():
    features = ColumnTransformer([("category", OneHotEncoder(), [0])])
    return features, np.array([["red"], ["green"], ["blue"], ["red"]] * 4, object)


def text_pipeline():
    texts = ["a short one", "this text is a good deal longer than that", "one", "good good text"]
    return TfidfVectorizer(ngram_range=(1, 2)), np.array(texts * 4, object)


@pytest.mark.parametrize("make", [tabular_pipeline, text_pipeline])
def test_scikit_learn_pipelines_merge(make):
    features, data = make()
    pipeline = make_pipeline(features, LogisticRegression()).fit(data, np.arange(len(data)) % 2)
    rows = data.reshape(-1, 1, 1)
    source = to_onnx(pipeline, initial_types=[("x", StringTensorType([None, 1]))], options={"zipmap": False})
    session = rt.InferenceSession(source.SerializeToString())
    assert session.batching().works_on_strings
    requests = [({"x": row}, ["label", "probabilities"]) for row in rows]
    answers, stats = through_scheduler(session, requests)
    assert_as_alone(session, requests, answers)
    assert stats.executions == 1


def test_a_run_that_is_paused_again_and_again_keeps_its_answer():
    rng = np.random.default_rng(3)
    weights = {"w": rng.normal(size=(256, 256)) / 16}
    body = chained(["@p = MatMul(@x, w) @y = Softmax<axis=0>(@p)"] * 12)
    session = rt.InferenceSession(build(body, "float[N,256] x", "float[] y", weights))
    bulk, urgent = ({"x": rng.normal(size=(rows, 256)).astype(np.float32)} for rows in (3000, 2))

    async def serve():
        scheduler = Scheduler(Metrics(), SchedulerLimits(threads=2))
        lane = scheduler.register("m", "1", session)
        slow, quick = scheduler.submit(lane, bulk, ["y"], priority=9), []
        await asyncio.sleep(0)
        while not slow.done():
            quick.append(await scheduler.submit(lane, urgent, ["y"], priority=1))
            await asyncio.sleep(0.002)
        await scheduler.close()
        return await slow, quick, lane.stats

    slow, quick, stats = uvloop.run(serve())
    assert_as_alone(session, [(bulk, ["y"])] + [(urgent, ["y"])] * len(quick), [slow, *quick])
    assert stats.levels["9"].preemptions >= 1
