import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from tensorkiln.graph import GraphBuilder, Names
from tensorkiln.graph.building import make_node
from tensorkiln.graph.signatures import first_opset, signature

FLOAT = ir.DataType.FLOAT


def branching():
    main = GraphBuilder(21)
    x, flag = main.value("x", FLOAT, [2]), main.value("x", ir.DataType.BOOL, [])

    def branch(op_type):
        inner = main.subgraph()
        two = inner.constant(np.float32(2), shared=True)
        (result,) = inner.node(op_type, [x, two], name="x").outputs
        result.dtype = FLOAT
        return inner.finish([], [result])

    main.node("Add", [x, main.constant(np.float32(7))])
    branches = {"then_branch": branch("Mul"), "else_branch": branch("Sub")}
    (y,) = main.node("If", [flag], branches).outputs
    y.dtype, y.shape = FLOAT, x.shape
    main.finish([x, flag], [y])
    return main.model()


def test_a_built_model_is_valid_and_holds_nothing_unused():
    proto = ir.to_proto(branching())
    onnx.checker.check_model(proto, full_check=True)
    assert [node.op_type for node in proto.graph.node] == ["If"]
    assert len(proto.graph.initializer) == 1
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for flag, expected in ((True, [6, 10]), (False, [1, 3])):
        (y,) = session.run(None, {"x": np.float32([3, 5]), "x_1": np.array(flag)})
        assert y.tolist() == expected


def test_fresh_names_avoid_those_of_subgraphs():
    names = Names(branching().graph)
    assert [names.fresh(name) for name in ("x", "x", "If", "new")] == ["x_4", "x_5", "If_1", "new"]


def test_attributes_take_the_types_of_the_schema():
    x = ir.val("x")
    node = make_node("Gemm", [x, x, None], {"alpha": 2, "transA": True, "beta": None})
    assert len(node.inputs) == 2
    kinds = {name: attribute.type.name for name, attribute in node.attributes.items()}
    assert kinds == {"alpha": "FLOAT", "transA": "INT"}
    assert make_node("Transpose", [x], {"perm": []}).attributes["perm"].type.name == "INTS"


def test_a_modern_call_is_respelled_for_an_old_opset():
    def respelled(op_type, opset, *inputs, **settings):
        return signature("", op_type, opset).respelled(inputs, settings, lambda _, value: value)

    assert respelled("TopK", 9, "x", np.array([3]), largest=1) == (["x", None], {"k": 3})
    assert respelled("ReduceSum", 11, "x", np.array([1])) == (["x", None], {"axes": (1,)})
    assert respelled("ReduceSum", 13, "x", axes=[1]) == (["x", [1]], {})
    assert (first_opset("Gelu"), first_opset("Gelu", 22), first_opset("Nothing")) == (20, 22, None)
