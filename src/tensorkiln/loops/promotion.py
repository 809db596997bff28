"""Computing on small integers in 32-bit lanes, so that they share vectors with sums and floats."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INDEX, INT8, INT16, INT32, UINT8, UINT16
from tensorkiln.te import Expr, fixed
from tensorkiln.te.expr import Apply, Reduce, is_op
from tensorkiln.te.scalar import COMPARISONS, binary
from tensorkiln.te.traverse import rewrite

SMALL_INTEGERS = (INT8, UINT8, INT16, UINT16)


def promoted(root: Expr) -> Expr:
    """Small integers are left only where they are read, and where the result is saturated."""
    if root.dtype in SMALL_INTEGERS and _keeps_range(root):
        return fixed.saturate(_widened(root), root.dtype)
    return rewrite(root, _promote)


def _promote(node: Expr) -> Expr | None:
    if node.dtype is INDEX and not node.reads_memory:
        return node
    if not isinstance(node, Apply) or node.lanes > 1 or node.args[0].dtype not in SMALL_INTEGERS:
        return None
    if node.op == "cast" and node.dtype in (INT32, FLOAT32):
        wide = _widened(node.args[0])
        return wide if node.dtype is INT32 else fixed.decode(wide)
    return binary(node.op, *map(_widened, node.args)) if node.op in COMPARISONS else None


def _keeps_range(x: Expr) -> bool:
    chooses = isinstance(x, Reduce) and x.op in ("min", "max")
    return chooses or is_op(x, "saturate", "min", "max", "where")


def _widened(x: Expr) -> Expr:
    if not _keeps_range(x):
        return te.cast(rewrite(x, _promote), INT32)
    if isinstance(x, Reduce):
        return Reduce(x.op, _widened(x.body), _widened(x.initial), x.axes)
    assert isinstance(x, Apply)
    if x.op == "saturate":
        return te.clamp(rewrite(x.args[0], _promote), x.dtype.lowest, x.dtype.highest)
    if x.op == "where":
        return te.where(rewrite(x.args[0], _promote), *map(_widened, x.args[1:]))
    return binary(x.op, *map(_widened, x.args))
