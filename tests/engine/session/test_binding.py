"""OrtValue and IOBinding on the CPU."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import trunkline as rt
from tests.engine.session.support import AFFINE, X, Y, session
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument

ACCESSORS = "shape data_type element_type device_name data_ptr is_tensor is_sparse_tensor has_value"


@pytest.mark.parametrize("array", [X, np.int64([[1]]), np.array(True), np.zeros((2, 1), np.float16)], ids=repr)
def test_a_value_describes_itself_as_in_onnxruntime(array, onnxruntime):
    ours, theirs = (runtime.OrtValue.ortvalue_from_numpy(array) for runtime in (rt, onnxruntime))
    for accessor in (*ACCESSORS.split(), "is_tensor_sequence", "tensor_size_in_bytes"):
        assert getattr(ours, accessor)() == getattr(theirs, accessor)(), accessor


def test_values_share_memory_through_numpy_and_dlpack():
    array = X.copy()
    value = rt.OrtValue.from_dlpack(array)
    value.update_inplace(Y)
    assert_same(array, Y)
    assert np.shares_memory(np.from_dlpack(value), array) and np.shares_memory(value.numpy(), array)
    with pytest.raises(InvalidArgument, match="contiguous"):
        rt.OrtValue.from_dlpack(array.T)
    with pytest.raises(InvalidArgument, match="does not fit"):
        value.update_inplace(Y[:1])


def test_values_are_made_from_types():
    bits = rt.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0]), TensorProto.BFLOAT16)
    assert_same(bits.numpy(), np.array([1.5], ml_dtypes.bfloat16))
    for element_type in (np.int32, TensorProto.INT32):
        assert_same(rt.OrtValue.ortvalue_from_shape_and_type([2], element_type).numpy(), np.int32([0, 0]))
    for arguments in (([-1], np.int32), ([1], 999), ([1], np.int32, "abacus")):
        with pytest.raises(InvalidArgument):
            rt.OrtValue.ortvalue_from_shape_and_type(*arguments)


def test_sequences_pass_from_one_run_to_another_as_values():
    (pair,) = session("g (float[n, 3] x) => (s) { s = SequenceConstruct(x, x) }").run_with_ort_values(
        None, {"x": rt.OrtValue.ortvalue_from_numpy(X)}
    )
    assert pair.is_tensor_sequence() and pair.data_type() == "seq(tensor(float))"
    join = session("g (seq(float) s) => (y) { y = ConcatFromSequence <axis = 0> (s) }")
    assert_same(join.run_with_ort_values(None, {"s": pair})[0].numpy(), np.vstack([X, X]))


def test_bound_buffers_are_read_and_filled_at_each_run():
    loaded, x, y = session(AFFINE), X.copy(), np.empty_like(X)
    binding = loaded.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("total")
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    loaded.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x *= 2
    loaded.run_with_iobinding(binding)
    assert_same([y, *first], [2 * Y, Y.sum(1), Y])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data


def test_one_buffer_may_be_input_and_output():
    loaded = session("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }")
    state, binding = rt.OrtValue.ortvalue_from_numpy(np.float32([[1, 1], [1, 0]])), loaded.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        loaded.run_with_iobinding(binding)
    assert_same(state.numpy(), np.float32([[34, 21], [21, 13]]))


def test_a_wrong_binding_is_explained_and_writes_nothing():
    loaded, small = session(AFFINE), np.zeros((1, 3), np.float32)
    binding = loaded.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(InvalidArgument, match="no output is bound"):
        loaded.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(InvalidArgument, match=r"output 'y': a float32\[2, 3\] does not fit"):
        loaded.run_with_iobinding(binding)
    assert not small.any()
    with pytest.raises(InvalidArgument, match="another session"):
        session(AFFINE).run_with_iobinding(binding)
    with pytest.raises(InvalidArgument, match="not the address"):
        binding.bind_input("x", "cpu", 0, np.float32, [1, 3], 0)
    with pytest.raises(InvalidArgument, match="needs element_type"):
        binding.bind_output("y", buffer_ptr=small.ctypes.data)
    binding.clear_binding_inputs()
    with pytest.raises(InvalidArgument, match="missing"):
        loaded.run_with_iobinding(binding)
