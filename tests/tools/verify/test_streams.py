"""The commands take a stream's whole signals."""

import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import assert_same, onnx_runtime
from streams import Net
from tensorkiln.lower.streaming.memory import History
from tensorkiln.runtime.toolchain import find_toolchain

OVERDRIVE = Path(__file__).parents[3] / "examples" / "overdrive"


@pytest.fixture
def net(tensorkiln):
    net = Net()
    net.conv(net.op("Tanh", net.conv(net.x, dilation=20)), 5, [2, 2], stride=2)
    onnx.save(net.model(), "net.onnx")
    return net


def test_verify_fails_if_a_long_history_is_never_moved(net, monkeypatch, tmp_path):
    assert tk.verify("net.onnx", stream={"t": (1, 9)})
    advance = History.advance

    def forgetful(self, region, count):
        if self.kept > 10:
            self._memory = type(self._memory)(self._memory.shape, self._memory.dtype, "other")
        advance(self, region, count)

    monkeypatch.setattr(History, "advance", forgetful)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    assert not tk.verify("net.onnx", stream={"t": (1, 9)})


@pytest.mark.slow
def test_run_bench_inspect_and_the_testbench(net, tensorkiln):
    np.savez("in.npz", **(signal := net.draw(77)))
    tensorkiln("run net.onnx --stream t=8 --inputs in.npz -o out.npz")
    assert_same(dict(np.load("out.npz")), onnx_runtime(net.model(), signal))
    printed = tensorkiln("verify net.onnx --stream t=8 --inputs in.npz --sanitize --per-node").out
    assert "PASS" in printed
    timings = json.loads(tensorkiln("bench net.onnx --stream t=8 --seconds 0.1 --json").out)
    assert [each["runtime"] for each in timings["timings"]] == ["tensorkiln"]
    assert "Conv" in tensorkiln("inspect net.onnx --stream t=8").out

    tensorkiln("compile net.onnx --stream t=1..7 --testbench -o c")
    main = "testbench/net_testbench.c"
    find_toolchain().build(Path("c"), tk.load("c").manifest, Path("c/bench").absolute(), (), main)
    subprocess.run(["./bench"], cwd="c", check=True)


@pytest.mark.slow
def test_a_quantized_stream_is_compared_layer_by_layer(net):
    data = [net.draw(64) for _ in range(4)]
    quantized = tk.quantize("net.onnx", data, dims={"t": (1, 64)})
    assert tk.verify(quantized, stream={"t": 8})


@pytest.mark.slow
def test_the_example_processes_a_wav_file(tensorkiln):
    model = OVERDRIVE / "overdrive.onnx"
    tensorkiln("compile", model, "-o net --name net --stream t=64 --target portable")
    sources = [OVERDRIVE / "process.c", *Path("net").glob("*.c")]
    find_toolchain().run(["-Inet", *map(str, sources), "-lm", "-o", "process"], Path())
    dry = (np.sin(np.arange(7001) / 30) * 8000).astype("<i2")
    with wave.open("dry.wav", "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes(dry.tobytes())
    subprocess.run(["./process", "dry.wav", "wet.wav"], check=True)
    with wave.open("wet.wav") as file:
        wet = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert file.getframerate() == 44_100
    signal = {"dry": dry[None, None].astype(np.float32) / 32768}
    want = onnx_runtime(onnx.load(model), signal)["wet"][0, 0] * 32768
    np.testing.assert_allclose(wet, want.clip(-32768, 32767), atol=1.5)
