"""examples/transcribe, from the checkpoint to the text."""

import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "transcribe" / "transcribe.py"
CHECKPOINT, CHECKPOINT_BYTES = "openai/whisper-tiny", 151_061_672


def write_wav(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())


@pytest.mark.slow
def test_it_gives_the_text_that_transformers_does(tmp_path):
    transformers, signal = map(pytest.importorskip, ["transformers", "scipy.signal"])
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    try:
        processor = transformers.WhisperProcessor.from_pretrained(CHECKPOINT)
        network = transformers.WhisperForConditionalGeneration.from_pretrained(CHECKPOINT)
    except OSError:
        pytest.skip(f"{CHECKPOINT} cannot be fetched")
    words = "Good morning. How are you today? The weather is very nice."
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", tmp_path / "said.wav", words], check=True)
    with wave.open(str(tmp_path / "said.wav")) as file:
        said, rate = np.frombuffer(file.readframes(-1), "<i2"), file.getframerate()
    sound = np.rint(signal.resample_poly(said / 2, 16000, rate))
    write_wav(tmp_path / "mono.wav", sound[:, None], 16000)
    write_wav(tmp_path / "stereo.wav", np.stack([said // 2] * 2, 1), rate)
    features = processor(sound / 32768, sampling_rate=16000, return_tensors="pt").input_features
    (want,) = processor.batch_decode(network.generate(features), skip_special_tokens=True)

    def text(*command):
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    built = tmp_path / "build" / "whisper-tiny"
    assert text(sys.executable, EXAMPLE, "mono.wav") == f"{want}\n"
    assert "morning" in want and "morning" in text(built / "transcribe", "stereo.wav")
    manifest = json.loads((built / "net" / "net.json").read_text())
    assert manifest["weight_bytes"] < 1.05 * CHECKPOINT_BYTES
