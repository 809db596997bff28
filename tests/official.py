"""The node cases that ship with ONNX, and how their results are judged."""

import functools
import pickle
import warnings

import numpy as np
import onnx
import platformdirs
from filelock import FileLock

from tensorkiln.files import replacing


@functools.cache
def node_cases():
    """ONNX takes many seconds to make them, so they are kept on disk."""
    folder = platformdirs.user_cache_path("tensorkiln-tests", ensure_exists=True)
    file = folder / f"node-cases-onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            from onnx.backend.test.loader import load_model_tests

            with warnings.catch_warnings(action="ignore"), replacing(file) as partial:
                partial.write_bytes(pickle.dumps(load_model_tests(kind="node")))
    return pickle.loads(file.read_bytes())


def unpacked(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [unpacked(item) for item in value] if isinstance(value, list) else value


def assert_matches(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for got_item, want_item in zip(got, want, strict=True):
            assert_matches(got_item, want_item, case)
    else:
        want = np.asarray(want)
        assert isinstance(got, np.ndarray)
        assert got.shape == want.shape
        assert got.dtype == (object if want.dtype.kind == "U" else want.dtype)
        if "float" in want.dtype.name:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)
        else:
            assert got.tolist() == want.tolist()
