"""Tiny models whose answers tell them apart, and a repository that tests drive without writing `await`."""

import asyncio

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from trunkline_server.repository import Repository
from trunkline_server.request import InferRequest
from trunkline_server.scheduler import Scheduler, SchedulerLimits
from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry import Metrics

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "a", "b", "c", "d"]


def tensor(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def model_of(nodes, inputs, outputs, weights=None):
    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def scaler(factor, width=4, x="x", y="y", batch="n"):
    """y = x * factor, as a product with a width x width weight."""
    node = helper.make_node("MatMul", [x, "w"], [y])
    weights = {"w": np.eye(width, dtype=np.float32) * factor}
    return model_of([node], [tensor(x, [batch, width])], [tensor(y, [batch, width])], weights)


def token_sum():
    """The sum of each row's unmasked token ids."""
    nodes = [
        helper.make_node("Mul", ["input_ids", "attention_mask"], ["kept"]),
        helper.make_node("ReduceSum", ["kept", "axis"], ["total"], keepdims=0),
    ]
    inputs = [tensor(name, ["n", "length"], TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    return model_of(nodes, inputs, [tensor("total", ["n"], TensorProto.INT64)], {"axis": np.array([1])})


def tokenizer():
    result = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    result.pre_tokenizer = pre_tokenizers.Whitespace()
    result.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return result


def write(root, files):
    """`files` maps relative paths to models, text or bytes."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_with_external_data(path, model, location):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


class Served:
    def __init__(self, *addresses, **settings):
        self.runner = asyncio.Runner()
        self.metrics = Metrics()
        self.scheduler = Scheduler(self.metrics, SchedulerLimits(threads=1))
        settings = ServerSettings(model_repository=list(map(str, addresses)), repository_poll_secs=3600, **settings)
        self.repository = Repository(settings, self.scheduler)

    def run(self, coroutine):
        return self.runner.run(coroutine)

    def close(self):
        self.run(self.repository.close())
        self.run(self.scheduler.close())
        self.runner.close()

    async def ask(self, name, version="", **inputs):
        model = await self.repository.resolve(name, version)
        return await model.infer(InferRequest(name, version, inputs))

    def infer(self, name, version="", **inputs):
        return self.run(self.ask(name, version, **inputs))

    def factor(self, name, version="", width=4):
        """What a `scaler` multiplies by."""
        return self.infer(name, version, x=np.ones((1, width), np.float32))["y"][0, 0]

    def poll(self, looks=2):
        for _ in range(looks):
            self.run(self.repository.poll())

    def loaded(self):
        return [(model.name, model.version) for model in self.repository.models()]

    def failure(self, name):
        return self.repository.failures()[name]
