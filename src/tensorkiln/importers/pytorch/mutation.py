"""In-place operators. Most become their functional forms here, which saves a second trace."""

from __future__ import annotations

import functools
import operator
import re
from typing import cast

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch import patches

# A composite operator may return its argument without its schema saying so. These never do.
_ALWAYS_FRESH = re.compile(r"aten::(conv|linear$|matmul$|\w+_norm$|\w+_pool\dd$)")


@functools.cache
def functional(target: OpOverload) -> OpOverload:
    """The out-of-place form of an in-place operator. Any other operator is returned as it is."""
    schema = target._schema
    name = re.sub(r"^__i(?=\w+__$)|(?<!_)_$", lambda x: x[0][:-1], schema.name.partition("::")[2])
    if target.namespace != "aten" or not schema.is_mutable:
        return target
    if torch.Tag.inplace_view in target.tags and name != "detach":
        return target
    twin = getattr(getattr(torch.ops.aten, name, None), schema.overload_name or "default", None)
    names = [formal.name for formal in schema.arguments[1:]]
    is_twin = twin is not None and [formal.name for formal in twin._schema.arguments[1:]] == names
    return twin if is_twin and isinstance(twin, OpOverload) else target


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program, traced again if an in-place write is visible through an alias."""
    if not _needs_functionalizing(program.graph_module):
        return program
    try:
        with patches.tracing():
            return cast(ExportedProgram, program.run_decompositions({}))
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot remove the in-place operators: {error}") from error


def written_constants(program: ExportedProgram) -> set[str]:
    """The tensors, neither buffers nor inputs, that the program changes in place."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    written = set()
    for node in filter(_writes, program.graph.nodes):
        base = node.args[0] if node.args else None
        while isinstance(base, fx.Node) and base.args and _is_view(base):
            base = base.args[0]
        if isinstance(base, fx.Node) and base.name in constants:
            written.add(constants[base.name])
    return written


def _is_view(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.target is operator.getitem


def _needs_functionalizing(module: fx.GraphModule) -> bool:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if _is_autocast(node) or (_writes(node) and not _is_private(node)):
                    return True
    return False


def _is_autocast(node: fx.Node) -> bool:
    """Its casts are in the graph only after PyTorch has traced it again."""
    return getattr(node.target, "__name__", "") == "wrap_with_autocast" and bool(node.args[2])


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _is_private(write: fx.Node) -> bool:
    written = write.args[0] if write.args else None
    if not isinstance(written, fx.Node) or functional(write.target) is write.target:
        return False
    readers = [user for user in written.users if user is not write]
    return (_is_fresh(written) or _writes(written)) and all(
        reader < write and _is_fresh(reader) for reader in readers
    )


def _is_fresh(node: fx.Node) -> bool:
    """Whether the node's result shares no memory with its arguments."""
    target = node.target
    if not isinstance(target, OpOverload) or any(x.alias_info for x in target._schema.returns):
        return False
    return not target._can_decompose() or bool(_ALWAYS_FRESH.match(target._schema.name))
