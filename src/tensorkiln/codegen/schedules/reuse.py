"""Scheduling each distinct kernel once.

Two groups of nests are alike if they differ only in which buffers and constants they use. The
kernel is scheduled with parameters in place of the constants, so it cannot come to depend on their
values by accident. What it needs to know of them it must `ask`, and it serves another group only
if that group's constants give the same answers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tensorkiln import te
from tensorkiln.loops.buffers import Argument, Scratch, Weights
from tensorkiln.loops.statements import Kernel, Nest
from tensorkiln.te import Axis, Expr, Tensor
from tensorkiln.te.expr import Apply, Load, Reduce, Sum
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import loads, replace_loads, walk

Answer = TypeVar("Answer")


class _Parameter(Constant):
    """A constant without an array."""

    def __init__(self, like: Constant, template: _Template) -> None:
        Tensor.__init__(self, like.shape, like.dtype, like.name)
        self.like, self.template = like, template

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        return Load(self, indices)


@dataclass
class _Template:
    # The tensors of the first group, in order of appearance, with parameters for its constants.
    tensors: list[Tensor] = field(default_factory=list)
    questions: list[tuple[Callable[[Expr], object], Expr, object]] = field(default_factory=list)


def ask(question: Callable[[Expr], Answer], formula: Expr) -> Answer:
    """What `question` finds out from the values of a formula of constants."""
    read = [load.tensor for load in loads(formula) if isinstance(load.tensor, _Parameter)]
    answer = question(_renamed(formula, {parameter: parameter.like for parameter in read}))
    if read:
        read[0].template.questions.append((question, formula, answer))
    return answer


class Kernels:
    """The kernels that have been scheduled so far."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[_Template, Kernel]]] = defaultdict(list)

    def get(
        self, nests: Sequence[Nest], settings: Hashable, schedule: Callable[[list[Nest]], Kernel]
    ) -> tuple[Kernel, dict[Tensor, Tensor]]:
        """A kernel for the nests, and what each of its buffers stands for in them."""
        structure, tensors = _canonical(nests)
        candidates = self._known[structure, settings]
        for template, kernel in candidates:
            actual = dict(zip(template.tensors, tensors, strict=True))
            answers = (f(_renamed(x, actual)) == answer for f, x, answer in template.questions)
            if all(answers):
                return kernel, _arguments(kernel, actual)
        template = _Template()
        template.tensors = [
            _Parameter(tensor, template) if isinstance(tensor, Constant) else tensor
            for tensor in tensors
        ]
        formal = dict(zip(tensors, template.tensors, strict=True))
        kernel = schedule([nest.with_expressions(lambda x: _renamed(x, formal)) for nest in nests])
        candidates.append((template, kernel))
        return kernel, _arguments(kernel, dict(zip(template.tensors, tensors, strict=True)))


def _renamed(expr: Expr, tensors: Mapping[Tensor, Tensor]) -> Expr:
    return replace_loads(expr, lambda load: Load(tensors.get(load.tensor, load.tensor), load.args))


def _arguments(kernel: Kernel, actual: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    def argument(buffer: Tensor) -> Tensor:
        if buffer in actual:
            return actual[buffer]
        if isinstance(buffer, Weights):
            return buffer.of(_renamed(buffer.source, actual))
        assert isinstance(buffer, Scratch)
        return Scratch(buffer.capacity, buffer.dtype, buffer.name)

    return {buffer: argument(buffer) for buffer in kernel.buffers}


def _canonical(nests: Sequence[Nest]) -> tuple[Hashable, list[Tensor]]:
    """The nests with their tensors and axes numbered in order of appearance, and those tensors."""
    numbers: dict[Expr, int] = {}
    tensors: dict[Tensor, int] = {}
    parts: list[Hashable] = []

    def number(root: Expr) -> int:
        for node in () if root in numbers else walk(root):
            if node not in numbers:
                parts.append(description(node))
                numbers[node] = len(parts)
        return numbers[root]

    def description(node: Expr) -> Hashable:
        args = tuple(numbers[arg] for arg in node.args)
        match node:
            case Axis() if node in bound:
                return "axis", number(te.as_index(node.extent))
            case Sum(terms=terms):
                return tuple((tuple(numbers[x] for x in atoms), factor) for atoms, factor in terms)
            case Apply():
                return node.op, node.dtype, args
            case Reduce():
                return node.op, args, tuple(map(number, node.axes))
            case Load(tensor=tensor):
                slot = tensors.setdefault(tensor, len(tensors))
                varies = isinstance(tensor, Argument) and tensor.varies
                return slot, type(tensor).__name__, tensor.dtype, tensor.shape, varies, args
        # A number, or a variable from outside the nests.
        return node

    bound = {axis for nest in nests for each in nest.reductions for axis in each.axes}
    bound.update(axis for nest in nests for axis in nest.axes)
    for nest in nests:
        roots = tuple(map(number, (*nest.axes, nest.target, nest.value)))
        parts.append((roots, nest.schedule, nest.exposure))
    return tuple(parts), list(tensors)
