"""What skl2onnx writes, against ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import tensorkiln as tk
from graph.reference.single_node import Draw, assert_agrees, node_model, run_node
from harness import assert_same, model_of, node, onnx_runtime
from tensorkiln.errors import InputError
from tensorkiln.graph.reference import evaluate_node

ML = "ai.onnx.ml"
WORDS = np.array([["a"], ["é"], ["c"]], object)

CLASSIFIERS = [
    ("ensemble", "RandomForestClassifier", {"n_estimators": 5, "max_depth": 4}),
    ("ensemble", "GradientBoostingClassifier", {"n_estimators": 5}),
    ("tree", "DecisionTreeClassifier", {}),
    ("linear_model", "LogisticRegression", {}),
    ("linear_model", "RidgeClassifier", {}),
    ("naive_bayes", "GaussianNB", {}),
    ("svm", "LinearSVC", {}),
    ("svm", "SVC", {}),
    ("svm", "SVC", {"kernel": "poly", "probability": True}),
]
OTHERS = [
    ("ensemble", "RandomForestRegressor", {"n_estimators": 5}),
    ("ensemble", "GradientBoostingRegressor", {"n_estimators": 5}),
    ("linear_model", "Ridge", {}),
    ("neighbors", "KNeighborsRegressor", {}),
    ("svm", "SVR", {}),
    ("preprocessing", "StandardScaler", {}),
    ("preprocessing", "Binarizer", {}),
    ("preprocessing", "Normalizer", {"norm": "l1"}),
    ("preprocessing", "Normalizer", {"norm": "l2"}),
    ("preprocessing", "KBinsDiscretizer", {"encode": "onehot-dense", "strategy": "uniform"}),
    ("impute", "SimpleImputer", {}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "name", "options", "classes"),
    [(*row, classes) for row in CLASSIFIERS for classes in (2, 3)] + [(*row, 0) for row in OTHERS],
)
def test_a_fitted_estimator(module, name, options, classes):
    skl2onnx = pytest.importorskip("skl2onnx")
    estimator = getattr(pytest.importorskip(f"sklearn.{module}"), name)(**options)
    if hasattr(estimator, "random_state"):
        estimator.random_state = 0
    x, unseen = Draw(0).floats(2, 60, 4)
    target = x[:, :classes].argmax(1) * 5 if classes else x[:, 0] * x[:, 1]
    settings = {"zipmap": False} if classes and name != "LinearSVC" else None
    model = skl2onnx.to_onnx(estimator.fit(x, target), x, options=settings)
    if name == "SimpleImputer":
        unseen[::3, 1] = np.nan
    assert_agrees(model, {"X": unseen})


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("LabelEncoder", 1, [WORDS], {"classes_strings": ["c", "é"]}),
        ("LabelEncoder", 2, [WORDS], {"keys_strings": ["c", "é"], "values_floats": [1.5, 2.5]}),
        ("LabelEncoder", 2, [[3, 4]], {"keys_int64s": [4], "values_strings": ["four"]}),
        (
            "LabelEncoder",
            4,
            [np.float32([np.nan, 0.1])],
            {"keys_floats": [0.1, np.nan], "values_int64s": [1, 2]},
        ),
        (
            "CategoryMapper",
            1,
            [[7, 8]],
            {"cats_strings": ["x"], "cats_int64s": [7], "default_string": "?"},
        ),
        ("OneHotEncoder", 1, [WORDS], {"cats_strings": ["c", "a"]}),
        ("OneHotEncoder", 1, [np.float32([2, 5, 9])], {"cats_int64s": [5, 2]}),
        ("Normalizer", 1, [np.float32([[1, -4, 2], [0, 0, 0]])], {"norm": "MAX"}),
        ("ArrayFeatureExtractor", 1, [[5, 6, 7], [[2], [0]]], {}),
        (
            "FeatureVectorizer",
            1,
            [np.float32([[1, 2]]), np.float32([[3]])],
            {"inputdimensions": [2, 1]},
        ),
    ],
)
def test_an_encoder(op_type, opset, inputs, attributes):
    assert_agrees(*node_model(op_type, opset, inputs, domain=ML, **attributes))


def test_an_unknown_category_is_an_input_error():
    with pytest.raises(InputError, match="unknown category 'é'"):
        run_node("OneHotEncoder", 1, [WORDS], domain=ML, cats_strings=["a", "c"], zeros=0)


def test_maps_are_dicts():
    zipped = ir.node("ZipMap", [ir.val("x")], {"classlabels_strings": ["no", "yes"]}, domain=ML)
    assert evaluate_node(zipped, {ML: 1}, [np.float32([[0.25, 0.75]])]) == [
        [{"no": 0.25, "yes": 0.75}]
    ]
    spread = ir.node("CastMap", [ir.val("x")], {"map_form": "SPARSE", "max_map": 3}, domain=ML)
    assert evaluate_node(spread, {ML: 1}, [{2: 1.5}])[0].tolist() == [[0, 0, 1.5]]


@pytest.mark.parametrize("aggregate", range(4))
def test_a_tree_ensemble_with_sets_and_a_target_that_no_tree_reaches(aggregate):
    attributes = {
        "n_targets": 3,
        "aggregate_function": aggregate,
        "tree_roots": [0, 1],
        "nodes_featureids": [0, 0],
        "nodes_modes": numpy_helper.from_array(np.uint8([0, 6])),
        "nodes_splits": numpy_helper.from_array(np.float32([0.5, 0])),
        "nodes_truenodeids": [0, 2],
        "nodes_falsenodeids": [1, 3],
        "nodes_trueleafs": [1, 1],
        "nodes_falseleafs": [1, 1],
        "membership_values": numpy_helper.from_array(np.float32([0, 2, np.nan])),
        "leaf_targetids": [0, 1, 0, 0],
        "leaf_weights": numpy_helper.from_array(np.float32([-2, 3, 1, 0.5])),
    }
    inputs = {"x": np.float32([[-1], [0], [1], [2]])}

    def model(transform):
        tree = node("TreeEnsemble", "x", domain=ML, post_transform=transform, **attributes)
        made = model_of([tree], inputs)
        made.opset_import[1].version = 5
        return made

    # ONNX Runtime takes 1 for the logistic function and 2 for the softmax, against the standard.
    powers = np.exp(scores := onnx_runtime(model(0), inputs)["y"])
    wanted = scores, powers / powers.sum(1, keepdims=True), powers / (1 + powers)
    for transform, want in enumerate(wanted):
        assert_same(tk.evaluate(model(transform), inputs), {"y": want})
        assert_same(tk.compile(model(transform)).run(inputs), {"y": want})
