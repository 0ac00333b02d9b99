"""What only a real GPU can show: the libraries, real memory, other frameworks' tensors, and full-size models."""

import numpy as np
import pytest

import trunkline
from benchmarks.measure import FLOAT_TOLERANCE, relative_error
from tests.engine.cuda.cases import CASES, CUDA, floats, in_numpy, on_gpu, steps, text
from tests.engine.support import assert_same, node_model, parse
from trunkline import OrtValue
from trunkline.errors import InvalidArgument, ResourceExhausted
from trunkline.providers.cuda.schedule import Schedule

pytestmark = pytest.mark.gpu
ERRORS = {"fp32": 2e-6, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2}


def called(session):
    schedules = (schedule for step in steps(session) for schedule in step.schedules.values())
    return {call.name for schedule in schedules for variant in schedule.chosen for call in variant}


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("search", ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"])
def test_convolution_search(search, precision):
    model, _ = CASES["residual network"]
    session = on_gpu(model, precision=precision, cudnn_conv_algo_search=search)
    for batch in (10, 9, 1):
        feed = {"x": floats(batch, 3, 30, 26)}
        assert relative_error(session.run(None, feed), in_numpy(model).run(None, feed)) < ERRORS[precision]
    assert search == "EXHAUSTIVE" or ("cuDNN" in called(session)) == (search == "HEURISTIC")


@pytest.mark.parametrize("precision", ERRORS)
def test_cublas_with_an_epilogue(monkeypatch, precision):
    monkeypatch.setattr(Schedule, "_fastest", lambda self, variants, seconds: variants[-1])
    model = parse("g (float[n, 1024] x) => (float[n, 768] y) { a = Tanh(x) b = MatMul(a, w) y = Relu(b) }")
    model.graph.initializer.extend(node_model("Abs", [floats(1024, 768)], constant=[0])[0].graph.initializer)
    model.graph.initializer[0].name = "w"
    session, feed = on_gpu(model, precision=precision), {"x": floats(1000, 1024)}
    assert relative_error(session.run(None, feed), in_numpy(model).run(None, feed)) < ERRORS[precision]
    assert "cuBLAS" in called(session)


def test_running_out_of_memory_fails_one_run(monkeypatch):
    monkeypatch.setattr("trunkline.providers.cuda.schedule.ALIGNMENT", 1 << 40)  # more than any GPU has
    model, feed = node_model("Exp", [floats(10)], symbolic=True)
    session = on_gpu(model)
    with pytest.raises(ResourceExhausted, match="out of memory"):
        session.run(None, {"in0": floats(100)})
    monkeypatch.undo()
    assert_same(session.run(None, feed), [np.exp(feed["in0"])])


def test_values_are_allocated_and_filled_on_the_device():
    x = floats(3, 5)
    value = OrtValue.ortvalue_from_shape_and_type([3, 5], np.float32, "cuda", 0)
    address = value.data_ptr()
    assert value.device_name() == "cuda" and not value.numpy().any()
    value.update_inplace(x)
    assert value.data_ptr() == address
    assert_same([value.numpy(), OrtValue.ortvalue_from_numpy(x.T, "cuda").numpy()], [x, x.T])


def test_binding_shares_memory_with_pytorch_and_cupy():
    import cupy
    import torch

    model, feed = CASES["packed encoder"][0], text([5, 9])
    session, (expected,) = on_gpu(model), in_numpy(model).run(None, feed)
    ids, mask, name = torch.from_numpy(feed["ids"]).cuda(), cupy.asarray(feed["mask"]), model.graph.output[0].name
    binding = session.io_binding()
    binding.bind_input("ids", "cuda", 0, np.int64, ids.shape, ids.data_ptr())
    binding.bind_ortvalue_input("mask", shared := OrtValue.from_dlpack(mask))
    binding.bind_output(name, "cuda")
    session.run_with_iobinding(binding)
    (result,) = binding.get_outputs()
    assert shared.data_ptr() == mask.data.ptr
    assert torch.from_dlpack(result).data_ptr() == cupy.from_dlpack(result).data.ptr == result.data_ptr()
    assert_same(result.numpy(), expected, atol=1e-5)
    binding.bind_ortvalue_output(name, OrtValue.from_dlpack(target := torch.zeros(expected.shape, device="cuda")))
    session.run_with_iobinding(binding)
    assert_same(target.cpu().numpy(), expected, atol=1e-5)
    with pytest.raises(InvalidArgument, match="not an address in the memory of cuda:0"):
        binding.bind_input("ids", "cuda", 0, np.int64, ids.shape, feed["ids"].ctypes.data)


def test_a_run_waits_for_the_work_that_makes_its_input():
    import torch

    model, _ = node_model("Neg", [floats(4096, 4096)])
    session, ones = on_gpu(model), torch.ones(4096, 4096, device="cuda")
    value = OrtValue.from_dlpack(x := torch.zeros_like(ones))
    for turn in (1, 2):
        for _ in range(20):
            x += ones @ ones
        assert (session.run_with_ort_values(None, {"in0": value})[0].numpy() == -turn * 20 * 4096).all()


def test_longformer_memory_is_linear_in_length():
    from tests.engine.cuda.cases import longformer

    def workspace_bytes(length):
        model, feed = longformer(length, window=256)
        session = on_gpu(model)
        assert_same(session.run(None, feed), in_numpy(model).run(None, feed), atol=1e-5)
        return max(schedule.device_bytes for schedule in steps(session)[-1].schedules.values())

    assert workspace_bytes(16384) <= 4 * workspace_bytes(4096)


@pytest.mark.parametrize(
    ("name", "exporter"), [("bert", "script"), ("bert", "dynamo"), ("resnet50", "script"), ("vit", "script")]
)
def test_full_size_models_agree_with_the_cpu(tmp_path, name, exporter):
    from benchmarks import gpu_models

    gpu_models.build(name, path := tmp_path / "model.onnx", exporter)
    on_cpu, session = (trunkline.InferenceSession(path, providers=providers) for providers in ([], [CUDA]))
    for batch in (1, 9):
        feed = gpu_models.feed(name, batch, ragged=True)
        assert relative_error(session.run(None, feed), on_cpu.run(None, feed)) < FLOAT_TOLERANCE
    assert [step.provider for step in steps(session)].count(CUDA) == 1
