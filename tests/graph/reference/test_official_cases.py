"""The node cases that ship with ONNX, at their own tolerances."""

import warnings

import onnx_ir as ir

from official import assert_matches, node_cases, unpacked
from tensorkiln.graph.reference import evaluate


def is_excused(name):
    decodes_images = "image_decoder" in name  # needs Pillow
    # The expanded arithmetic cannot give a log probability that is nearly zero.
    cancels = "logsoftmax_small_log_probability" in name and "expanded" in name
    draws_otherwise = "bernoulli" in name  # its expected values come from another stream
    # It counts what ceil_mode overhangs as padding; ONNX Runtime and PyTorch do not.
    counts_overhang = name.endswith("count_include_pad_is_1_ceil_mode_is_True")
    return decodes_images or cancels or draws_otherwise or counts_overhang


def test_every_official_node_case():
    cases = [case for case in node_cases() if not is_excused(case.name)]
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
