import tracemalloc

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats
from tools.quantize.networks import IMAGES, convnet, dense, weights

pytestmark = pytest.mark.usefixtures("no_compiler")


def test_an_infinity_that_reaches_a_quantizer_names_the_sample():
    x = IMAGES.copy()
    x[3, 0, 0, 0] = np.inf
    with pytest.raises(tk.InputError, match="sample 3, 'x' holds an infinity"):
        tk.quantize(convnet(), x)


def test_memory_does_not_grow_with_the_samples(tmp_path):
    def peak(count):
        np.savez_compressed(tmp_path / "d.npz", x=floats(count, 8192))
        tracemalloc.start()
        tk.quantize(dense(weights(2, 8192)), tmp_path / "d.npz", report=lambda report: None)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(8) + 500_000 > peak(128)
