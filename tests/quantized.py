"""Small QDQ graphs with seeded codes, for tests of integer kernels."""

import numpy as np

import tensorkiln as tk
from harness import model_of, node
from tensorkiln.dtypes import type_info


class Graph:
    """Each method adds nodes and returns the name of their result."""

    def __init__(self, seed=0, extreme=False):
        self.nodes, self.inputs, self.constants = [], {}, {}
        self._random, self._extreme = np.random.default_rng(seed), extreme

    def codes(self, shape, dtype):
        info = type_info(np.dtype(dtype))
        if self._extreme:
            return self._random.choice([info.min, info.max], shape, p=[0.9, 0.1]).astype(dtype)
        return self._random.integers(info.min, int(info.max) + 1, shape).astype(dtype)

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value)
        return name

    def op(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(op, " ".join(names), name := f"v{len(self.nodes)}", **attributes))
        return name

    def real(self, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = self._random.standard_normal(shape, "f")
        return name

    def input(self, shape, scale=0.05, zero=3, dtype=np.int8):
        self.inputs[name := f"x{len(self.inputs)}"] = self.codes(shape, dtype)
        return self.op("DequantizeLinear", name, np.float32(scale), np.array(zero, dtype))

    def weights(self, shape, axis=None, scale=0.01, zero=0, dtype=np.int8, block_size=0):
        form = () if axis is None else (shape[axis],)
        if block_size:
            form = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
        scales = (scale * self._random.uniform(0.5, 1.5, form)).astype(np.float32)
        zeros = self.codes(form, dtype) if zero is None else np.full(form, zero).astype(dtype)
        where = {} if axis is None else {"axis": axis, "block_size": block_size}
        return self.op("DequantizeLinear", self.codes(shape, dtype), scales, zeros, **where)

    def bias(self, size, spread=1.0):
        return (self._random.standard_normal(size) * spread).astype(np.float32)

    def quantized(self, x, scale, zero=-5, dtype=np.int8):
        return self.op("QuantizeLinear", x, np.float32(scale), np.array(zero, dtype))

    def requantized(self, x, scale, zero=-5, dtype=np.int8):
        codes = self.quantized(x, scale, zero, dtype)
        return self.op("DequantizeLinear", codes, np.float32(scale), np.array(zero, dtype))

    def model(self, outputs=None, **options):
        return model_of(self.nodes, self.inputs, self.constants, outputs, **options)

    def check(self, steps=1, outputs=None, **options):
        """Compile, and hold every output to the evaluator's, within some steps."""
        model = self.model(outputs)
        compiled = tk.compile(model, **options)
        got = compiled.run(self.inputs)
        for name, want in tk.evaluate(model, self.inputs).items():
            assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
            errors = np.abs(got[name].astype(np.float64) - want.astype(np.float64))
            limit = 1e-4 * np.abs(want).max() if want.dtype.kind == "f" else steps
            assert errors.max() <= limit, name
            assert self._extreme or len(np.unique(want)) > 2, f"{name} says nothing"
        return compiled
