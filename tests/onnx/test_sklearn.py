"""What skl2onnx writes with its default options gives ONNX Runtime's results."""

import numpy as np
import pytest
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import compose, decomposition, ensemble, impute, linear_model, neural_network, preprocessing, svm
from sklearn.pipeline import make_pipeline

import graphc as gc
from graphc.cli import main
from tests.onnx.single_node import session_for

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((90, 4)).astype("float32")
GAPPY = np.where(RNG.random(X.shape) < 0.2, np.nan, X)
AMOUNT = X @ np.float32([1, -2, 0.5, 0]) + RNG.standard_normal(90).astype("float32")
BINARY, NAMES = (AMOUNT > 0) * 5 + 2, np.array(["low", "middle", "high"])[np.digitize(AMOUNT, [-1, 1])]
MODELS = [
    (preprocessing.StandardScaler(), X, None),
    (preprocessing.MinMaxScaler(), X, None),
    (preprocessing.RobustScaler(), X, None),
    (preprocessing.MaxAbsScaler(), X, None),
    *((preprocessing.Normalizer(norm), X, None) for norm in ("l1", "l2", "max")),
    (preprocessing.Binarizer(threshold=0.3), X, None),
    (preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), X, None),
    (preprocessing.OneHotEncoder(), X.round().astype("int64"), None),
    (preprocessing.OrdinalEncoder(), NAMES[:, None], None),
    (
        make_pipeline(impute.SimpleImputer(), preprocessing.PolynomialFeatures(), decomposition.PCA(3)),
        GAPPY,
        None,
    ),
    (linear_model.LinearRegression(), X, AMOUNT),
    (linear_model.Ridge(), X, X[:, :2]),
    (linear_model.Lasso(0.1), X.astype("float64"), AMOUNT),
    (linear_model.LogisticRegression(), X, BINARY),
    (make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), X, NAMES),
    (linear_model.RidgeClassifier(), X, NAMES),
    (linear_model.SGDClassifier("log_loss", random_state=0), X, NAMES),
    (svm.LinearSVC(), X, BINARY),
    (svm.SVR(kernel="poly"), X, AMOUNT),
    (svm.SVC(kernel="sigmoid"), X, BINARY),
    (svm.SVC(), X, NAMES),
    (svm.SVC(probability=True, random_state=0), X, NAMES),
    (svm.OneClassSVM(), X, None),
    (ensemble.RandomForestClassifier(5, random_state=0), X, BINARY),
    (ensemble.RandomForestClassifier(5, random_state=0), GAPPY, NAMES),
    (ensemble.GradientBoostingClassifier(n_estimators=5), X, BINARY),
    (ensemble.GradientBoostingClassifier(n_estimators=5), X, NAMES),
    (ensemble.GradientBoostingRegressor(n_estimators=5), X, AMOUNT),
    (neural_network.MLPClassifier([5], max_iter=20, random_state=0), X, NAMES),
]


def assert_sessions_agree(model, *feeds):
    ours, theirs = gc.onnx.InferenceSession(model.SerializeToString()), session_for(model)
    assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
    for feed in feeds:
        for expected, found in zip(theirs.run(None, feed), ours.run(None, feed), strict=True):
            if isinstance(expected, list):
                assert found == [pytest.approx(row, abs=1e-5) for row in expected]
                continue
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
            else:
                np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("estimator", "x", "y"), MODELS, ids=[type(row[0]).__name__ for row in MODELS])
def test_an_estimator_matches(estimator, x, y):
    assert_sessions_agree(skl2onnx.to_onnx(estimator.fit(x, y), x[:1]), {"X": x}, {"X": x[:1]})


@pytest.mark.parametrize("unknown", ["ignore", "error"])
def test_a_pipeline_of_numbers_and_words(unknown):
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), [0, 1]), (preprocessing.OneHotEncoder(handle_unknown=unknown), [2])
    )
    rows = np.column_stack([X[:, :2].astype(object), NAMES])
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(rows, BINARY)
    types = [("numbers", FloatTensorType([None, 2])), ("words", StringTensorType([None, 1]))]
    model = skl2onnx.convert_sklearn(pipeline, initial_types=types)
    assert_sessions_agree(model, {"numbers": X[:, :2], "words": NAMES[:, None]})
    strange = {"numbers": X[:2, :2], "words": np.array([["unheard of"], ["low"]])}
    if unknown == "ignore":
        assert_sessions_agree(model, strange)
    else:
        with pytest.raises(gc.IndexRangeError, match="unknown category"):
            gc.onnx.InferenceSession(model).run(None, strange)


@pytest.mark.parametrize(
    "estimator", [linear_model.LogisticRegression(), ensemble.RandomForestClassifier(3, random_state=0)]
)
def test_a_program_gives_labels_and_a_tensor_of_probabilities(estimator, device):
    model = gc.onnx.load(skl2onnx.to_onnx(estimator.fit(X, NAMES), X[:1]))
    assert model.outputs["output_probability"].labels == list(estimator.classes_)
    found = gc.compile(model.outputs, device)(X=X)
    np.testing.assert_allclose(found["output_probability"], estimator.predict_proba(X), atol=1e-5)
    assert found["output_label"].tolist() == estimator.predict(X).tolist()


def test_the_command_line_checks_a_classifier_against_onnx_runtime(tmp_path, capsys):
    model = skl2onnx.to_onnx(linear_model.LogisticRegression().fit(X, NAMES), X[:1])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    main(["compare", str(tmp_path / "model.onnx")])
    assert "graphc and onnxruntime agree" in capsys.readouterr().out
