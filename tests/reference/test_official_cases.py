"""The node cases that ship with ONNX, at their own tolerances."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.loader import load_model_tests

from tensorkiln.reference import evaluate


def is_excused(name):
    decodes_images = "image_decoder" in name  # needs Pillow
    # The expanded arithmetic cannot give a log probability that is nearly zero.
    cancels = "logsoftmax_small_log_probability" in name and "expanded" in name
    draws_otherwise = "bernoulli" in name  # its expected values come from another stream
    # It counts what ceil_mode overhangs as padding; ONNX Runtime and PyTorch do not.
    counts_overhang = name.endswith("count_include_pad_is_1_ceil_mode_is_True")
    return decodes_images or cancels or draws_otherwise or counts_overhang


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


def test_every_official_node_case():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if not is_excused(case.name)]
    assert len(cases) > 2000
    failures = []
    for case in cases:
        names = [value.name for value in case.model.graph.input]
        for inputs, outputs in case.data_sets:
            try:
                feeds = dict(zip(names, map(unpacked, inputs), strict=False))
                with warnings.catch_warnings(action="error"):
                    results = evaluate(ir.from_proto(case.model), feeds)
                assert_matches(list(results.values()), unpacked(list(outputs)), case)
            except Exception as error:
                failures.append(f"{case.name}: {' '.join(str(error).split())[:240]}")
    assert not failures, "\n".join(failures)
