import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.engine.ops.ml.support import assert_matches_peer, load, one_node, run, run_peer, strings
from tests.engine.support import assert_same
from trunkline.errors import InvalidArgument, InvalidGraph

rng = np.random.default_rng(0)
X = rng.normal(size=(21, 3)).astype(np.float32)
WHOLE = rng.integers(-2, 4, (21, 3))
GAPS = np.where(WHOLE == 0, np.nan, X).astype(np.float32)
WORDS = strings([["a", "é"], ["zz", "a"], ["", "b"]])
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def floats(count):
    return rng.normal(size=count).tolist()


ROW_WISE = [
    *(("Scaler", x, {"offset": floats(3), "scale": floats(3)}) for x in (X, X.astype(float), WHOLE)),
    ("Scaler", X, {"offset": [1.5], "scale": [2.0]}),
    ("Imputer", GAPS, {"imputed_value_floats": floats(3), "replaced_value_float": np.nan}),
    ("Imputer", WHOLE.astype(np.float32), {"imputed_value_floats": [9.0]}),
    ("Imputer", WHOLE, {"imputed_value_int64s": [7, 8, 2**60 + 1], "replaced_value_int64": 3}),
    ("Binarizer", X, {"threshold": 0.3}),
    *(("Normalizer", x, {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (X * (WHOLE[:, :1] > 0), WHOLE)),
    *(("OneHotEncoder", x, {"cats_int64s": [3, -1, 0]}) for x in (WHOLE, X * 2)),
    ("OneHotEncoder", WHOLE, {"cats_int64s": list(range(-2, 4)), "zeros": 0}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["é", "a", ""]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["é", "a", "a"], "cats_int64s": [4, 2, 1], "default_int64": 9}),
    ("CategoryMapper", WHOLE, {"cats_strings": ["é", "a"], "cats_int64s": [3, 2], "default_string": "?"}),
    ("LabelEncoder", WORDS, {"keys_strings": ["a", "b", "a"], "values_floats": [1.0, 2.0, 3.0]}),
    ("LabelEncoder", WHOLE, {"keys_int64s": [3, 1, 3], "values_strings": ["x", "y", "z"]}),
    ("LabelEncoder", WORDS, {"version": 1, "classes_strings": ["b", "a"]}),
    ("LabelEncoder", WHOLE, {"version": 1, "classes_strings": ["b", "a"]}),
    ("LabelEncoder", GAPS, {"version": 4, "keys_floats": [np.nan, float(X[0, 0])], "values_int64s": [5, 6]}),
    (
        "LabelEncoder",
        WORDS,
        {
            "version": 4,
            "keys_strings": ["a"],
            "values_tensor": numpy_helper.from_array(np.array([3], np.int16)),
            "default_tensor": numpy_helper.from_array(np.array([42], np.int16)),
        },
    ),
    *(
        (
            "LinearRegressor",
            X,
            {"coefficients": floats(3 * n), "intercepts": floats(n), "targets": n, "post_transform": t},
        )
        for n in (1, 2)
        for t in TRANSFORMS
    ),
    *(
        ("LinearClassifier", x, {"coefficients": floats(3 * n), "intercepts": floats(n), "post_transform": t} | labels)
        for x, n, labels, transforms in [
            (X, 1, {"classlabels_ints": [8, 2]}, ["NONE", "LOGISTIC"]),
            (WHOLE, 2, {"classlabels_strings": ["n", "y"]}, TRANSFORMS),
            (X.astype(float), 3, {"classlabels_ints": [0, 1, 2]}, TRANSFORMS),
        ]
        for t in transforms
    ),
    ("SVMRegressor", X, {"coefficients": floats(3), "rho": [0.5], "kernel_params": [0.0] * 3}),
    (
        "SVMClassifier",
        X,
        {"coefficients": floats(9), "rho": floats(3), "classlabels_ints": [3, 2, 1], "kernel_params": [0.0] * 3},
    ),
]
for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.2, 3.0], "support_vectors": floats(18)}
    for one_class in (0, 1):
        ROW_WISE.append(
            (
                "SVMRegressor",
                X,
                shared | {"n_supports": 6, "coefficients": floats(6), "rho": [0.1], "one_class": one_class},
            )
        )
    for counts, pairs in (([2, 4], 1), ([1, 2, 1, 2], 6)):
        svc = shared | {"vectors_per_class": counts, "coefficients": floats(6 * len(counts) - 6), "rho": floats(pairs)}
        svc["classlabels_ints"] = [5, 3, 9, 1][: len(counts)]
        ROW_WISE += [
            ("SVMClassifier", X, svc),
            ("SVMClassifier", X, svc | {"prob_a": floats(pairs), "prob_b": floats(pairs)}),
        ]


@pytest.mark.parametrize(("op", "x", "attrs"), ROW_WISE, ids=[case[0] for case in ROW_WISE])
def test_matches_onnx_runtime_and_keeps_rows_apart(op, x, attrs):
    model = one_node(op, [x], 2 if op.endswith("Classifier") else 1, **attrs)
    assert_matches_peer(model, x)
    assert load(model).batching().reason == ""


def test_a_radial_kernel_is_accurate_far_from_the_origin():
    vectors = (rng.normal(size=(6, 3)) * 300 + 5000).astype(np.float32)
    attrs = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 0.0], "n_supports": 6, "rho": [0.0]}
    x = vectors + X[:6] / 2
    model = one_node("SVMRegressor", [x], support_vectors=vectors.ravel().tolist(), coefficients=floats(6), **attrs)
    assert_matches_peer(model, x)


@pytest.mark.parametrize("x", [X, X[0], WORDS, X.reshape(7, 3, 3)], ids=["matrix", "vector", "strings", "cube"])
def test_array_feature_extractor(x):
    indices = np.array([[1], [0], [1]])
    assert_matches_peer(one_node("ArrayFeatureExtractor", [x, indices]), x, indices)


def test_feature_vectorizer_cuts_and_pads():
    assert_matches_peer(one_node("FeatureVectorizer", [X] * 3, inputdimensions=[2, 3, 5]), X, X + 1, X + 2)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [1, 2, 3]}, {"classlabels_strings": ["a", "b", "é"]}])
@pytest.mark.parametrize("x", [X, X[0]], ids=["matrix", "vector"])
def test_zip_map(x, labels):
    model = one_node("ZipMap", [x], **labels)
    assert run(load(model), x) == run_peer(model, x)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_cdist(metric):
    others = X[:4] + 1
    assert_matches_peer(one_node("CDist", [X, others], domain="com.microsoft", metric=metric), X, others)


def map_of(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


@pytest.mark.parametrize(
    ("op", "type", "feed", "attrs"),
    [
        (
            "DictVectorizer",
            map_of(TensorProto.STRING, TensorProto.FLOAT),
            {"b": 2.5, "z": 1.0},
            {"string_vocabulary": ["a", "b"]},
        ),
        ("DictVectorizer", map_of(TensorProto.STRING, TensorProto.FLOAT), {}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", map_of(TensorProto.INT64, TensorProto.FLOAT), {4: 0.1}, {"int64_vocabulary": [4, 1]}),
        ("CastMap", map_of(TensorProto.INT64, TensorProto.FLOAT), {4: 1.5, 1: 2.5}, {}),
        ("CastMap", map_of(TensorProto.INT64, TensorProto.FLOAT), {4: 1.5, 1: 2.5}, {"cast_to": "TO_STRING"}),
        (
            "CastMap",
            map_of(TensorProto.INT64, TensorProto.FLOAT),
            {4: 1.5, 1: 2.5},
            {"map_form": "SPARSE", "max_map": 6, "cast_to": "TO_INT64"},
        ),
    ],
)
def test_maps_as_inputs(op, type, feed, attrs):
    model = one_node(op, [type], **attrs)
    assert_same(run(load(model), feed), run_peer(model, feed or {"z": 0.0}))


def test_an_unknown_category_is_named():
    with pytest.raises(InvalidArgument, match="'zz' is not a known category"):
        run(load(one_node("OneHotEncoder", [WORDS], cats_strings=["a", "é", "b", ""], zeros=0)), WORDS)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Scaler", {"offset": floats(2), "scale": floats(2)}, "Scaler|broadcast"),
        ("Normalizer", {"norm": "L3"}, "L3"),
        ("LinearRegressor", {"coefficients": floats(5), "targets": 2}, "5 coefficients"),
        ("LinearRegressor", {"coefficients": floats(3), "post_transform": "CUBE"}, "CUBE"),
        ("LabelEncoder", {"keys_floats": floats(3), "values_int64s": [1]}, "3 keys, but 1 values"),
    ],
)
def test_inconsistent_attributes_are_refused_at_load(op, attrs, message):
    with pytest.raises(InvalidGraph, match=message):
        load(one_node(op, [X], **attrs))
