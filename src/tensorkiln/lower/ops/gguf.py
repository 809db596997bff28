"""DequantizePacked: the block formats of GGUF, each as the formula for element `j` of a block."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import dtypes, te
from tensorkiln.dtypes import FLOAT4E2M1, FLOAT8E4M3FN, FLOAT8E8M0, FLOAT16, FLOAT32, INT8, UINT32
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.lower.ops.casting import real
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Dim, Expr, Tensor

_NONLINEAR_STEPS = te.constant(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)
_POWERS_OF_THREE = te.constant([1, 3, 9, 27, 81], UINT32)


def _bits(word: Expr, first: Dim, count: int) -> Expr:
    return word >> te.cast(first, UINT32) & ((1 << count) - 1)


def _reinterpreted(bits: Expr, dtype: dtypes.DType) -> Expr:
    return real(te.bitcast(te.cast(bits, dtype.carrier), dtype))


@dataclass(frozen=True)
class Block:
    payload: Tensor
    start: Expr

    def word(self, at: Dim, size: int = 1) -> Expr:
        parts = (te.cast(self.payload[self.start + at + k], UINT32) << 8 * k for k in range(size))
        return functools.reduce(python.or_, parts)

    def number(self, at: Dim, dtype: dtypes.DType = FLOAT16) -> Expr:
        return _reinterpreted(self.word(at, dtype.size), dtype)

    def field(self, at: Dim, bits: int, j: Expr, run: int = 1) -> Expr:
        """Fields fill the lowest bits of `run` bytes, then their next bits, then the next run."""
        planes = 8 // bits
        return _bits(
            self.word(at + j // (run * planes) * run + j % run), j // run % planes * bits, bits
        )


Formula = Callable[[Block, Expr], Expr]


def _five_bits(b: Block, at: int, j: Expr) -> Expr:
    return real(b.field(at + 4, 4, j, 16) | b.field(at, 1, j) << 4)


def _q2_k(b: Block, j: Expr) -> Expr:
    scale, least = (real(b.field(j // 16, 4, te.as_index(half))) for half in (0, 1))
    return b.number(80) * scale * real(b.field(16, 2, j, 32)) - b.number(82) * least


def _q3_k(b: Block, j: Expr) -> Expr:
    scale = real(b.field(96, 4, j // 16, 8) | b.field(104, 2, j // 16, 4) << 4) - 32
    return b.number(108) * scale * (real(b.field(32, 2, j, 32) | b.field(0, 1, j, 32) << 2) - 4)


def _with_six_bit_scales(b: Block, j: Expr, code: Expr) -> Expr:
    """The last four of eight scales, and of eight minimums, keep two bits above the first four."""

    def six_bits(which: int) -> Expr:
        early = b.word(4 + 4 * which + j // 32 % 4)
        late = _bits(b.word(12 + j // 32 % 4), 4 * which, 4) | early >> 6 << 4
        return real(te.where(j < 128, early & 63, late))

    return b.number(0) * six_bits(0) * real(code) - b.number(2) * six_bits(1)


def _q5_k(b: Block, j: Expr) -> Expr:
    return _with_six_bit_scales(b, j, b.field(48, 4, j, 32) | b.field(16, 1, j, 32) << 4)


def _q6_k(b: Block, j: Expr) -> Expr:
    code = real(b.field(0, 4, j, 64) | b.field(128, 2, j, 32) << 4) - 32
    return b.number(208) * b.number(192 + j // 16, INT8) * code


def _iq4_xs(b: Block, j: Expr) -> Expr:
    scale = real(b.field(4, 4, j // 32) | b.field(2, 2, j // 32) << 4) - 32
    return b.number(0) * scale * _NONLINEAR_STEPS[b.field(8, 4, j, 16)]


def _tq1_0(b: Block, j: Expr) -> Expr:
    """A byte is a fraction in base 3; runs of 32, 16 and 4 bytes hold 5, 5 and 4 digits."""
    at = te.where(j < 160, j % 32, te.where(j < 240, 32 + j % 16, 48 + j % 4))
    digit = te.where(j < 160, j // 32, te.where(j < 240, j // 16 - 10, j // 4 - 60))
    return b.number(52) * (real((b.word(at) * _POWERS_OF_THREE[digit] & 255) * 3 >> 8) - 1)


def _fp4(code: Expr) -> Expr:
    """These formats have no negative zero."""
    return _reinterpreted(te.where(te.equal(code, 8), 0, code), FLOAT4E2M1)


def _mxfp4(b: Block, j: Expr) -> Expr:
    # Here the exponent 255 is no NaN.
    exponent, value = b.word(0), _fp4(b.field(1, 4, j, 16))
    return te.where(te.equal(exponent, 255), 2 * value * 2.0**127, b.number(0, FLOAT8E8M0) * value)


def _nvfp4(b: Block, j: Expr) -> Expr:
    code = b.word(j // 16)
    scale = te.where(te.equal(code & 127, 127), 480, _reinterpreted(code & 127, FLOAT8E4M3FN))
    return te.where(te.equal(code, 127), 0, scale) * _fp4(b.field(4, 4, j, 8))


@functools.cache
def _codebook(name: str) -> Tensor:
    # The specification defines these tables, and this is the only form in which onnx ships them.
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS

    width, values, bits, digits = CODEBOOKS[f"{name}_grid"]
    packed = np.frombuffer(bytes.fromhex(digits), np.uint8)
    choices = packed[:, None] >> np.arange(0, 8, bits) & ((1 << bits) - 1)
    return te.constant(np.array(values)[choices].reshape(-1, width), INT8, name)


def _entry(name: str, row: Expr, j: Expr) -> Expr:
    book = _codebook(name)
    return real(book[row, j % book.shape[1]])


def _signed(value: Expr, negative: Expr) -> Expr:
    return te.where(te.equal(negative, 0), value, -value)


def _even_signs(seven: Expr, j: Expr) -> Expr:
    """Of eight signs, the last makes the number of negative ones even."""
    parity = functools.reduce(lambda x, shift: x ^ x >> shift, (4, 2, 1), seven)
    return _bits(seven | parity << 7, j % 8, 1)


def _xxs(b: Block, j: Expr, extra: Expr, step: float, entry: Expr) -> Expr:
    scale = b.number(0) * (0.5 + real(extra >> 28)) * step
    return _signed(scale * entry, _even_signs(_bits(extra, j // 8 % 4 * 7, 7), j))


def _iq2_xxs(b: Block, j: Expr) -> Expr:
    entry = _entry("iq2xxs", b.word(2 + j // 32 * 8 + j // 8 % 4), j)
    return _xxs(b, j, b.word(6 + j // 32 * 8, 4), 0.25, entry)


def _iq3_xxs(b: Block, j: Expr) -> Expr:
    return _xxs(b, j, b.word(66 + j // 32 * 4, 4), 0.5, _entry("iq3xxs", b.word(2 + j // 4), j))


def _iq2_xs(b: Block, j: Expr) -> Expr:
    code = b.word(2 + j // 8 * 2, 2)
    scale = b.number(0) * (0.5 + real(b.field(66, 4, j // 16))) * 0.25
    return _signed(scale * _entry("iq2xs", code & 511, j), _even_signs(code >> 9, j))


def _iq2_s(b: Block, j: Expr) -> Expr:
    entry = _entry("iq2s", b.word(2 + j // 8) | b.field(66, 2, j // 8) << 8, j)
    scale = b.number(0) * (0.5 + real(b.field(74, 4, j // 16))) * 0.25
    return _signed(scale * entry, b.field(34, 1, j))


def _iq3_s(b: Block, j: Expr) -> Expr:
    entry = _entry("iq3s", b.word(2 + j // 4) | b.field(66, 1, j // 4) << 8, j)
    return _signed(b.number(0) * real(2 * b.field(106, 4, j // 32) + 1) * entry, b.field(74, 1, j))


def _iq1(step: Expr, scale: Expr, row: Expr, below: Expr, j: Expr) -> Expr:
    offset = _signed(te.const(0.125, FLOAT32), below)
    return step * real(2 * scale + 1) * (_entry("iq1s", row, j) + offset)


def _iq1_s(b: Block, j: Expr) -> Expr:
    extra = b.word(34 + j // 32 * 2, 2)
    row = b.word(2 + j // 8) | _bits(extra, j // 8 % 4 * 3, 3) << 8
    return _iq1(b.number(0), _bits(extra, 12, 3), row, extra >> 15, j)


def _iq1_m(b: Block, j: Expr) -> Expr:
    nibbles = (b.word(49 + 2 * k) >> 4 << 4 * k for k in range(4))
    step = _reinterpreted(functools.reduce(python.or_, nibbles), FLOAT16)
    scale = _bits(b.word(48 + j // 64 * 2, 2), j // 16 % 4 * 3, 3)
    extra = b.field(32, 4, j // 8)
    return _iq1(step, scale, b.word(j // 8) | (extra & 7) << 8, extra >> 3, j)


# The elements and the bytes of a block, and its formula.
FORMATS: dict[str, tuple[int, int, Formula]] = {
    "q1_0": (128, 18, lambda b, j: _signed(-b.number(0), b.field(2, 1, j))),
    "q2_0": (64, 18, lambda b, j: b.number(0) * (real(b.field(2, 2, j)) - 1)),
    "q4_0": (32, 18, lambda b, j: b.number(0) * (real(b.field(2, 4, j, 16)) - 8)),
    "q4_1": (32, 20, lambda b, j: b.number(0) * real(b.field(4, 4, j, 16)) + b.number(2)),
    "q5_0": (32, 22, lambda b, j: b.number(0) * (_five_bits(b, 2, j) - 16)),
    "q5_1": (32, 24, lambda b, j: b.number(0) * _five_bits(b, 4, j) + b.number(2)),
    "q8_0": (32, 34, lambda b, j: b.number(0) * b.number(2 + j, INT8)),
    "q8_1": (32, 36, lambda b, j: b.number(0) * b.number(4 + j, INT8)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, b.field(16, 4, j, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, j: b.number(0, FLOAT32) * b.number(4 + j, INT8)),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (256, 98, _iq3_xxs),
    "iq3_s": (256, 110, _iq3_s),
    "iq4_nl": (32, 18, lambda b, j: b.number(0) * _NONLINEAR_STEPS[b.field(2, 4, j, 16)]),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, j: b.number(64) * (real(b.field(0, 2, j, 32)) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@operator("DequantizePacked", traits=Trait.QUANTIZED)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = FLOAT32.onnx
) -> Tensor:
    family, _, name = format.partition(":")
    te.require(family == "gguf" and name in FORMATS, f"format={format!r} is not known")
    elements, size, formula = FORMATS[name]
    require_rank(x, 1, "the payload")
    whole = bool(shape) and min(shape) >= 0 and shape[-1] % elements == 0
    te.require(whole, f"the rows of the shape {list(shape)} must be whole blocks of {elements}")
    count = math.prod(shape) // elements
    te.require_equal(x.size, count * size, "the bytes given and those that the shape needs")
    dtype = dtypes.from_onnx(output_dtype)
    blocks = te.compute(
        (count, elements), lambda n, j: te.cast(formula(Block(x, n * size), j), dtype)
    )
    return reshaped(blocks, shape)
