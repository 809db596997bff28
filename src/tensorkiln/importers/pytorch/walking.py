"""Translating the nodes of an FX graph in order, and collecting every failure."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch import calls, control, mutation, registry, sizes, tensors
from tensorkiln.importers.pytorch.aten import complexes
from tensorkiln.importers.pytorch.builder import Builder
from tensorkiln.importers.pytorch.decomposition import decompose
from tensorkiln.importers.pytorch.failures import Failures, Line, users_line
from tensorkiln.importers.pytorch.folding import known_results
from tensorkiln.importers.pytorch.values import END, Complex, Value, refuse, tensor

_IGNORED = re.compile(r"aten::(_assert_tensor_metadata|_linalg_check)|profiler::")
_ASSERTIONS = re.compile(r"aten::(_functional)?_?(assert|sym_constrain)")
# The arguments that hold elements, where others hold indices and sizes.
_DATA = {"self", "tensors", "src"}
_DEEPEST_DECOMPOSITION = 12
# The result of a failed node whose type ONNX lacks.
_UNKNOWN = object()


class Walker:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.failures = Failures()
        self._depth = 0
        self._line: Line | None = None

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The graph's results. Numbers stay numbers wherever they are known."""
        placeholders = module.graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                values[node] = tensors.constant(held) if torch.is_tensor(held) else held
            elif node.op == "call_function":
                values[node] = self._attempt(node, args, kwargs)
        return list(pytree.tree_leaves(args))

    def _attempt(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if self._depth:
            return self._translate(node, args, kwargs)
        self._line = users_line(node.meta.get("stack_trace") or "")
        if modules := node.meta.get("nn_module_stack"):
            self.builder.place = next(reversed(modules.values()))[0]
        try:
            if any(leaf is _UNKNOWN for leaf in pytree.tree_leaves((args, kwargs))):
                return self._stand_in(node.meta.get("val"))
            return self._translate(node, args, kwargs)
        except UnsupportedError as error:
            self.failures.add(node, str(error))
            return self._stand_in(node.meta.get("val"))

    def _stand_in(self, expected: Any) -> Any:
        """A placeholder for a failed node's result, so that later nodes are still tried."""
        if isinstance(expected, list | tuple):
            return [self._stand_in(each) for each in expected]
        if tensors.is_complex(expected):
            return _UNKNOWN
        try:
            return self.builder.input(
                "failed", tensors.type_of(expected), tensors.dims_of(expected)
            )
        except UnsupportedError:
            return _UNKNOWN

    def _translate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, expected = node.target, node.meta.get("val")
        if target is operator.getitem:
            if args[0][args[1]] is None and node.users:
                refuse("this result of the operator serves only training")
            return args[0][args[1]]
        if isinstance(target, OpOverload) and _IGNORED.match(target._schema.name):
            return None
        if isinstance(target, OpOverload) and _ASSERTIONS.match(target._schema.name):
            if not _only_serves_tracing(node):
                # Other messages are PyTorch's own, and name its symbols.
                message = args[1] if target is torch.ops.aten._assert_async.msg else None
                self._assert(calls.by_name(target, args, kwargs), message)
            return None
        if _is_an_idle_offset(node):
            return 0
        if (number := sizes.known_number(expected)) is not None:
            return number
        examples = fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        if isinstance(target, OpOverload):
            made = self._operator(mutation.functional(target), (args, kwargs), examples, expected)
        elif isinstance(target, HigherOrderOperator):
            made = control.translate(target.__name__, self.run, args)
        else:
            made = sizes.translate(target, args, examples[0], expected)
        return self._conformed(made, expected)

    def _assert(self, arguments: Mapping[str, Any], message: str | None) -> None:
        subject = tensors.as_value(next(iter(arguments.values())))
        if "min" in arguments:
            lo, hi = arguments["min"], arguments["max"]
            subject = (subject >= (-END if lo is None else lo)) & (
                subject <= (END if hi is None else hi)
            )
        self.builder.require(subject, message or "an assertion", self._line)

    def _operator(self, target: OpOverload, given: Any, examples: Any, expected: Any) -> Any:
        entry = registry.lookup(target._schema.name, target._schema.overload_name)
        leaves = pytree.tree_leaves((examples, expected))
        if any(map(tensors.is_complex, leaves)) and not (entry and entry.is_users):
            return _call_on_complex(target, given, examples, expected)
        may_fold = entry is None or entry.folds
        if may_fold and (known := known_results(target, given, expected)) is not None:
            return known
        reason = None
        if entry is not None:
            try:
                arguments = calls.by_name(target, *given), calls.by_name(target, *examples)
                return calls.call(entry, *arguments, expected)
            except UnsupportedError as error:
                if entry.is_users:
                    raise
                reason = error
        try:
            return self._decomposed(target, given, examples, expected)
        except UnsupportedError as error:
            raise reason or error from None

    def _decomposed(self, target: OpOverload, given: Any, examples: Any, expected: Any) -> Any:
        parts = decompose(target, *examples) if self._depth < _DEEPEST_DECOMPOSITION else None
        if parts is None:
            refuse(f"{target if self._depth else 'it'} has no translation")
        pairs = zip(pytree.tree_leaves(given), pytree.tree_leaves(examples), strict=True)
        inputs = [
            x for x, example in pairs if isinstance(example, (torch.Tensor, *tensors.SYMBOLIC))
        ]
        self._depth += 1
        try:
            results = self.run(parts, inputs)
        finally:
            self._depth -= 1
        return results if isinstance(expected, list | tuple) else results[0]

    def _conformed(self, made: Any, expected: Any) -> Any:
        """Cast the results to PyTorch's types, and record its shapes."""
        if made is None or expected is None:
            return made
        if isinstance(expected, list | tuple):
            if not isinstance(made, list | tuple) or len(made) != len(expected):
                refuse(f"its translation must give {len(expected)} values")
            return [self._conformed(*pair) for pair in zip(made, expected, strict=True)]
        if isinstance(made, Complex):
            part = tensors.real_example(expected)
            return Complex(self._conformed(made.real, part), self._conformed(made.imag, part))
        if not isinstance(made, Value) and not isinstance(expected, torch.Tensor):
            return made
        dtype = tensors.type_of(expected)
        if isinstance(made, Value) and (node := made.onnx.producer()) and node.domain:
            made.dtype = made.onnx.dtype or dtype
        return self.builder.declare(tensor(made, dtype), tensors.dims_of(expected))


def _only_serves_tracing(assertion: fx.Node) -> bool:
    """Whether it says that a result is not empty, of an operator that `may_be_empty`."""
    match assertion.args[0]:
        case fx.Node(target=operator.ge, args=(fx.Node(args=(fx.Node() as source, *_)), 1)):
            source = source.all_input_nodes[0] if source.target is operator.getitem else source
            if isinstance(source.target, OpOverload):
                entry = registry.lookup(source.target._schema.name, source.target._overloadname)
                return entry is not None and entry.may_be_empty
    return False


def _is_an_idle_offset(node: fx.Node) -> bool:
    """Where `x[-n:]` starts in memory. PyTorch only asserts that this is not negative."""
    is_offset = node.target is torch.ops.aten.sym_storage_offset.default
    return is_offset and all((x.target, x.args) == (operator.ge, (node, 0)) for x in node.users)


def _call_on_complex(target: OpOverload, given: Any, examples: Any, expected: Any) -> Any:
    """Complex tensors have entries of their own, and linear operators take each part in turn."""
    name, overload = target._schema.name, target._schema.overload_name
    arguments, stand_ins = calls.by_name(target, *given), calls.by_name(target, *examples)
    results = pytree.tree_map(tensors.real_example, expected)
    if own := registry.lookup(name.replace("aten::", "complex::"), overload):
        return calls.call(own, arguments, stand_ins, results)
    entry = registry.lookup(name, overload)
    is_real = not tensors.is_complex(pytree.tree_leaves(expected)[0])
    if entry is None or name not in complexes.BY_PARTS or is_real:
        refuse("it has no translation for complex numbers")

    def part(is_imaginary: bool) -> Any:
        def of(x: Complex | Value) -> Value:
            pair = x if isinstance(x, Complex) else complexes.parts(x, x.dtype)
            return pair.imag if is_imaginary else pair.real

        data = {key: arguments[key] for key in arguments.keys() & _DATA}
        chosen = pytree.tree_map_only((Complex, Value), of, data)
        return calls.call(entry, arguments | chosen, stand_ins, results)

    return pytree.tree_map(Complex, part(is_imaginary=False), part(is_imaginary=True))
