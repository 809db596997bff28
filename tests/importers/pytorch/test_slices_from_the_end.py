import numpy as np
import torch

import tensorkiln as tk


class Tail(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x.sin(), x])[-x.shape[0] :] * 2


def test_a_slice_counts_back_by_a_size_that_varies():
    model = tk.export(Tail(), (torch.ones(5),), dynamic_shapes=({0: "n"},))
    x = np.arange(7, dtype=np.float32)
    (y,) = tk.evaluate(model, {"x": x}).values()
    np.testing.assert_array_equal(y, 2 * x)
