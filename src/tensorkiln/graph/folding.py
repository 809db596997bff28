"""Computing, ahead of time, the nodes whose results do not depend on the inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.facts import fixed
from tensorkiln.graph.inference import Inference, constant_of
from tensorkiln.graph.normalize import constant_array
from tensorkiln.graph.reference import evaluate_node
from tensorkiln.graph.signatures import opset_of, signature_of, subgraphs
from tensorkiln.graph.traits import Trait, has_trait

# A tensor with more elements than this is a weight: folding must not grow or duplicate it.
LARGE = 1 << 14

# Like views, these cannot fail once their shapes have been inferred, so they can wait.
_DEFERRABLE = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Cast", "Concat"})
# The sizes of their results depend on the data, but the inputs bound them.
_SELECTING = frozenset({"NonZero", "Unique", "Compress"})


def is_pure(node: ir.Node, inference: Inference) -> bool:
    """Whether a node is known to give the same outputs whenever it gets the same inputs."""
    known = signature_of(node, inference.opsets) is not None
    return known and not has_trait(node, Trait.RANDOM) and not subgraphs(node)


def fold(
    node: ir.Node, inference: Inference, *, defer: bool = False
) -> Sequence[ir.TensorProtocol] | None:
    """The outputs of a visited node as tensors, or None if it should stay.

    With `defer`, no weight is read: a large result is computed each time that it is asked for.
    """
    # Folding a quantized node would turn a quantized model into a float one.
    if node.domain != "" or has_trait(node, Trait.QUANTIZED) or not node.outputs:
        return None
    if node.op_type == "Constant":
        tensor = constant_of(node)
        return None if tensor is None else [tensor]
    first = inference[node.outputs[0]]
    if first.dtype and (content := fixed(first.content)) is not None:
        return [ir.Tensor(np.array(content, first.dtype.numpy()).reshape(first.fixed_shape or ()))]

    tensors = [None if value is None else inference[value].tensor for value in node.inputs]
    if tensors.count(None) > node.inputs.count(None) or not is_pure(node, inference):
        return None
    if node.op_type == "Identity":
        return None
    weights = [
        value
        for value, tensor in zip(node.inputs, tensors, strict=True)
        if value is not None and tensor is not None and tensor.size > LARGE
    ]
    results = [inference[value] for value in node.outputs]
    if any(facts.dtype in (None, ir.DataType.STRING) for facts in results):
        return None
    shapes = [facts.fixed_shape for facts in results]
    if None in shapes and node.op_type not in _SELECTING:
        return None
    size = sum(math.prod(shape or ()) for shape in shapes)
    stored = sum(tensor.nbytes for tensor in {id(x): x for x in tensors if x is not None}.values())
    needed = int(size * max(facts.dtype.itemsize for facts in results if facts.dtype))
    if size > LARGE and (needed > stored or any(len(x.consumers()) > 1 for x in weights)):
        return None
    # In a file the result replaces its sources, but the compiler comes to hold both.
    is_view = has_trait(node, Trait.VIEW)
    made = 0 if is_view else needed if defer else needed - stored
    if not inference.allowance.spend(made):
        return None

    compute = _computation(node, tensors, inference)
    if defer and (weights or size > LARGE):
        if not (is_view or node.op_type in _DEFERRABLE) or None in shapes:
            return None
        return [
            ir.LazyTensor(functools.partial(_one_of, compute, index), facts.dtype, ir.Shape(shape))
            for index, (facts, shape) in enumerate(zip(results, shapes, strict=True))
            if facts.dtype and shape is not None
        ]
    try:
        computed = compute()
    except Exception:
        # The node may sit in a branch that never runs. If it does run, it fails there.
        return None
    for tensor, facts, shape in zip(computed, results, shapes, strict=True):
        if tensor.dtype != facts.dtype or shape not in (None, tensor.shape.numpy()):
            return None
    return computed


def _one_of(compute: Callable[[], list[ir.TensorProtocol]], index: int) -> ir.TensorProtocol:
    return compute()[index]


def _computation(
    node: ir.Node, tensors: list[ir.TensorProtocol | None], inference: Inference
) -> Callable[[], list[ir.TensorProtocol]]:
    """A function that evaluates the node, and still can once the node has left its graph."""
    copy = ir.Node(
        node.domain,
        node.op_type,
        [None if data is None else ir.Value(name=f"input{i}") for i, data in enumerate(tensors)],
        node.attributes.values(),
        outputs=[ir.Value(name=f"output{i}") for i in range(len(node.outputs))],
    )
    opsets = {**inference.opsets, node.domain: opset_of(node, inference.opsets)}

    def compute() -> list[ir.TensorProtocol]:
        arrays = [None if tensor is None else constant_array(tensor) for tensor in tensors]
        with np.errstate(all="ignore"):
            return [ir.Tensor(np.asarray(array)) for array in evaluate_node(copy, opsets, arrays)]

    return compute
