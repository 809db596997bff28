"""Einstein summation, as a chain of products of two operands."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import limits, te
from tensorkiln.lower.ops.broadcasting import broadcast_shapes, read
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: Sequence[str]


def _labels(term: str, unnamed: int) -> list[str]:
    """The axes of an ellipsis are numbered from the last, as broadcasting pairs them."""
    match = _TERM.fullmatch(term)
    te.require(match is not None, f"{term!r} must be letters with at most one ellipsis")
    assert match is not None
    before, ellipsis, after = match.groups()
    return [*before, *(str(number) for number in range(-unnamed, 0) if ellipsis), *after]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Operand], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    te.require(len(terms) == len(tensors), f"{equation!r} needs {len(terms)} inputs")
    operands, widest = [], 0
    for term, tensor in zip(terms, tensors, strict=True):
        unnamed = tensor.rank - len(_labels(term, 0))
        operands.append(_Operand(tensor, _labels(term, unnamed)))
        te.require(len(operands[-1].labels) == tensor.rank, f"{term!r} must fit rank {tensor.rank}")
        widest = max(widest, unnamed)
    counts = Counter(filter(str.isalpha, left))
    once = "".join(sorted(label for label in counts if counts[label] == 1))
    term = right if arrow else f"...{once}"
    known = all(label in counts and term.count(label) == 1 for label in _labels(term, 0))
    te.require(known, f"each letter of the result {term!r} must come once, and from an input")
    return operands, _labels(term, widest)


def _contract(
    operands: Sequence[_Operand], labels: Sequence[str], sizes: Mapping[str, Dim]
) -> _Operand:
    """The product of the operands, summed over all but `labels`."""
    others = dict.fromkeys(x for each in operands for x in each.labels if x not in labels)
    summed = {label: te.reduce_axis(sizes[label]) for label in others}

    def element(*i: Expr) -> Expr:
        position = {**summed, **dict(zip(labels, i, strict=True))}
        first, *rest = (read(x.tensor, [position[label] for label in x.labels]) for x in operands)
        return te.sum(first * rest[0] if rest else first, list(summed.values()))

    return _Operand(te.compute([sizes[label] for label in labels], element), labels)


@operator("Einsum")
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    limits.FACTORS.check(len(tensors), "it has")
    operands, result = _parse(equation, tensors)
    sizes: dict[str, Dim] = {}
    for operand in operands:
        for label, size in zip(operand.labels, operand.tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])

    def needed_of(*group: _Operand) -> list[str]:
        elsewhere = {*result, *(x for each in operands if each not in group for x in each.labels)}
        return list(dict.fromkeys(x for each in group for x in each.labels if x in elsewhere))

    def work(pair: tuple[_Operand, _Operand]) -> int:
        return math.prod(te.upper(sizes[label]) for label in {*pair[0].labels, *pair[1].labels})

    # Sum the indices that only one operand has, and then contract the cheapest pair.
    operands = [
        each if needed_of(each) == each.labels else _contract([each], needed_of(each), sizes)
        for each in operands
    ]
    while len(operands) > 2:
        pair = min(itertools.combinations(operands, 2), key=work)
        joined = _contract(pair, needed_of(*pair), sizes)
        operands = [*(each for each in operands if each not in pair), joined]
    return _contract(operands, result, sizes).tensor
