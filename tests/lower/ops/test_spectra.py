import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node
from lower.ops.several import check_all, check_varying, run_all


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


def assert_close(got, want, error=2e-6):
    np.testing.assert_allclose(got, want, 0, error * abs(want).max())


# One stage, two, three, a large prime, and a multiple of one.
@pytest.mark.parametrize("n", [1, 31, 400, 2048, 101, 74])
def test_any_length(n):
    x = floats(3, n, 2)
    forward, inverse = run_all([("DFT", "x"), ("DFT", "x", {"inverse": 1})], {"x": x})
    assert_close(as_complex(forward), np.fft.fft(as_complex(x.astype(np.float64))))
    assert_close(as_complex(inverse), np.fft.ifft(as_complex(x.astype(np.float64))))


def test_the_work_grows_as_n_log_n():
    n = 4099
    compiled = tk.compile(model_of([node("DFT", "x")], {"x": floats(1, n, 1)}))
    assert sum(kernel.operations for kernel in compiled._manifest.kernels) < n * n


@pytest.mark.parametrize("n", [5, 36])
def test_one_side_with_another_length_in_float64(n):
    x = floats(9, 2, 2).astype(np.float64)
    rows = [
        ("DFT", "real n", {"axis": 0, "onesided": 1}),
        ("DFT", "x n", {"axis": -3, "onesided": 1, "inverse": 1}),
    ]
    half, whole = run_all(rows, {"x": x, "real": x[..., :1]}, {"n": np.int64(n)}, opset=17)
    assert_close(as_complex(half), np.fft.rfft(x[..., 0], n, 0), 1e-14)
    assert_close(whole[..., 0], np.fft.irfft(as_complex(x), n, 0), 1e-14)


def test_a_length_that_varies():
    feeds = [{"x": floats(2, n, 1)} for n in (1, 2, 17, 33)]
    check_varying([("DFT", "x", {"onesided": 1})], feeds, {"x": (2, "n", 1)}, {"n": (1, 33)})


def test_stft_of_a_signal_that_varies():
    feeds = [{"x": floats(2, n, 1)} for n in (40, 46, 47, 200)]
    rows = [("STFT", "x step window"), ("STFT", "x step _ length", {"onesided": 0})]
    constants = {"step": np.int64(7), "window": floats(40), "length": np.int64(12)}
    compiled = check_varying(rows, feeds, {"x": (2, "n", 1)}, {"n": (1, 200)}, constants)
    with pytest.raises(tk.InputError):
        compiled.run({"x": floats(2, 39, 1)})


def test_stft_of_a_real_signal_with_no_axis_of_parts():
    constants = {"step": np.int64(5), "window": floats(20), "length": np.int64(20)}
    check_all([("STFT", "x step window length")], {"x": floats(2, 64)}, constants)


def test_windows():
    rows = [(f"{name}Window", "n", {"periodic": 0}) for name in ("Hann", "Hamming", "Blackman")]
    check_all(rows, {}, {"n": np.int64(17)})


def test_mel_filters_with_edges_from_the_run():
    constants = {"bands": np.int64(20), "n": np.int64(128), "rate": np.int64(16000)}
    inputs = {"low": np.array(20, np.float32), "high": np.array(7600, np.float32)}
    nodes = [node("MelWeightMatrix", "bands n rate low high")]
    compiled = check(nodes, inputs, constants)
    assert_same(compiled.run(inputs), tk.evaluate(model_of(nodes, inputs, constants), inputs))
    with pytest.raises(tk.InputError):
        compiled.run({"low": inputs["high"], "high": inputs["low"]})
