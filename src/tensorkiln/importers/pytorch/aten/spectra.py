"""Fourier transforms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.importers.pytorch.aten.complexes import view_as_complex, view_as_real
from tensorkiln.importers.pytorch.aten.movement import pad, unfold
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    FLOAT,
    Complex,
    Size,
    Type,
    Value,
    along,
    cut,
    expand,
    move_axis,
    op,
    permute,
    positions,
    refuse,
    reshape,
    scaled,
    squeeze,
    tensor,
    unsqueeze,
)


def _transform(
    x: Complex | Value, length: Size, axis: int, norm: str | None, inverse: bool = False
) -> Complex:
    """The whole spectrum of `x`, cut or padded with zeros to `length`."""
    signal = view_as_real(x) if isinstance(x, Complex) else unsqueeze(x, -1)
    signal = signal if signal.is_float else signal.to(FLOAT)
    if signal.size(axis) != length:
        amounts = [0, 0] * (signal.rank - 1 - axis) + [0, length - signal.size(axis)]
        signal = pad(signal, amounts)
    dims = (*signal.dims[:-1], 2)
    # Before opset 20 the first axis is for the batch alone.
    batch = unsqueeze(signal, 0)
    spectrum = op.DFT(batch, None, axis + 1, inverse=inverse).known_as((1, *dims))
    power = {"ortho": 0.5, "forward": 1}.get(norm or "", 0) * (1 if inverse else -1)
    factor = (
        op.Pow(tensor(length, signal.dtype), power) if isinstance(length, Value) else length**power
    )
    return view_as_complex(scaled(squeeze(spectrum, 0), factor if power else 1))


def _first(x: Complex | Value) -> Value:
    return x.real if isinstance(x, Complex) else x


def _half(x: Complex, length: Size, axis: int) -> Complex:
    return Complex(cut(x.real, axis, 0, length // 2 + 1), cut(x.imag, axis, 0, length // 2 + 1))


def _real_signal(x: Complex | Value, length: Size, axis: int, norm: str | None) -> Value:
    """Each bin but the first and the middle one stands for its mirror image too."""
    count = _first(x).size(axis)
    bins = positions(count)
    weights = (bins * 2 <= length).to(FLOAT) + ((bins > 0) & (bins * 2 < length))
    weights = along(weights, axis, _first(x).rank)
    doubled = Complex(x.real * weights, x.imag * weights) if isinstance(x, Complex) else x * weights
    return _transform(doubled, length, axis, norm, inverse=True).real


def _over_axes(
    kind: str, x: Complex | Value, sizes: Sequence[Size] | None, axes: Any, norm: str | None
) -> Complex | Value:
    rank = _first(x).rank
    axes = [axis % rank for axis in axes or range(rank - len(sizes or range(rank)), rank)]
    lengths = [
        _first(x).size(axis) if size == -1 else size
        for axis, size in zip(axes, sizes or [-1] * len(axes), strict=True)
    ]
    if kind == "rfft":
        x = _half(_transform(x, lengths[-1], axes[-1], norm), lengths[-1], axes[-1])
    for axis, length in zip(axes[: -1 if "r" in kind else None], lengths, strict=False):
        x = _transform(x, length, axis, norm, inverse=kind.startswith("i"))
    if kind == "irfft":
        length = lengths[-1] if sizes and sizes[-1] != -1 else (lengths[-1] - 1) * 2
        return _real_signal(x, length, axes[-1], norm)
    return x


def _define(kind: str) -> None:
    @aten(f"complex::fft_{kind}", f"fft_{kind}")
    def one_axis(x: Any, n: Size | None, dim: int, norm: str | None) -> Complex | Value:
        return _over_axes(kind, x, None if n is None else [n], [dim], norm)

    @aten(*(f"{table}fft_{kind}{axes}" for table in ("complex::", "") for axes in "2n"))
    def many_axes(x: Any, s: list[Size] | None, dim: Any, norm: str | None) -> Complex | Value:
        return _over_axes(kind, x, s, dim, norm)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    _define(_kind)


def _centred(window: Value | None, win_length: int | None, n_fft: int, dtype: Type) -> Value:
    if isinstance(window, Complex):
        refuse("a complex window has no translation")
    length = win_length or n_fft
    window = tensor(np.ones(length), dtype) if window is None else window
    return pad(window, [(n_fft - length) // 2, (n_fft - length + 1) // 2])


@aten("complex::stft.default", "stft.default")
def stft(
    x: Value,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Complex | Value:
    if isinstance(x, Complex) or align_to_window:
        refuse("neither a complex signal nor `align_to_window` has a translation")
    frames = unfold(x, x.rank - 1, n_fft, hop_length or n_fft // 4)
    frames *= _centred(window, win_length, n_fft, x.dtype)
    y = _transform(frames, n_fft, x.rank, "ortho" if normalized else None)
    y = y if onesided is False else _half(y, n_fft, x.rank)
    y = Complex(move_axis(y.real, -1, -2), move_axis(y.imag, -1, -2))
    return y if return_complex else view_as_real(y)


@aten("complex::istft")
def istft(
    x: Complex,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Value | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Value:
    if return_complex:
        refuse("a complex signal has no translation")
    hop, axis, dtype = hop_length or n_fft // 4, x.real.rank - 2, x.real.dtype
    taper = unsqueeze(_centred(window, win_length, n_fft, dtype), 1)
    frames = _real_signal(x, n_fft, axis, "ortho" if normalized else None) * taper
    sums = _overlapped(frames if axis else unsqueeze(frames, 0), n_fft, hop)
    envelope = _overlapped(expand(taper * taper, [1, n_fft, x.real.size(-1)]), n_fft, hop)
    start = n_fft // 2 if center else 0
    span = envelope.size(1) - (start * 2 if length is None else start)
    signal = cut(sums / envelope, 1, start, span + start)
    signal = signal if length is None else pad(signal, [0, length - span])
    return signal if axis else squeeze(signal, 0)


def _overlapped(frames: Value, n_fft: int, hop: int) -> Value:
    """The sum of frames [batch, n_fft, count] that are `hop` apart, in slices of that length."""
    batch, _, count = frames.shape
    slices = -(-n_fft // hop)
    frames = pad(frames, [0, 0, 0, slices * hop - n_fft])
    shifted = [
        pad(cut(frames, 1, k * hop, k * hop + hop), [k, slices - 1 - k]) for k in range(slices)
    ]
    total = permute(functools.reduce(op.Add, shifted), [0, 2, 1])
    return cut(
        reshape(total, [batch, (count + (slices - 1)) * hop]), 1, 0, (count - 1) * hop + n_fft
    )
