"""Old opsets and the corners that the standard leaves open, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.engine.support import assert_same, node_model, run, run_onnxruntime
from trunkline.errors import InvalidArgument, InvalidGraph

INT_MAX, INT_MIN = 2**63 - 1, -(2**63)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 30, -30, 1e-3], np.float32)
ORDINARY = SPECIAL[3:]
LARGE = np.array([INT_MAX, INT_MIN + 1, 2**53 + 1, -(2**53) - 1, 7, -7, 0])
WORDS = np.array([["b", "a", ""], ["é", "b", "a"]], object)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, np.float32)


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def case(op, *inputs, **options):
    return pytest.param(op, inputs, options, id=f"{op}-{options.get('opset', '')}")


UNARY = "Abs Neg Sqrt Exp Log Erf Tanh Sigmoid Floor Ceil Round Sign Sin Cos Reciprocal IsNaN IsInf Relu LeakyRelu Elu"
UNARY += " Selu ThresholdedRelu HardSigmoid Softplus Softsign Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Shrink"
BINARY = "Add Sub Mul Div Pow Max Min Equal Less LessOrEqual Greater GreaterOrEqual PRelu Sum Mean"

VALID = [
    *(case(op, SPECIAL) for op in UNARY.split()),
    *(case(op, ORDINARY) for op in ("Gelu", "Mish", "HardSwish", "Celu", "Tan")),
    *(case(op, np.float32(2)) for op in ("Relu", "Sigmoid", "Erf", "Shape", "Size", "NonZero", "Transpose")),
    *(case(op, SPECIAL[:, None], np.tile(SPECIAL, (15, 1))[:, :1].T) for op in BINARY.split() if op != "PRelu"),
    *(case(op, LARGE[:, None], ints(1, -1, 2, -3, 2**53)) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less")),
    *(case(op, ramp(0, 3), ramp(1, 3)) for op in ("Add", "Max", "Equal", "Pow")),
    *(case(op, LARGE) for op in ("Abs", "Neg", "Sign", "BitwiseNot")),
    case("Gelu", ORDINARY, approximate="tanh"),
    case("PRelu", SPECIAL, floats(-0.5)),
    case("Max", floats(1, 5), floats(3), np.float32(2)),
    case("Relu", ints(-3, 4, dtype=np.int32)),
    case("Div", ints(200, 7, dtype=np.uint8), ints(3, 9, dtype=np.uint8)),
    case("Mod", ints(7, -7, 7, -7), ints(3, 3, -3, -3), fmod=1),
    case("Mod", SPECIAL[:, None], SPECIAL, fmod=1),
    case("Pow", ints(2, -2, 1, -1, -1, 3), ints(-1, 3, -5, -3, -2, 0)),
    case("Pow", ints(2, 9, dtype=np.int32), floats(0.5, 0.5)),
    case("Pow", floats(-2, 3), ints(3, -2)),
    case("BitShift", ints(1, 255, dtype=np.uint8), ints(7, 1, dtype=np.uint8), direction="LEFT"),
    case("Equal", WORDS, WORDS[:1]),
    case("Where", np.array([True, False, True]), WORDS, WORDS[::-1].copy()),
    case("Clip", SPECIAL, min=-1.0, max=2.0, opset=7),
    case("Clip", SPECIAL, opset=7),
    case("Clip", SPECIAL, np.float32(2), np.float32(1)),
    case("Clip", SPECIAL, None, np.float32(1)),
    case("Clip", SPECIAL, np.float32(0)),
    case("Clip", LARGE, np.int64(-(2**53)), np.int64(2**53)),
    case("Cast", SPECIAL, to=TensorProto.BOOL),
    case("Cast", ORDINARY, to=TensorProto.INT8),
    case("Cast", floats(1e9, 65520, 1e-8), to=TensorProto.FLOAT16),
    case("Cast", LARGE, to=TensorProto.INT32),
    case("Cast", LARGE, to=TensorProto.FLOAT),
    *(case("Cast", x, to=TensorProto.STRING) for x in (SPECIAL, LARGE, np.array([True, False]), floats())),
    case("Cast", np.array([1 / 3, 1e20, 123456789.0]), to=TensorProto.STRING),
    case("Cast", np.float32(0.1), to=TensorProto.STRING),
    case("Cast", np.array(["1e-5", " 2", "-INF", "nan", "+inf"], object), to=TensorProto.FLOAT),
    case("Cast", np.array([str(INT_MAX), "-7", "100.5"], object), to=TensorProto.INT64),
    case("Cast", np.array(["0", "2"], object), to=TensorProto.BOOL),
    case("Shape", ramp(2, 3, 4), start=-10, end=-1),
    case("Shape", ramp(2, 3, 4), start=2, end=1),
    case("Reshape", ramp(2, 3, 4), ints(0, -1), opset=7),
    case("Reshape", ramp(1, 1), ints()),
    case("Reshape", ramp(0, 3, 4), ints(-1, 4)),
    case("Reshape", ramp(0, 3), ints(3, 0), allowzero=1),
    case("Flatten", ramp(2, 0, 4), axis=-1),
    case("Flatten", np.float32(1), axis=0),
    case("Squeeze", ramp(1, 3, 1), opset=7),
    case("Squeeze", ramp(1, 3, 1), axes=[-1], opset=11),
    case("Squeeze", ramp(1, 3, 1), ints()),
    case("Unsqueeze", ramp(2, 3), axes=[3, 0], opset=7),
    case("Unsqueeze", WORDS, np.int64(-1)),
    case("Expand", ramp(3, 1), ints(2, 1, 0)),
    case("Expand", ramp(2, 3), ints(1)),
    case("Expand", WORDS, ints(2, 1, 1)),
    case("Tile", ramp(2, 3), ints(0, 2)),
    case("Tile", WORDS, ints(2, 1)),
    case("Slice", ramp(4, 5), starts=[1, -3], ends=[1000, -1], opset=7),
    case("Slice", ramp(4, 5), starts=[3], ends=[1], axes=[1], opset=9),
    *(
        case("Slice", ramp(2, 5), ints(start), ints(end), ints(-1), ints(step))
        for start, end, step in [
            (-1, INT_MIN, -1),
            (-1, INT_MAX, -1),
            (-9, -9, -1),
            (INT_MAX, 0, -2),
            (INT_MIN, INT_MAX, 3),
            (1, 4, INT_MAX),
            (9, 12, 1),
        ]
    ),
    case("Slice", ramp(0, 2), ints(-1), ints(INT_MIN), ints(0), ints(-1)),
    case("Slice", ramp(5), ints(1, dtype=np.int32), ints(2**31 - 1, dtype=np.int32)),
    case("Split", ramp(2, 6), axis=1, outputs=3, opset=7),
    case("Split", ramp(2, 6), axis=-1, split=[1, 0, 5], outputs=3, opset=11),
    case("Split", ramp(2, 6), ints(4, 2), axis=1, outputs=2, opset=13),
    case("Split", ramp(0, 7), axis=1, num_outputs=3, outputs=3),
    case("Split", ramp(3, 0), ints(0, 0), axis=1, outputs=2),
    case("Concat", ramp(2, 0), ramp(2, 3), axis=-1),
    case("Concat", ramp(0, 5), ramp(2, 3), axis=0),
    case("Concat", ramp(0, 5), ramp(0, 3), axis=0),
    case("Concat", WORDS, WORDS, axis=0),
    case("Pad", ramp(2, 3), pads=[1, 0, 0, 2], value=1.5, opset=7),
    *(case("Pad", ramp(3, 5), ints(1, -1, 0, 2), mode=mode) for mode in ("constant", "edge", "reflect", "wrap")),
    case("Pad", ramp(0, 2), ints(1, 0, 1, 1), np.float32(7)),
    case("Pad", ramp(2, 3, dtype=np.int64), ints(1, 2), np.int64(INT_MAX), ints(-1)),
    case("Trilu", ramp(2, 3, 4), np.int64(2**40), upper=0),
    case("Trilu", ramp(3, 2), np.int64(-1)),
    case("CenterCropPad", ramp(5, 4), ints(2, 7)),
    case("CumSum", LARGE, np.int32(0), exclusive=1, reverse=1),
    case("CumSum", ramp(2, 0, dtype=np.int32), np.int64(-1), exclusive=1),
    case("Gather", WORDS[0], np.int64(-1)),
    case("Gather", ramp(2, 3), np.zeros((0, 2), np.int32), axis=1),
    case("GatherElements", ramp(3, 4), ints([-1, 0]), axis=0),
    case("GatherND", ramp(2, 3, 4), ints([[2], [-1]], [[0], [1]]), batch_dims=1),
    case("GatherND", WORDS, ints(1, -1)),
    case("ScatterND", WORDS[0], ints(1), np.array("z", object)),
    case("Scatter", ramp(2, 3), ints([1, 0]), floats([7, 8]), opset=9),
    case("ScatterElements", ramp(1, 3), ints([1, 1, -2]), floats([7, 8, 9]), axis=1),
    case("ScatterElements", ramp(1, 3), ints([1, 1, -2]), floats([7, 8, 9]), axis=1, reduction="mul"),
    case("ScatterND", WORDS, ints([1, -1]), np.array(["z"], object)),
    case("ScatterND", ramp(3, 2), ints([0], [-3]), ramp(2, 2), reduction="add"),
    case("Range", np.int64(5), np.int64(-6), np.int64(-3)),
    case("Range", np.int32(5), np.int32(1), np.int32(1)),
    case("Range", np.float32(0), np.float32(1), np.float32(0.1)),
    case("ConstantOfShape", ints()),
    case("ConstantOfShape", ints(2, 0), value=numpy_helper.from_array(ints(INT_MAX))),
    case("EyeLike", ramp(2, 3), k=5, dtype=TensorProto.INT64),
    case("OneHot", ints([0, -1, 3, -4]), ints(3), floats(2, 5), axis=1, opset=11),
    case("TopK", floats([3, 1, 3, 2]), k=2, outputs=2, opset=7),
    case("TopK", ramp(3, 50) % 7, ints(9), outputs=2),
    case("TopK", ramp(50, 2) % 7, ints(3), axis=0, largest=0, outputs=2),
    *(case("TopK", np.append(LARGE, INT_MIN), ints(k), outputs=2) for k in (0, 1, 8)),
    case("Unique", WORDS, sorted=0, outputs=4),
    case("Unique", ints([2, 1, 2], [-5, 9, -5]), axis=-1, outputs=4),
    case("Unique", floats(), outputs=4),
    case("NonZero", SPECIAL.reshape(3, 5)),
    case("Compress", ramp(3, 2), np.array([True, False, True, True]), axis=0),
    case("Compress", ramp(3, 2), np.array([False, True])),
    case("ReverseSequence", ramp(3, 4, 2), ints(4, 1, 2), batch_axis=0, time_axis=1),
    case("DepthToSpace", ramp(2, 8, 1, 3), blocksize=2, opset=7),
    case("SpaceToDepth", ramp(2, 2, 4, 2), blocksize=2, opset=7),
    case("Dropout", ORDINARY, ratio=0.3, opset=7),
    case("Dropout", ORDINARY, np.float32(0.5), np.False_, outputs=2),
    case("SplitToSequence", ramp(2, 5), np.int64(2), axis=1),
    case("SplitToSequence", ramp(3), keepdims=0),
    case("SplitToSequence", ramp(3, 2), ints(1, 0, 2)),
]

INVALID = [
    case("Add", ramp(2, 3), ramp(2), problem="broadcast"),
    case("Add", ramp(2), ints(1, 2), problem="different types"),
    case("And", ramp(2), ramp(2), problem="must be bool"),
    case("Add", ramp(2), problem="missing a required argument"),
    case("Neg", ramp(2), ramp(2), problem="too many"),
    case("Exp", ramp(2), base=2, problem="unexpected keyword argument 'base'"),
    case("Concat", ramp(2), problem="required argument: 'axis'"),
    case("Gather", ramp(2, 2), ints(0), axis=1.5, problem="'axis' must be an integer"),
    case("Pow", ramp(2), WORDS, problem="must be numbers"),
    case("Div", ints(1), ints(0), problem="division by zero"),
    case("Mod", ints(1), ints(0), problem="division by zero"),
    case("Cast", np.array(["one"], object), to=TensorProto.INT64, problem="one"),
    case("Reshape", ramp(2, 3), ints(4, -1), problem="cannot become"),
    case("Reshape", ramp(2, 3), ints(-1, -1), problem="more than one"),
    case("Reshape", ramp(2, 3), ints(-2, -3), problem="negative"),
    case("Reshape", ramp(6), ints(6, 0), problem="lacks"),
    case("Squeeze", ramp(2, 1), ints(0), problem="cannot be squeezed"),
    case("Unsqueeze", ramp(2), ints(0, 0), problem="twice"),
    case("Transpose", ramp(2, 3), perm=[0, 0], problem="not an order"),
    case("Expand", ramp(2), ints(3), problem="broadcast"),
    case("Tile", ramp(2), ints(-1), problem="negative"),
    case("Slice", ramp(2), ints(0), ints(1), ints(0), ints(0), problem="step is 0"),
    case("Slice", ramp(2), ints(0), ints(1), ints(1), problem=r"axis 1 is outside \[-1, 0\]"),
    case("Split", ramp(6), ints(2, 3), outputs=2, problem="differ"),
    case("Split", ramp(6), ints(7, -1), outputs=2, problem="negative"),
    case("Split", ramp(5), outputs=2, opset=13, problem="differ"),
    case("Concat", ramp(2, 3), ramp(3, 3), axis=1, problem="differ on axis 0"),
    case("Pad", ramp(2, 3), ints(1, 1), problem="need 4 pads"),
    case("Gather", ramp(2, 3), ints(0, 3), axis=1, problem="index 3 is outside the range .* on axis 1"),
    case("GatherElements", ramp(2, 3), ints([-3]), problem=r"index -3 is outside the range \[-2, 1\]"),
    case("GatherElements", ramp(2, 1), ints([0, 0]), problem="do not fit"),
    case("GatherND", ramp(2, 3), ints([1, 3]), problem="index 3 is outside"),
    case("ScatterND", ramp(2, 3), ints([2]), ramp(1, 3), problem="index 2 is outside"),
    case("ScatterND", ramp(2, 3), ints([1]), ramp(1, 1), problem="updates have shape"),
    case("Range", np.int64(0), np.int64(1), np.int64(0), problem="delta is 0"),
    case("ConstantOfShape", ints(-1), problem=r"\[-1\]"),
    case("TopK", ramp(2), ints(3), outputs=2, problem="k is 3"),
    case("DepthToSpace", ramp(1, 3, 2, 2), blocksize=2, problem="not a multiple of 4"),
]


def spellings(op, inputs, options):
    """Sizes fixed or named, and parameters fed or constant: each reaches other branches of the rules."""
    parameters = range(1, len(inputs))
    for symbolic, constant in dict.fromkeys([(True, range(0)), (True, parameters), (False, range(len(inputs)))]):
        yield node_model(op, inputs, constant=constant, symbolic=symbolic, **options)


@pytest.mark.parametrize(("op", "inputs", "options"), VALID)
def test_gives_what_onnxruntime_gives(op, inputs, options):
    expected = run_onnxruntime(*node_model(op, inputs, symbolic=True, **options))
    for model, feed in spellings(op, inputs, options):
        assert_same(run(model, feed), expected)


@pytest.mark.parametrize(("op", "inputs", "options"), INVALID)
def test_names_the_cause_of_what_onnxruntime_refuses(op, inputs, options):
    attrs = {name: value for name, value in options.items() if name != "problem"}
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_onnxruntime(*node_model(op, inputs, symbolic=True, **attrs))
    for model, feed in spellings(op, inputs, attrs):
        with pytest.raises((InvalidArgument, InvalidGraph), match=options["problem"]):
            run(model, feed)


def test_an_empty_batch_keeps_the_shape_of_its_rows():
    """ONNX Runtime refuses this Reshape."""
    for model, feed in spellings("Reshape", (ramp(0, 12), ints(0, -1, 4)), {}):
        assert_same(run(model, feed), [ramp(0, 3, 4)])


@pytest.mark.parametrize("text", ["12px", "1_000", "1,5", ""])
@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.INT64])
def test_text_that_is_not_wholly_a_number_is_refused(text, to):
    with pytest.raises(InvalidArgument, match=repr(text)):
        run(*node_model("Cast", [np.array(["1", text], object)], to=to))


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, bool)])
def test_inference_dropout_keeps_everything(opset, dtype):
    assert_same(run(*node_model("Dropout", [ramp(3)], outputs=2, opset=opset)), [ramp(3), np.ones(3, dtype)])
