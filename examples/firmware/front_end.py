"""Write the front end of keyword spotting as an ONNX model: 30 ms of sound to ten cepstral numbers.

These are the features that the keyword model of MLPerf Tiny was trained on. As a graph they go
through the same compiler as the network, so the firmware needs no signal-processing library.
"""

import sys

import numpy as np
import onnx

SAMPLE_RATE, WINDOW, TRANSFORM = 16000, 480, 512
BANDS, LOWEST_HERTZ, HIGHEST_HERTZ = 40, 20, 4000
COEFFICIENTS = 10
BINS = HIGHEST_HERTZ * TRANSFORM // SAMPLE_RATE

GRAPH = f"""
<ir_version: 10, opset_import: ["": 20]>
front_end (float[1, {WINDOW}, 1] sound) => (float[1, {COEFFICIENTS}] cepstrum)
<int64 length = {{{TRANSFORM}}}, int64[1] start = {{0}}, int64[1] end = {{{BINS}}},
 int64[1] bins = {{1}}, int64[1] parts = {{2}}, float floor = {{1e-6}}>
{{
    windowed = Mul(sound, window)
    spectrum = DFT<onesided = 1>(windowed, length)
    audible = Slice(spectrum, start, end, bins)
    magnitudes = ReduceL2<keepdims = 0>(audible, parts)
    bands = MatMul(magnitudes, mel_filters)
    positive = Add(bands, floor)
    loudness = Log(positive)
    cepstrum = MatMul(loudness, cosines)
}}
"""


def mel(hertz):
    return 1127 * np.log1p(hertz / 700)


def tables():
    edges = np.linspace(mel(LOWEST_HERTZ), mel(HIGHEST_HERTZ), BANDS + 2)
    pitches = mel(np.arange(BINS) * SAMPLE_RATE / TRANSFORM)[:, None]
    angles = np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS)) * np.pi / BANDS
    return {
        "window": np.hanning(WINDOW + 1)[:-1, None],
        "mel_filters": np.maximum(1 - abs(pitches - edges[1:-1]) / (edges[1] - edges[0]), 0),
        "cosines": np.cos(angles) * np.sqrt(2 / BANDS),
    }


if __name__ == "__main__":
    model = onnx.parser.parse_model(GRAPH)
    for name, table in tables().items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(table), name))
    onnx.save(model, sys.argv[1])
