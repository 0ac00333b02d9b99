"""InferenceSession and its options, as ONNX Runtime's users call them."""

import inspect
import logging
import queue
import threading

import numpy as np
import pytest

import trunkline as rt
from tests.engine.session.support import AFFINE, X, Y, model, normal, options, session
from tests.engine.support import assert_same
from trunkline import errors
from trunkline.providers.cpu.pool import POOL


def test_the_interface_and_metadata_read_as_in_onnxruntime(onnxruntime):
    proto = model(
        "g (float[n, ?, 2] x, seq(int64) s, float[2] w) => (float[n, ?, 2] y) { y = Add(x, w) }", {"w": normal(0, 2)}
    )
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "about"
    proto.metadata_props.add(key="k", value="v")

    def described(runtime):
        loaded = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        sides = loaded.get_inputs(), loaded.get_outputs(), loaded.get_overridable_initializers()
        meta = loaded.get_modelmeta()
        facts = meta.producer_name, meta.graph_name, meta.version, meta.description, meta.custom_metadata_map
        return [[(arg.name, arg.type, arg.shape) for arg in side] for side in sides], facts

    assert described(rt) == described(onnxruntime)


@pytest.mark.parametrize(
    "name", ["InferenceSession.run", "InferenceSession.run_async", "InferenceSession.run_with_ort_values",
     "InferenceSession.run_with_iobinding", "InferenceSession.set_providers", "IOBinding.bind_input",
     "IOBinding.bind_output", "IOBinding.bind_cpu_input", "IOBinding.bind_ortvalue_input",
     "IOBinding.bind_ortvalue_output", "OrtValue.ortvalue_from_numpy", "OrtValue.update_inplace"],
)  # fmt: skip
def test_parameters_have_onnxruntimes_names(name, onnxruntime):
    kind, method = name.split(".")
    ours, theirs = (inspect.signature(getattr(getattr(module, kind), method)) for module in (rt, onnxruntime))
    assert list(ours.parameters) == list(theirs.parameters)


def test_outputs_are_chosen_by_name_and_lists_are_feeds():
    loaded = session(AFFINE)
    assert_same(loaded.run(["total", "y"], {"x": X.tolist()}), [Y.sum(1), Y])
    assert_same(loaded.run([], {"x": np.asfortranarray(X)}), [Y, Y.sum(1)])


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, r"\['x'\] are missing"),
        (None, {"x": X, "z": X}, "no input 'z'"),
        (None, {"x": X.astype(np.float64)}, r"must be tensor\(float\)"),
        (None, {"x": X[:, :2]}, "must have shape"),
        (None, {"x": [[1, 2, 3], [4]]}, "is not a tensor"),
        (["nothing"], {"x": X}, "no output 'nothing'"),
    ],
)
def test_a_bad_call_is_explained_even_after_a_good_one(names, feed, message):
    loaded = session(AFFINE)
    loaded.run(None, {"x": X})
    with pytest.raises(errors.InvalidArgument, match=message):
        loaded.run(names, feed)


def test_callers_own_their_outputs():
    loaded = session(
        "g (float[2] x) => (a, b, c) { a = Identity(x)\n b = Identity(w)\n c = Identity(w) }", {"w": normal(0, 2)}
    )
    x = np.float32([1, 2])
    for output in loaded.run(None, {"x": x}):
        output += 1
    assert_same(loaded.run(None, {"x": x}), [np.float32([1, 2]), normal(0, 2), normal(0, 2)])


def test_an_element_of_a_sequence_that_was_fed_is_returned_as_a_copy():
    loaded, x = session("g (seq(float) s, int64 i) => (y) { y = SequenceAt(s, i) }"), np.float32([1, 2])
    (y,) = loaded.run(None, {"s": [x], "i": np.array(0)})
    y += 1
    assert_same([x, y], [np.float32([1, 2]), np.float32([2, 3])])


def test_inner_values_can_be_fetched_even_if_the_graph_no_longer_needs_them():
    text = """g (float[n, 3] x) => (y) <float one = {1}, float three = {3}> {
        shape = Shape <start = 1> (x)
        count = Cast <to = 1> (shape)
        negative = Neg(three)
        scale = Mul(negative, count)
        same = Mul(x, one)
        scaled = Mul(same, scale)
        y = Relu(scaled)
    }"""
    expected = [np.int64([3]), np.array(-3, np.float32), X, -9 * X, np.array(3, np.float32)]
    assert_same(session(text).run(["shape", "negative", "same", "scaled", "three"], {"x": X}), expected)


def test_run_async_reports_results_and_errors_on_another_thread():
    loaded, done = session(AFFINE), queue.Queue()
    for feed in ({"x": X}, {}):
        loaded.run_async(["y"], feed, lambda *result: done.put((*result, threading.get_ident())), len(feed))
    failure, success = sorted((done.get(timeout=60) for _ in range(2)), key=lambda result: result[1])
    assert_same(success[0], [Y])
    assert success[2] == "" and success[3] != threading.get_ident()
    assert failure[0] == [] and "missing" in failure[2]


@pytest.mark.parametrize("generated", ["0", "1"])
def test_terminate_stops_runs_until_it_is_cleared(generated):
    loaded, run_options = session(AFFINE, entries={"trunkline.generated_kernels": generated}), rt.RunOptions()
    run_options.terminate = True
    with pytest.raises(errors.Fail, match="terminated"):
        loaded.run(None, {"x": X}, run_options)
    run_options.terminate = False
    assert_same(loaded.run(["y"], {"x": X}, run_options), [Y])


def test_set_providers_plans_again_and_a_bad_name_changes_nothing():
    loaded = session(AFFINE)
    with pytest.raises(errors.InvalidArgument, match="NoProvider"):
        loaded.set_providers(["NoProvider"])
    assert_same(loaded.run(["y"], {"x": X}), [Y])
    loaded.set_providers(["CPUExecutionProvider"])
    assert loaded.get_providers() == ["CPUExecutionProvider"]
    assert_same(loaded.run(["y"], {"x": X}), [Y])


@pytest.mark.parametrize(("how", "key"), [("name", "n"), ("denotation", "data_batch")])
def test_a_free_dimension_can_be_fixed(how, key):
    proto = model(AFFINE)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    fixing = options()
    getattr(fixing, f"add_free_dimension_override_by_{how}")(key, 2)
    loaded = rt.InferenceSession(proto.SerializeToString(), fixing)
    assert loaded.get_inputs()[0].shape == [2, 3]
    assert_same(loaded.run(["y"], {"x": X}), [Y])
    with pytest.raises(errors.InvalidArgument, match=r"shape \[2, 3\]"):
        loaded.run(None, {"x": X[:1]})
    fixing.add_free_dimension_override_by_name("n", 2)
    fixing.add_free_dimension_override_by_denotation("DATA_BATCH", 5)
    with pytest.raises(errors.InvalidArgument, match="two sizes"):
        rt.InferenceSession(proto.SerializeToString(), fixing)


@pytest.mark.parametrize(
    ("entries", "fields", "message"),
    [
        ({}, {"optimized_model_filepath": "out.onnx"}, "optimized_model_filepath"),
        ({"session.intra_op_thread_affinities": "1;2"}, {}, "pin the process"),
        ({"session.load_model_format": "ORT"}, {}, "only ONNX"),
        ({"session.set_denormal_as_zero": "yes"}, {}, '"0" or "1"'),
        ({"session.intra_op.spin_duration_us": "-1"}, {}, "microseconds"),
        ({"trunkline.pack_token": "0"}, {}, "unknown session entry"),
        ({"trunkline.node_priorities": "[1]"}, {}, "JSON object"),
        ({"trunkline.node_priorities": '{"nobody": 1}'}, {}, "no such node"),
    ],
)
def test_an_option_that_cannot_work_is_refused(entries, fields, message):
    with pytest.raises(errors.TrunklineError, match=message):
        session(AFFINE, None, entries, **fields)


def test_onnxruntimes_tuning_entries_pass_and_its_libraries_do_not():
    loaded = session(AFFINE, entries={"session.disable_prepacking": "1", "session.load_model_format": "ONNX"})
    assert loaded.get_session_options().get_session_config_entry("session.disable_prepacking") == "1"
    with pytest.raises(errors.NotImplemented, match="custom_operator"):
        options().register_custom_ops_library("libops.so")


def test_a_run_can_ask_for_its_memory_to_be_returned():
    loaded = session("g (float[n, 64] x) => (y) { h = MatMul(x, w)\n y = MatMul(h, w) }", {"w": normal(0, 64, 64)})
    run_options, feed = rt.RunOptions(), {"x": normal(1, 500, 64)}
    loaded.run(None, feed, run_options)
    assert any(workspace.capacity for workspace in POOL.idle)
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    loaded.run(None, feed, run_options)
    assert not any(workspace.capacity for workspace in POOL.idle)


@pytest.mark.parametrize("generated", ["0", "1"])
def test_priorities_order_the_ready_nodes(generated):
    proto = model("g (float[n] x) => (a, b, c) { [a] a = Neg(x)\n [b] b = Abs(x)\n [c] c = Exp(x) }")
    proto.graph.node[0].metadata_props.add(key="trunkline.priority", value="10")

    def order(execution_order):
        chosen = options({"trunkline.generated_kernels": generated}, execution_order=execution_order)
        chosen.set_node_priority("c", -100)
        kernels = rt.InferenceSession(proto.SerializeToString(), chosen).profile(None, {"x": normal(0, 4)})
        return "".join(name for kernel in kernels for name in kernel.node_names)

    assert order(rt.ExecutionOrder.DEFAULT) == "abc"
    assert order(rt.ExecutionOrder.PRIORITY_BASED) == "cba"


def test_module_functions(monkeypatch):
    assert set(rt.get_available_providers()) <= set(rt.get_all_providers())
    assert (rt.get_device() == "GPU") == ("CUDAExecutionProvider" in rt.get_available_providers())
    logger = logging.getLogger("trunkline")
    rt.set_default_logger_severity(3)
    level = logger.level
    logger.setLevel(logging.NOTSET)
    assert level == logging.ERROR

    monkeypatch.setattr("trunkline.ops.randomness._shared", None)
    noise, draws = session("g (float[4] x) => (y) { y = RandomNormalLike(x) }"), []
    for seed in (1, 1, 2):
        rt.set_seed(seed)
        draws.append(noise.run(None, {"x": normal(0, 4)})[0].tolist())
    assert draws[0] == draws[1] != draws[2]
