"""What a quantized model still computes in floating point."""

from __future__ import annotations

from tensorkiln.loops.statements import Block, Kernel, Nest, expressions, statements
from tensorkiln.te import Tensor
from tensorkiln.te.expr import Apply, Reduce
from tensorkiln.te.tensor import Assembly, Compute, Constant
from tensorkiln.te.traverse import loads, walk


def float_nodes(body: Block) -> tuple[str, ...]:
    """A node that sums in integers is left out, though its result may be scaled to a float."""
    constant: set[Tensor] = set()
    for nest in statements(body):
        if isinstance(nest, Nest) and isinstance(nest.target.tensor, Compute):
            read = (load.tensor for load in loads(nest.value))
            if all(isinstance(each, Constant) or each in constant for each in read):
                constant.add(nest.target.tensor)

    needed: set[Tensor] = set()
    floating: dict[str, None] = {}
    summing: set[str] = set()
    for each in reversed(list(statements(body))):
        result = each.target.tensor if isinstance(each, Nest) else None
        if isinstance(result, Compute | Assembly) and (result not in needed or result in constant):
            continue
        needed.update(load.tensor for load in loads(*each.expressions))
        if isinstance(each, Nest | Kernel):
            work = [x for x in walk(*expressions([each])) if isinstance(x, Apply | Reduce)]
            if any(x.dtype.is_float or x.args[0].dtype.is_float for x in work):
                floating.update(dict.fromkeys(each.nodes))
            if any(isinstance(x, Reduce) and x.op == "add" and x.dtype.is_integer for x in work):
                summing.update(each.nodes)
    return tuple(node for node in reversed(floating) if node not in summing)
