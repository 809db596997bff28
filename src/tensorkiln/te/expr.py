"""The nodes of a scalar expression.

Nodes are immutable and interned, so `==` asks whether two expressions are the same one, and
`te.equal` builds a comparison. They are made through `scalar` and `index`, which simplify.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakValueDictionary

from tensorkiln.dtypes import INDEX, DType

if TYPE_CHECKING:
    from tensorkiln.te.tensor import Tensor

Operand: TypeAlias = "Expr | int | float | bool"
Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Expr, ...]"

UNBOUNDED = 1 << 63
serial_numbers = itertools.count()
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Expr:
    dtype: DType
    args: tuple[Expr, ...] = ()
    lanes: int = 1
    free: frozenset[Var] = frozenset()
    reads_memory: bool = False
    # Whether a reduction stands in it, and whether all its indices are linear in their variables.
    reduces: bool = False
    is_linear: bool = True
    # Of the tree that it would be, if written out with no part shared.
    depth: int = 1
    tree_size: int = 1
    # The inclusive range of an index expression.
    lo: int = -UNBOUNDED
    hi: int = UNBOUNDED

    # Makes NumPy scalars defer to the reflected operators below.
    __array_ufunc__ = None

    @classmethod
    def _intern(
        cls, identity: Hashable, dtype: DType, args: tuple[Expr, ...], **fields: Any
    ) -> Self:
        key = (cls, identity, dtype, args)
        node: Self | None = _interned.get(key)
        if node is None:
            node = _interned[key] = object.__new__(cls)
            free: frozenset[Var] = frozenset()
            depth, size, reads, reduces, is_linear = 0, 1, False, False, True
            for arg in args:
                free = arg.free if free <= arg.free else free | arg.free
                depth, size = max(depth, arg.depth), size + arg.tree_size
                reads, reduces = reads or arg.reads_memory, reduces or arg.reduces
                is_linear = is_linear and arg.is_linear
            node.dtype, node.args, node.free = dtype, args, free
            node.depth, node.tree_size = depth + 1, size
            node.reads_memory, node.reduces = reads, reduces
            node.is_linear = is_linear and not (dtype is INDEX and cls is Apply)
            node.__dict__.update(fields)
        return node

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        """The same operation on other arguments, simplified again."""
        return self

    @cached_property
    def order(self) -> tuple[Any, ...]:
        """A sort key that is the same in every run."""
        return (self._rank(), tuple(arg.order for arg in self.args))

    def _rank(self) -> tuple[int, int, str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        from tensorkiln.te.show import show

        return show(self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time; use te.where, te.require, & or |")

    def __add__(self, other: Operand) -> Expr:
        return scalar.binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return scalar.binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return scalar.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return scalar.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return scalar.binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return scalar.binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return scalar.binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return scalar.binary("div", other, self)

    def __floordiv__(self, other: Dim) -> Expr:
        return index.floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Expr:
        return index.floordiv(other, self)

    def __mod__(self, other: Dim) -> Expr:
        return index.mod(self, other)

    def __rmod__(self, other: Dim) -> Expr:
        return index.mod(other, self)

    def __neg__(self) -> Expr:
        return scalar.unary("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.is_float:
            return scalar.unary("abs", self)
        return scalar.where(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Expr:
        return scalar.binary("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return scalar.binary("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return scalar.binary("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return scalar.binary("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return scalar.binary("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return scalar.binary("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return scalar.binary("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return scalar.unary("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return scalar.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return scalar.binary("shr", self, other)


class Const(Expr):
    value: Any

    def __new__(cls, value: Any, dtype: DType) -> Const:
        if dtype.is_float:
            # The text tells -0.0 from 0.0, and makes NaN equal to itself.
            return cls._intern(repr(value), dtype, (), value=value)
        return cls._intern(value, dtype, (), value=value, lo=value, hi=value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def _rank(self) -> tuple[int, int, str]:
        return 0, 0, repr(self.value)


class Var(Expr):
    """A named value. Two variables are different even if their names are the same."""

    def __init__(
        self,
        name: str,
        dtype: DType = INDEX,
        *,
        lo: int = -UNBOUNDED,
        hi: int = UNBOUNDED,
        lanes: int = 1,
    ) -> None:
        self.name, self.dtype, self.lanes = name, dtype, lanes
        self.lo, self.hi = lo, hi
        self.free = frozenset([self])
        self.serial = next(serial_numbers)

    def _rank(self) -> tuple[int, int, str]:
        return 1, self.serial, ""


class Axis(Var):
    """A loop variable that runs from 0 up to `extent`."""

    def __init__(self, name: str, extent: Dim) -> None:
        self.extent = index.as_dim(extent)
        super().__init__(name, lo=0, hi=max(index.upper(self.extent) - 1, 0))


class Size(Var):
    """A size that varies: set by the caller, or by `definition` in the middle of a run."""

    def __init__(self, name: str, lo: int, hi: int, definition: Expr | None = None) -> None:
        super().__init__(name, lo=lo, hi=hi)
        self.definition = definition


class Sum(Expr):
    """An index polynomial in canonical form: sorted monomials, each with its coefficient."""

    terms: tuple[tuple[Monomial, int], ...]

    def __new__(cls, terms: tuple[tuple[Monomial, int], ...], lo: int, hi: int) -> Sum:
        atoms = tuple(dict.fromkeys(atom for monomial, _ in terms for atom in monomial))
        is_linear = all(len(monomial) < 2 for monomial, _ in terms) and all(
            atom.is_linear for atom in atoms
        )
        return cls._intern(terms, INDEX, atoms, terms=terms, lo=lo, hi=hi, is_linear=is_linear)

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return index.replace_atoms(self, dict(zip(self.args, args, strict=True)))

    def _rank(self) -> tuple[int, int, str]:
        return 2, 0, str([(len(monomial), factor) for monomial, factor in self.terms])


class Apply(Expr):
    """A primitive operation; `semantics` says what each one means."""

    op: str

    def __new__(
        cls, op: str, args: Sequence[Expr], dtype: DType, lanes: int = 1, **bounds: int
    ) -> Apply:
        return cls._intern((op, lanes), dtype, tuple(args), op=op, lanes=lanes, **bounds)

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return scalar.apply(self.op, args, self.dtype, self.lanes)

    def _rank(self) -> tuple[int, int, str]:
        return 3, 0, self.op + self.dtype.name


class Load(Expr):
    """One element of a tensor; `args` are its indices."""

    tensor: Tensor

    def __new__(cls, tensor: Tensor, indices: Sequence[Expr]) -> Load:
        return cls._intern(tensor, tensor.dtype, tuple(indices), tensor=tensor, reads_memory=True)

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return self.tensor.element(tuple(args))

    def _rank(self) -> tuple[int, int, str]:
        return 4, self.tensor.serial, ""


class Reduce(Expr):
    """`initial` combined by the binary operation `op` with `body` at every point of `axes`."""

    op: str
    axes: tuple[Axis, ...]

    def __new__(cls, op: str, body: Expr, initial: Expr, axes: Sequence[Axis]) -> Reduce:
        axes = tuple(axes)
        extents = tuple(index.as_index(axis.extent) for axis in axes)
        free = (body.free - set(axes)).union(initial.free, *[size.free for size in extents])
        fields = {"op": op, "axes": axes, "free": free, "lanes": max(body.lanes, initial.lanes)}
        return cls._intern((op, axes), body.dtype, (body, initial), reduces=True, **fields)

    @property
    def body(self) -> Expr:
        return self.args[0]

    @property
    def initial(self) -> Expr:
        return self.args[1]

    @property
    def count(self) -> Dim:
        return index.as_dim(math.prod(axis.extent for axis in self.axes))

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return Reduce(self.op, args[0], args[1], self.axes)

    def _rank(self) -> tuple[int, int, str]:
        return 5, 0, self.op


def is_op(expr: Expr, *ops: str) -> bool:
    return isinstance(expr, Apply) and expr.op in ops


# The operators above need the constructors, which need the classes.
from tensorkiln.te import index, scalar  # noqa: E402
