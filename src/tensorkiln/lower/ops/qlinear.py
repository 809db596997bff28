"""The QLinear family of com.microsoft: a standard operator between dequantizing and quantizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.quantization import dequantize, quantize
from tensorkiln.lower.ops.registry import MICROSOFT, Definition, lookup, operator
from tensorkiln.te import Tensor

# The version whose attributes these operators have.
_OPSET = 13


def _definition(name: str, opset: int = _OPSET) -> Definition:
    if (definition := lookup("", name, opset)) is None:
        raise ModelError(f"there is no {name} at opset {opset}")
    return definition


def _coded(inputs: Sequence[Tensor | None], first: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """A tensor, its scale and its zero point."""
    x, scale, zero = [*inputs[first : first + 3], None, None, None][:3]
    if x is None or scale is None:
        raise ModelError("an operand or a scale is missing")
    return x, scale, zero


def _through_floats(
    name: str,
    operands: Sequence[Tensor | None],
    result: Sequence[Tensor | None],
    attributes: dict[str, Any],
    plain: Sequence[Tensor] = (),
) -> Tensor:
    """`operands` come in threes, and `result` is a scale and a zero point."""
    opset = attributes.pop("opset", _OPSET)
    definition = _definition(name, opset)
    like, scale, zero = _coded([*(operands[:1] or [None]), *result], 0)
    reals = [dequantize(*_coded(operands, first)) for first in range(0, len(operands), 3)]
    y = definition([*plain, *reals], attributes, {"opset": opset, "outputs": 1})[0]
    return quantize(y, scale, zero, output_dtype=(zero or like).dtype.onnx)


def _standard(name: str, count: int, **defaults: Any) -> Callable[..., Tensor]:
    def qlinear(*inputs: Tensor | None, **attributes: Any) -> Tensor:
        return _through_floats(
            name, inputs[: 3 * count], inputs[3 * count :], defaults | attributes
        )

    return qlinear


def _conv(*inputs: Tensor | None, **attributes: Any) -> Any:
    return _definition("QLinearConv")(inputs, attributes, {})[0]


def _in_either_layout(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def laid_out(x: Tensor, *inputs: Any, channels_last: bool = False, **attributes: Any) -> Tensor:
        if not channels_last:
            return function(x, *inputs, **attributes)
        te.require(x.rank >= 3, "the input must have rank 3 or more")
        shape = (x.shape[0], x.shape[-1], *x.shape[1:-1])
        y = function(te.compute(shape, lambda n, c, *i: x[n, *i, c]), *inputs, **attributes)
        shape = (y.shape[0], *y.shape[2:], y.shape[1])
        return te.compute(shape, lambda n, *i: y[n, i[-1], *i[:-1]])

    return laid_out


for _name, _function in {
    "Add": _standard("Add", 2),
    "Mul": _standard("Mul", 2),
    "Sigmoid": _standard("Sigmoid", 1),
    "LeakyRelu": _standard("LeakyRelu", 1),
    "Softmax": _standard("Softmax", 1, axis=-1),
    "AveragePool": _in_either_layout(_standard("AveragePool", 1)),
    "GlobalAveragePool": _in_either_layout(_standard("GlobalAveragePool", 1)),
    "Conv": _in_either_layout(_conv),
}.items():
    operator(MICROSOFT, f"QLinear{_name}", traits=Trait.QUANTIZES)(_function)


@operator(MICROSOFT, "QLinearConcat", traits=Trait.QUANTIZES)
def qlinear_concat(scale: Tensor, zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    return _through_floats("Concat", operands, (scale, zero), {"axis": axis})


@operator(MICROSOFT, "QLinearWhere", traits=Trait.QUANTIZES)
def qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return _through_floats("Where", inputs[:6], inputs[6:], {}, [condition])
