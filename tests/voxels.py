"""Sparse tensors for tests, and the oracle for their convolutions: a masked dense one."""

import numpy as np

from harness import floats, model_of, node, onnx_runtime


def sites(count, grid, seed=0, dtype=np.int32):
    """Distinct sites in no order. The grid's first axis is the batch."""
    cells = np.random.default_rng(seed).choice(np.prod(grid), count, replace=False)
    return np.stack(np.unravel_index(cells, grid), 1).astype(dtype)


def densified(indices, features, grid):
    dense = np.zeros((grid[0], features.shape[1], *grid[1:]), features.dtype)
    for (item, *place), row in zip(indices, features, strict=True):
        dense[item, :, *place] = row
    return dense


def masked(indices, features, grid):
    """A dense tensor, and where it is active."""
    return densified(indices, features, grid), densified(
        indices, np.ones_like(features[:, :1]), grid
    )


def convolved(x, mask, w, bias=None, subm=0, groups=1, stride=None, padding=None, dilation=None):
    kernel = np.array(w.shape[1:-1])
    dilation = dilation or [1] * len(kernel)
    pads = 2 * list(padding or [0] * len(kernel))
    if subm:
        pads = [*(kernel // 2 * dilation), *((kernel - 1) // 2 * dilation)]
    movement = {"strides": stride, "dilations": dilation, "pads": list(map(int, pads))}

    def conv(x, w, group):
        model = model_of([node("Conv", "x w", group=group, **movement)], {"x": x}, {"w": w})
        return onnx_runtime(model, {"x": x})["y"]

    y = conv(x, np.moveaxis(w, -1, 1).copy(), groups)
    if not subm:
        mask = (conv(mask, np.ones((1, 1, *kernel), np.float32), 1) > 0).astype(np.float32)
    return (y + (0 if bias is None else bias.reshape(-1, *[1] * len(kernel)))) * mask, mask


def weights(out, kernel, depth, seed=0):
    return floats(out, *kernel, depth, seed=seed) / np.float32(np.sqrt(depth))


def sparse(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="spconv", **attributes)
