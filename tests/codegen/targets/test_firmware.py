"""The firmware example, built and run by its one command."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.fft
import scipy.signal

import tensorkiln as tk
import zoo
from elsewhere import require
from harness import ints, model_of, node, onnx_runtime

FIRMWARE = Path(__file__).parents[3] / "examples" / "firmware"
WORDS = "down go left no off on right stop up yes (silence) (unknown)".split()  # noqa: SIM905
RATE = 16000


def listen(folder, model, sound, core, rate=RATE):
    require(core)
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    with wave.open(str(folder / "a sound, of seconds.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(sound.astype("<i2").tobytes())
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = os.environ | {"PATH": programs, "PYTHONPATH": paths, "CFLAGS": "-Werror"}
    command = [FIRMWARE / "run", model, "a sound, of seconds.wav", core]
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    return re.findall(r"heard: (.*)", done.stdout) or done.stdout + done.stderr


def spectrogram(second):
    """By SciPy's transforms, and the example's filters."""
    frames = np.lib.stride_tricks.sliding_window_view(second / second.max(), 480)[::320]
    spectrum = abs(scipy.fft.rfft(frames * scipy.signal.get_window("hann", 480), 512))
    filters = runpy.run_path(FIRMWARE / "front_end.py")["tables"]()["mel_filters"]
    loudness = np.log(spectrum[:, : len(filters)] @ filters + 1e-6)
    return np.float32(scipy.fft.dct(loudness)[:, :10] / np.sqrt(80)).reshape(1, 49, 10, 1)


def word_for(second, network):
    """By SciPy and the evaluator."""
    (port,), x = tk.compile(network).manifest.inputs, spectrogram(second)
    if port.scale:
        x = np.rint(x / port.scale + port.zero_point).clip(-128, 127).astype(np.int8)
    (scores,) = tk.evaluate(network, {port.name: x}).values()
    return WORDS[scores.argmax()]


def test_a_network_that_tells_tones_apart(tmp_path):
    """It has the keyword network's interface, and picks the nearest of twelve spectrograms."""
    times, noise = np.arange(RATE) / RATE, np.random.default_rng(0).normal(0, 300, RATE)
    tones = [np.rint(9000 * np.sin(times * 1800 * (1 + n)) + noise) for n in range(12)]
    examples = [{"x": spectrogram(tone)} for tone in tones]
    centres = np.stack([each["x"].ravel() for each in examples])
    mean = centres.mean(0)
    weights = (centres - mean).T
    bias = -(weights**2).sum(0) / 2 - mean @ weights
    nodes = [node("Reshape", "x flat", "row"), node("Gemm", "row w b")]
    network = model_of(nodes, examples[0], {"flat": ints(1, 490), "w": weights, "b": bias})
    assert [onnx_runtime(network, x)["y"].argmax() for x in examples] == list(range(12))
    quantized = tk.quantize(network, examples, calibration="minmax", integer_inputs=True)
    onnx.save(quantized, tmp_path / "tones.onnx")

    played = [9, 2, 5]
    sound = np.concatenate([tones[number] for number in played])
    assert listen(tmp_path, "tones.onnx", sound, "cortex-m4") == [WORDS[x] for x in played]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "core"),
    [
        ("kws_int8.onnx", "cortex-m4"),
        ("kws_int8.tflite", "cortex-m55"),
        ("kws_float.onnx", "cortex-m7"),
    ],
)
def test_the_real_network_knows_synthesised_words(file, core, tmp_path):
    if not (zoo.MODELS / file).exists() or not shutil.which("espeak-ng"):
        pytest.skip(f"this takes {file} and espeak-ng")
    spoken, seconds = ["yes", "stop", "left", "right"], []
    for word in spoken:
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", tmp_path / "word.wav", word], check=True)
        with wave.open(str(tmp_path / "word.wav")) as clip:
            samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2").astype(float)
            samples = scipy.signal.resample_poly(samples / 2, RATE, clip.getframerate())
        room = np.random.default_rng(0).normal(0, 20, RATE)
        seconds.append(np.pad(samples, (RATE // 4, RATE))[:RATE] + room)
    seconds = np.rint(seconds)
    heard = listen(tmp_path, zoo.MODELS / file, seconds.ravel(), core)
    assert heard == [word_for(second, zoo.MODELS / file) for second in seconds]
    # The network has never met this voice, and may miss a word.
    assert sum(a == b for a, b in zip(heard, spoken, strict=True)) >= 3
    assert "16 kHz" in listen(tmp_path, zoo.MODELS / file, seconds[0], core, rate=44100)
