"""Tensor expressions: what an operator computes, with nothing about how."""

# isort: off
from tensorkiln.te.expr import Axis, Dim, Expr, Operand, Shape, Size

# isort: on
from tensorkiln.te.checks import Status, require, require_all, require_equal, size
from tensorkiln.te.functions import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    power,
    remainder,
    rint,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from tensorkiln.te.index import as_dim, as_index, ceildiv, lower, upper
from tensorkiln.te.known import constants, values
from tensorkiln.te.reductions import all, any, max, min, prod, reduce_axis, sum
from tensorkiln.te.scalar import (
    all_of,
    bitcast,
    cast,
    clamp,
    const,
    equal,
    isnan,
    maximum,
    minimum,
    where,
)
from tensorkiln.te.tensor import (
    Tensor,
    compute,
    constant,
    from_values,
    full,
    is_inside,
    placeholder,
    product,
    ravel,
    unravel,
)

__all__ = [
    "Axis", "Dim", "Expr", "Operand", "Shape", "Size", "Status", "Tensor",
    "all", "all_of", "any", "as_dim", "as_index", "bitcast", "cast", "ceil", "ceildiv", "clamp",
    "compute", "const", "constant", "constants", "cos", "equal", "erf", "exp", "expm1", "floor",
    "from_values", "full", "is_inside", "isnan", "log", "log1p", "lower", "max", "maximum", "min",
    "minimum", "placeholder", "power", "prod", "product", "ravel", "reduce_axis", "remainder",
    "require", "require_all", "require_equal", "rint", "sigmoid", "sin", "size", "sqrt", "sum",
    "tanh", "unravel", "upper", "values", "where",
]  # fmt: skip
