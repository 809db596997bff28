"""Fourier transforms of signals, and mel filters. The windows come from their function bodies."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64, from_onnx
from tensorkiln.lower.ops.axes import number, require_rank, resolve, scalar
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.fft import fft
from tensorkiln.lower.ops.heads import resized
from tensorkiln.lower.ops.movement import sliced, transpose
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.known import symbolic_values


def _require_parts(x: Tensor) -> None:
    te.require(x.shape[-1] in (1, 2), "the last size must be 1 for real values or 2 for complex")


def _lower_half(spectrum: Tensor) -> Tensor:
    return sliced(spectrum, spectrum.rank - 1, 0, spectrum.shape[-1] // 2 + 1)


def _mirrored(half: Tensor, n: Dim) -> Tensor:
    """The whole spectrum of a real signal."""
    half = resized(half, n // 2 + 1)

    def element(*i: Expr) -> Expr:
        part, k = i[-2:]
        value = half[*i[:-1], te.minimum(k, n - k)]
        return te.where(te.equal(part, 1) & (2 * k > n), -value, value)

    return te.compute((*half.shape[:-1], n), element)


@operator("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
    opset: int = 20,
) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    _require_parts(x)
    usual = -2 if opset >= 20 else 1
    along = resolve(usual if axis is None else te.constants(axis, "the axis")[0], x.rank)
    te.require(along != x.rank - 1, "the axis must not be the last, which holds the two parts")
    order = [*(each for each in range(x.rank) if each != along), along]
    signal = transpose(x, perm=order)
    n = x.shape[along]
    if dft_length is not None:
        n = te.size(number(dft_length, "dft_length"))
    elif inverse and onesided:
        n = te.size(2 * n - 2)
    te.require(n > 0, "the length of the transform must be positive")
    if inverse:
        y = fft(_mirrored(signal, n) if onesided else resized(signal, n), 1)
        y = sliced(y, y.rank - 2, 0, 1) if onesided else y
        y = elementwise(lambda value: value / te.cast(n, x.dtype), y)
    else:
        y = fft(resized(signal, n), -1)
        y = _lower_half(y) if onesided else y
    return transpose(y, perm=[order.index(each) for each in range(x.rank)])


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    if signal.rank == 2:
        # The specification forbids this shape, but PyTorch writes it and ONNX Runtime takes it.
        signal = unsqueezed(signal, [2])
    require_rank(signal, 3, "the signal")
    _require_parts(signal)
    batch, samples, parts = signal.shape
    n = samples
    if window is not None:
        require_rank(window, 1, "the window")
        n = window.shape[0]
    if frame_length is not None and window is None:
        # Bounded only by the signal, a frame would need memory for that length squared.
        scalar(frame_length, "frame_length")
        given = symbolic_values(frame_length) or te.constants(frame_length, "frame_length")
        n = te.size(given[0])
    elif frame_length is not None:
        fits = te.equal(number(frame_length, "frame_length"), n)
        te.require(fits, f"frame_length must be {n}, the length of the window")
    step = number(frame_step, "frame_step")
    te.require(step > 0, "frame_step must be positive")
    te.require(n > 0, "a frame must not be empty")
    te.require(n <= samples, f"the signal, of {samples} samples, must fill a frame of {n}")
    hop = te.maximum(te.size(te.minimum(step, te.upper(samples)), te.upper(samples)), 1)
    count = te.size(te.maximum(samples - n, 0) // hop + 1)

    def sample(b: Expr, frame: Expr, part: Expr, j: Expr) -> Expr:
        value = signal[b, frame * hop + j, part]
        return value if window is None else value * window[j]

    y = fft(te.compute((batch, count, parts, n), sample), -1)
    return transpose(_lower_half(y) if onesided else y, perm=(0, 1, 3, 2))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands = te.size(number(num_mel_bins, "num_mel_bins"))
    n = te.size(number(dft_length, "dft_length"))
    rate, lowest, highest = (
        te.cast(scalar(each, "a frequency"), FLOAT64)
        for each in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    message = "the edges must rise from 0 or more, and the sample rate must be positive"
    te.require((lowest >= 0) & (lowest <= highest) & (rate > 0), message, te.Status.VALUE)

    def corner(point: Expr) -> Expr:
        """The bin of one of the points that lie evenly on the mel scale."""
        low, high = te.log1p(lowest / 700), te.log1p(highest / 700)
        hertz = 700 * te.expm1(low + (high - low) / te.cast(bands + 2, FLOAT64) * point)
        return te.floor(hertz * te.cast(n + 1, FLOAT64) / rate)

    corners = te.compute([bands + 2], corner)

    def weight(k: Expr, band: Expr) -> Expr:
        left, peak, right = (corners[band + each] for each in range(3))
        slope = te.where(k < peak, (k - left) / (peak - left), (right - k) / (right - peak))
        value = te.where(te.equal(k, peak), 1, te.where((k > left) & (k < right), slope, 0))
        return te.cast(value, from_onnx(output_datatype))

    return te.compute((n // 2 + 1, bands), weight)
