"""Resizing, sampling, and operators on boxes."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node
from lower.ops.calls import Call, check_calls, check_each, check_statuses, fixed

TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def scales(*values):
    return fixed(*values, dtype=np.float32)


def resize(x, factors=None, sizes=None, transformation="half_pixel", **attributes):
    attributes["coordinate_transformation_mode"] = transformation
    return Call("Resize", x, None, factors, sizes, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode):
    x = floats(1, 2, 5, 7)
    targets = [
        (scales(1, 1, 2, 3), None),
        (scales(1, 1, 0.7, 1.5), None),
        (None, fixed(1, 2, 1, 9)),
    ]
    cases = itertools.product(targets, TRANSFORMATIONS)
    check_calls([resize(x, *target, each, mode=mode) for target, each in cases])


def test_resizing_varying_sizes_needs_no_stated_bound():
    def table(n):
        x = floats(1, 2, n, 6)
        return [
            resize(x, scales(1, 1, 2, 2), None, "asymmetric", nearest_mode="floor"),
            resize(x, scales(1, 1, 0.6, 1.7), nearest_mode="ceil"),
            resize(x, scales(1, 1, 1.5, 2), mode="linear"),
            resize(x, None, fixed(3, 4), mode="cubic", antialias=1, axes=[2, 3]),
            resize(x, None, fixed(8, 8), axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        ]

    check_each(table, [2, 5, 10])


def test_scales_and_regions_from_the_data():
    def table(factor):
        x, region = floats(4, 5), np.array([0.2, -0.3, 0.9, 1.1], np.float32)
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
        return [
            resize(x, np.array([factor, 1], np.float32), mode="linear", antialias=1),
            Call("Resize", x, region, None, fixed(3, 6), mode="linear", **crop),
        ]

    check_statuses(table, [0.5, 2.3], [0, -1, 3, np.nan, np.inf], max_size=10)


def test_upsampling_in_old_opsets():
    x = floats(1, 2, 3, 4)
    modes = ("nearest", "linear")
    check_calls([Call("Upsample", x, scales=[1, 1, 2, 2.5], mode=mode) for mode in modes], 7)
    check_calls([Call("Resize", x, scales(1, 1, 0.7, 2), mode=mode) for mode in modes], 10)


def test_sampling_on_a_grid():
    x, grid = floats(2, 3, 4, 5), floats(2, 3, 6, 2)
    cases = itertools.product(("nearest", "linear"), ("zeros", "border", "reflection"))
    calls = [
        Call("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=number % 2)
        for number, (mode, padding) in enumerate(cases)
    ]
    turned = Call("AffineGrid", floats(1, 3, 4), fixed(1, 2, 2, 3, 4))
    calls += [Call("GridSample", floats(1, 2, 3, 3, 3), turned)]
    check_calls([*calls, Call("GridSample", x, grid, mode="cubic")])


def test_a_wild_grid_reads_nothing_outside():
    grid = np.array([np.inf, -np.inf, 1e30, -1e30, np.nan, 0], np.float32).reshape(1, 1, 3, 2)
    calls = [
        Call("GridSample", floats(1, 2, 3, 3), grid, padding_mode=padding)
        for padding in ("zeros", "border")
    ]
    check_calls(calls, oracle=tk.evaluate)


def test_suppression():
    def table(n):
        boxes, scores = floats(2, n, 4), floats(2, 3, n)
        limits = (np.float32([0.2]), np.float32([-0.5]))
        return [
            Call("NonMaxSuppression", boxes, scores, ints(n // 2 + 1), *limits),
            Call("NonMaxSuppression", abs(boxes), scores, fixed(4), limits[0], center_point_box=1),
            Call("NonMaxSuppression", boxes, scores),
        ]

    check_each(table, [1, 5, 40])


def test_pooling_over_regions():
    def table(n):
        x, images = floats(2, 3, 8, 9), np.arange(n) % 2
        corners = 4 * floats(n, 2) + 4
        regions = np.hstack([corners, corners + 6 * abs(floats(n, 2, seed=1))])
        shape = {"output_height": 2, "output_width": 3}
        numbered = np.hstack([images[:, None], regions], dtype=np.float32)
        return [
            Call("RoiAlign", x, regions, images, spatial_scale=0.5, **shape),
            Call("RoiAlign", x, regions, images, mode="max", sampling_ratio=2, **shape),
            Call("MaxRoiPool", x, numbered, pooled_shape=[2, 3], spatial_scale=0.7),
        ]

    check_each(table, [1, 7])


def test_a_region_must_name_an_image():
    def table(image):
        return [Call("RoiAlign", floats(2, 1, 4, 4), np.float32([[0, 0, 3, 2]]), ints(image))]

    check_statuses(table, [1], [2, -1], opset=10)


@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor"])
def test_nearest_neighbours_at_exact_ties(rounding):
    resize = node("Resize", "x _ _ size", mode="nearest", nearest_mode=rounding)
    model = model_of([resize], {"x": floats(1)}, {"size": ints(14)}, shapes={"x": ["n"]})
    compiled = tk.compile(model, dims={"n": (1, 400)})
    for n in range(2, 400, 6):
        # Output j lies at ((2 j + 1) n - 14) / 28.
        want = ((2 * np.arange(14) + 1) * n - (rounding == "round_prefer_floor")) // 28
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(compiled(x), want)
        np.testing.assert_array_equal(tk.evaluate(model, {"x": x})["y"], want)
