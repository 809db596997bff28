"""Silero VAD, in the file with 25 `If` nodes, from Python and from the C example."""

import os
import shlex
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import suites
import tensorkiln as tk
import zoo
from harness import assert_same

RATE, CHUNK, OVERLAP = 16000, 512, 64
SPOKEN = [(0.5, 1.5), (2.2, 3.2)]
EXAMPLE = Path(__file__).parents[1] / "examples" / "vad" / "find_speech.c"


@pytest.fixture(scope="module")
def source():
    try:
        return suites.silero_vad()
    except zoo.UnavailableError as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="module")
def model(source):
    options = suites.SILERO_WITH_BRANCHES.options | {"states": {"stateN": "state"}}
    return tk.compile(source, name="vad", **options)


def vowels(seconds):
    """The harmonics of a gliding pitch, shaped by formants that move from vowel to vowel."""
    time = np.arange(round(seconds * RATE)) / RATE
    pitch = 130 + 25 * np.sin(9 * time) - 15 * time
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    targets = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)] * 2
    moments = np.linspace(0, seconds, len(targets))
    formants = [np.interp(time, moments, column) for column in zip(*targets, strict=True)]
    sound = np.zeros_like(time)
    for harmonic in range(1, 30):
        gains = [
            abs(1 - (harmonic * pitch / f) ** 2 + 90j * harmonic * pitch / f**2) for f in formants
        ]
        sound += np.sin(harmonic * phase) / harmonic / np.prod(gains, axis=0)
    return 0.4 * sound / abs(sound).max() * (0.65 - 0.35 * np.cos(8 * np.pi * time))


def recording():
    sound = np.random.default_rng(0).normal(0, 0.002, 100 * CHUNK)
    for start, end in SPOKEN:
        sound[round(start * RATE) : round(end * RATE)] += vowels(end - start)
    return sound.astype(np.float32)


def test_it_streams_as_onnx_runtime_does(source, model):
    session = onnxruntime.InferenceSession(source)
    sound, state = np.pad(recording(), (OVERLAP, 0)), np.zeros((2, 1, 128), np.float32)
    got, want = [], []
    for start in range(0, 100 * CHUNK, CHUNK):
        chunk = sound[None, start : start + OVERLAP + CHUNK]
        output, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})
        got.append(model(chunk))
        want.append(output)
    assert np.min(want) < 0.1 < 0.9 < np.max(want)
    assert_same({"output": np.array(got)} | model.state, {"output": np.array(want), "state": state})


def test_the_example_finds_the_speech(model, tmp_path):
    model.save(tmp_path)
    flags = ["-O1", *model.manifest.cflags, "-I."]
    command = [*shlex.split(os.environ["CC"]), *flags, EXAMPLE, *model.manifest.sources, "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)

    def run(rate):
        with wave.open(str(tmp_path / "in.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((recording() * 32767).astype("<i2").tobytes())
        return subprocess.run(["./a.out", "in.wav"], cwd=tmp_path, capture_output=True, text=True)

    found = [[float(word) for word in line.split()] for line in run(RATE).stdout.splitlines()]
    np.testing.assert_allclose(found, SPOKEN, atol=0.15)
    refused = run(44100)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "16 kHz" in refused.stderr
