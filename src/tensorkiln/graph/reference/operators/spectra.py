"""STFT, for which `onnx.reference` takes no real signal of rank 2."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.registry import operator


@operator("STFT")
def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: bool = True,
) -> Array:
    parts = np.atleast_3d(signal).astype(np.float64)
    samples = parts @ np.array([1, 1j])[: parts.shape[-1]]
    if window is None:
        window = np.ones(samples.shape[1] if frame_length is None else frame_length.item())
    frames = sliding_window_view(samples, len(window), axis=1)[:, :: frame_step.item()]
    spectra = np.fft.fft(frames * window.astype(np.float64))
    kept = spectra[..., : len(window) // 2 + 1] if onesided else spectra
    return np.stack([kept.real, kept.imag], axis=-1).astype(signal.dtype)
