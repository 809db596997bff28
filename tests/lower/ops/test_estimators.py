"""The operators of `ai.onnx.ml`: what skl2onnx writes, and the corners that it leaves out."""

import numpy as np
import pytest
from onnx import numpy_helper

import tensorkiln as tk
from graph.reference.single_node import node_model
from graph.reference.test_classical_operators import CLASSIFIERS, OTHERS, WORDS
from harness import assert_same, floats, onnx_runtime, run_testbench

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {"GradientBoostingClassifier", "LogisticRegression", "SVC", "SVR", "SimpleImputer"}
ESTIMATORS = [(*row, classes) for row in CLASSIFIERS for classes in (2, 3)]
ESTIMATORS += [(*row, 0) for row in [*OTHERS, ("svm", "OneClassSVM", {})]]


def fitted(module, name, options, target):
    estimator = getattr(pytest.importorskip(f"sklearn.{module}"), name)(**options)
    if hasattr(estimator, "random_state"):
        estimator.random_state = 0
    return estimator.fit(floats(60, 4), target)


def converted(estimator, **options):
    return pytest.importorskip("skl2onnx").to_onnx(estimator, floats(60, 4), **options)


@pytest.mark.parametrize(
    ("module", "name", "options", "classes"),
    [pytest.param(*row, marks=[] if row[1] in QUICK else pytest.mark.slow) for row in ESTIMATORS],
)
def test_a_fitted_estimator(module, name, options, classes):
    x, unseen = floats(60, 4), floats(21, 4)
    target = x[:, :classes].argmax(1) * 5 if classes else x[:, 0] * x[:, 1]
    settings = {"zipmap": False} if classes and name != "LinearSVC" else None
    model = converted(fitted(module, name, options, target), options=settings)
    if name == "SimpleImputer":
        unseen[::3, 1] = np.nan
    compiled = tk.compile(model, shapes={"X": ((1, 32), 4)})
    assert_same(compiled.run({"X": unseen}), onnx_runtime(model, {"X": unseen}))


def test_a_default_random_forest_gives_labels_and_a_tensor_of_probabilities():
    names = np.array(["ash", "elm", "oak"])[floats(60, 3).argmax(1)]
    forest, unseen = fitted("ensemble", "RandomForestClassifier", {}, names), floats(50, 4)
    model = converted(forest)
    before = model.SerializeToString()
    compiled = tk.compile(model, shapes={"X": (50, 4)})
    labels, probabilities = compiled(unseen)
    assert labels.tolist() == forest.predict(unseen).tolist()
    np.testing.assert_allclose(probabilities, forest.predict_proba(unseen), atol=1e-5)
    assert model.SerializeToString() == before
    assert compiled.weight_bytes < 32 * sum(tree.tree_.node_count for tree in forest)


def agrees(op_type, opset, x, oracle=onnx_runtime, **attributes):
    model, feeds = node_model(op_type, opset, x, domain="ai.onnx.ml", **attributes)
    assert_same(tk.compile(model).run(feeds), oracle(model, feeds))


def stumps(modes, thresholds, missing=0):
    """One tree for each mode. Tree t gives 0.25 or 0.75 to target t."""
    trees = range(len(modes))
    return {
        "n_targets": len(modes),
        "nodes_treeids": [tree for tree in trees for _ in range(3)],
        "nodes_nodeids": [0, 1, 2] * len(modes),
        "nodes_modes": [each for mode in modes for each in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        "nodes_featureids": [0] * 3 * len(modes),
        "nodes_values": [float(each) for value in thresholds for each in (value, 0, 0)],
        "nodes_truenodeids": [1, 0, 0] * len(modes),
        "nodes_falsenodeids": [2, 0, 0] * len(modes),
        "nodes_missing_value_tracks_true": [missing, 0, 0] * len(modes),
        "target_treeids": [tree for tree in trees for _ in range(2)],
        "target_nodeids": [1, 2] * len(modes),
        "target_ids": [tree for tree in trees for _ in range(2)],
        "target_weights": [0.25, 0.75] * len(modes),
    }


@pytest.mark.parametrize(
    ("missing", "aggregate", "transform"),
    [(0, "SUM", "PROBIT"), (1, "MIN", "SOFTMAX_ZERO"), (0, "AVERAGE", "NONE")],
)
def test_every_comparison_at_its_threshold(missing, aggregate, transform):
    modes = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
    tree = stumps(modes * 3, np.repeat([1, np.inf, -np.inf], 6), missing)
    x = np.float32([1, 1 + 2**-23, 1 - 2**-24, np.nan, np.inf, -np.inf])[:, None]
    options = {"aggregate_function": aggregate, "post_transform": transform}
    agrees("TreeEnsembleRegressor", 3, [x], oracle=tk.evaluate, **tree, **options)


def test_thresholds_finer_than_the_input():
    tree = stumps(["LEQ", "GTE", "EQ"], [0, 0, 0])
    del tree["nodes_values"]
    tree["nodes_values_as_tensor"] = numpy_helper.from_array(np.full(9, 0.1))
    agrees("TreeEnsembleRegressor", 3, [np.float32([[0.1], [0.09]])], oracle=tk.evaluate, **tree)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_featureids": [3, 0, 0]}, "4 features"),
        ({"target_ids": [0, 1]}, "one of the 1 targets"),
        ({"nodes_values": [0.0]}, "equally long"),
    ],
)
def test_a_broken_tree_is_refused(change, message):
    with pytest.raises(tk.ModelError, match=message):
        agrees("TreeEnsembleRegressor", 3, [floats(2, 1)], **stumps(["LEQ"], [0]) | change)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("LabelEncoder", 1, [WORDS], {"classes_strings": ["é", "c"]}),
        ("LabelEncoder", 2, [[3, 4]], {"keys_int64s": [9, 4], "values_strings": ["9", "four"]}),
        (
            "LabelEncoder",
            4,
            [np.float32([np.nan, 0.1, 7])],
            {"keys_floats": [0.1, np.nan], "values_int64s": [1, 2]},
        ),
        ("OneHotEncoder", 1, [np.float32([2, 5, 9])], {"cats_int64s": [5, 2]}),
        ("Normalizer", 1, [np.float32([[1, -4, 2], [0, 0, 0]])], {"norm": "MAX"}),
        ("Scaler", 1, [[[1, 2]]], {"offset": [0.5, 1.0], "scale": [2.0, 3.0]}),
        ("ArrayFeatureExtractor", 1, [[5, 6, 7], [[2], [0]]], {}),
        ("FeatureVectorizer", 1, [floats(2, 3), floats(2, 1)], {"inputdimensions": [2, 2]}),
    ],
)
def test_an_encoder(op_type, opset, inputs, attributes):
    agrees(op_type, opset, inputs, **attributes)


def test_an_unknown_category_stops_the_run():
    with pytest.raises(tk.InputError):
        agrees("OneHotEncoder", 1, [WORDS], cats_strings=["a", "c"], zeros=0)


def test_trees_stay_in_bounds_under_the_sanitizers(tmp_path):
    tree = stumps(["LEQ", "GT", "NEQ"] * 3, floats(9), missing=1)
    x = np.float32([[0.5], [np.nan], [-np.inf]])
    model, feeds = node_model("TreeEnsembleRegressor", 3, [x], domain="ai.onnx.ml", **tree)
    run_testbench(tk.compile(model), feeds, tk.evaluate(model, feeds), tmp_path)
