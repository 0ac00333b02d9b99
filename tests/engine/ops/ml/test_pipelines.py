"""Fitted scikit-learn, LightGBM and XGBoost models, as their converters write them."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import cluster, decomposition, ensemble, linear_model, mixture, naive_bayes, neighbors, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tests.engine.ops.ml.support import assert_matches_peer, load, strings

pytestmark = pytest.mark.filterwarnings("ignore")

rng = np.random.default_rng(0)
X = rng.normal(size=(240, 6)).astype(np.float32)
AMOUNT = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=240) / 3
BINARY, TERNARY = (AMOUNT > 0).astype(np.int64), np.digitize(AMOUNT, [-0.5, 0.5])
NAMES = np.array(["low", "mid", "high"])[TERNARY]
GAPS = np.where(rng.random(X.shape) < 0.15, np.float32(np.nan), X)
CODES = rng.integers(0, 5, (240, 3))
COLOURS = strings(["red", "grün", "blue", "青", "none"])[CODES]
WORDS = ["the", "Cat", "sat", "ÉTÉ", "on", "a", "mat", "naïve", "dogs,", "42", "ran!"]
TEXTS = strings([" ".join(rng.choice(WORDS, rng.integers(0, 9))) for _ in range(240)])
logistic, small = linear_model.LogisticRegression, {"n_estimators": 8, "random_state": 0}
one_hot = preprocessing.OneHotEncoder

QUICK = {
    "scaled_logistic": (make_pipeline(preprocessing.StandardScaler(), logistic()), X, BINARY),
    "forest_with_gaps": (ensemble.RandomForestClassifier(**small), GAPS, NAMES),
    "one_hot_strings": (make_pipeline(one_hot(handle_unknown="ignore"), logistic()), COLOURS, TERNARY),
    "tf_idf": (make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), logistic()), TEXTS, BINARY),
    "cased_column": (CountVectorizer(lowercase=False), TEXTS[:, None], None),
    "svc": (svm.SVC(probability=True, random_state=0), X, TERNARY),
    "mlp": (MLPClassifier((16,), max_iter=20, random_state=0), X, BINARY),
}
SLOW = {
    "tree": (DecisionTreeClassifier(random_state=0), X, BINARY),
    "tree_two_targets": (DecisionTreeRegressor(random_state=0), X, np.c_[AMOUNT, BINARY]),
    "extra_trees": (ensemble.ExtraTreesRegressor(**small), X, AMOUNT),
    "boosting": (ensemble.GradientBoostingClassifier(**small), X, TERNARY),
    "boosting_binary": (ensemble.GradientBoostingClassifier(**small), X, BINARY),
    "histogram_boosting": (ensemble.HistGradientBoostingClassifier(max_iter=8), GAPS, TERNARY),
    "ada_boost": (ensemble.AdaBoostClassifier(**small), X, TERNARY),
    "bagging": (ensemble.BaggingClassifier(logistic(), **small), X, BINARY),
    "isolation_forest": (ensemble.IsolationForest(n_estimators=3, random_state=0), X, None),
    "voting": (
        ensemble.VotingClassifier(
            [("a", logistic()), ("b", naive_bayes.GaussianNB())], voting="soft", flatten_transform=False
        ),
        X,
        TERNARY,
    ),
    "stacking": (ensemble.StackingRegressor([("a", linear_model.Ridge()), ("b", svm.SVR())]), X, AMOUNT),
    "calibrated": (CalibratedClassifierCV(svm.LinearSVC(), cv=2), X, TERNARY),
    "one_vs_rest": (OneVsRestClassifier(logistic()), X, TERNARY),
    "svc_decisions": (svm.SVC(kernel="poly"), X, BINARY),
    "one_class_svm": (svm.OneClassSVM(), X, None),
    "sgd": (linear_model.SGDClassifier(loss="modified_huber", random_state=0), X / 50, TERNARY),
    "ridge_classifier": (linear_model.RidgeClassifier(), X, NAMES),
    "poisson": (linear_model.PoissonRegressor(), X, TERNARY),
    "lda": (LinearDiscriminantAnalysis(), X, TERNARY),
    "imputed": (make_pipeline(SimpleImputer(), preprocessing.RobustScaler(), linear_model.Lasso(0.01)), GAPS, AMOUNT),
    "polynomial": (make_pipeline(preprocessing.PolynomialFeatures(), SelectKBest(k=7), logistic()), X, BINARY),
    "union": (make_union(decomposition.PCA(2), preprocessing.Normalizer(), preprocessing.Binarizer()), X, None),
    "power": (preprocessing.PowerTransformer(), X, None),
    "bins": (preprocessing.KBinsDiscretizer(4, encode="onehot-dense"), X, None),
    "k_means": (cluster.KMeans(3, random_state=0), X, None),
    "mixture": (mixture.GaussianMixture(2, random_state=0), X, None),
    "neighbours": (neighbors.KNeighborsClassifier(), X, TERNARY),
    "gaussian_process": (GaussianProcessRegressor(alpha=1.0), X.astype(np.float64), AMOUNT),
    "columns": (
        make_column_transformer((one_hot(drop="first"), [0, 2]), (preprocessing.MinMaxScaler(), [1])),
        CODES,
        None,
    ),
    "ordinal": (make_pipeline(preprocessing.OrdinalEncoder(), DecisionTreeClassifier(random_state=0)), COLOURS, BINARY),
    "target_encoder": (preprocessing.TargetEncoder(), COLOURS, AMOUNT),
    "categorical_bayes": (naive_bayes.CategoricalNB(), CODES, BINARY),
    "word_counts": (make_pipeline(CountVectorizer(binary=True), naive_bayes.MultinomialNB()), TEXTS, NAMES),
    "character_grams": (TfidfVectorizer(analyzer="char", ngram_range=(1, 3), sublinear_tf=True), TEXTS, None),
    "hashed": (FeatureHasher(16, input_type="string", dtype=np.float32), COLOURS, None),
}


UNPROVEN = {"hashed"}
"""The axis analysis does not follow its ScatterElements."""


def convert(estimator, x, zipmap=True):
    model = to_onnx(estimator, x[:1], target_opset={"": 18, "ai.onnx.ml": 3}) if x.dtype != object else None
    model = model or to_onnx(estimator, initial_types=[("x", StringTensorType([None, *x.shape[1:]]))], target_opset=18)
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":  # ONNX Runtime's default locale is not on every machine
            node.attribute.add(name="locale", type=3, s=b"C.UTF-8")
    if not zipmap and model.graph.node[-1].op_type == "ZipMap":
        model.graph.output[-1].Clear()
        model.graph.output[-1].name = model.graph.node.pop().input[0]
    return model


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_scikit_learn(name):
    estimator, x, y = (QUICK | SLOW)[name]
    estimator.fit(x[:180, 0] if x.shape[1:] == (1,) else x[:180], None if y is None else y[:180])
    for rows in (x[180:], x[-1:]):
        assert_matches_peer(convert(estimator, x), rows, tolerance=1e-4)
    if name not in UNPROVEN:
        assert load(convert(estimator, x, zipmap=False)).batching().reason == ""


@pytest.mark.slow
def test_dictionary_input():
    rows = [{"a": float(a), f"k{code}": 1.0} for a, code in zip(X[:, 0], CODES[:, 0])]
    pipeline = make_pipeline(DictVectorizer(), logistic()).fit(rows, BINARY)
    input_type = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    assert_matches_peer(to_onnx(pipeline, initial_types=[("x", input_type)], target_opset=18), rows[3])


def boosted_data():
    """Column 0 is a category that matters, and the others have gaps."""
    codes = np.random.default_rng(1).integers(0, 12, 240)
    return np.c_[codes, GAPS].astype(np.float32), AMOUNT + 2 * np.isin(codes, [1, 4, 5, 9, 11])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [0, 2, 4])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_libraries(library, classes):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = boosted_data()
    y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y
    if library == "lightgbm":
        kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
        estimator = kind(n_estimators=20, min_data_per_group=3, min_child_samples=3, cat_smooth=1, verbose=-1, n_jobs=1)
        estimator.fit(x, y, categorical_feature=[0])
    else:
        estimator = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_estimators=20, n_jobs=1).fit(x, y)
    model = getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=[("x", FloatTensorType([None, 7]))])
    assert_matches_peer(model, x)
