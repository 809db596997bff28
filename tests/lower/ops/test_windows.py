"""Convolutions, pools, and the operators that undo them."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, schedules_of
from lower.ops.calls import Call, Fixed, check_calls, check_each, check_statuses, compiled, fixed


def transposed(x, *shape, bias=True, **attributes):
    offsets = Fixed(floats(shape[1] * attributes.get("group", 1))) if bias else None
    return Call("ConvTranspose", x, Fixed(floats(*shape)), offsets, **attributes)


def test_transposed_convolution_in_every_relation_of_kernel_stride_and_dilation():
    x = floats(2, 3, 5)
    geometries = [(4, 2, 1), (3, 2, 1), (2, 3, 1), (3, 1, 2), (3, 2, 2), (5, 3, 2), (4, 6, 4)]
    check_calls(
        [
            transposed(x, 3, 2, kernel, strides=[stride], dilations=[dilation], pads=pads)
            for kernel, stride, dilation in geometries
            for pads in ([0, 0], [3, 1])
        ]
    )


def test_transposed_convolution_of_any_rank_and_padding():
    image, volume = floats(1, 4, 4, 3), floats(1, 2, 2, 3, 2)
    check_calls(
        [
            transposed(image, 4, 9, 3, 3, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
            transposed(image, 4, 3, 2, 3, strides=[2, 1], group=2, bias=False),
            transposed(image, 4, 1, 4, 4, strides=[2, 2], group=4, auto_pad="SAME_UPPER"),
            transposed(image, 4, 2, 3, 4, strides=[2, 3], auto_pad="SAME_LOWER"),
            transposed(image, 4, 2, 3, 3, strides=[3, 2], output_shape=[11, 6]),
            transposed(volume, 2, 2, 2, 3, 1, strides=[2, 2, 2]),
            Call("ConvTranspose", image, floats(4, 8, 2, 2), floats(8), strides=[2, 2]),
        ]
    )


@pytest.mark.parametrize("group", [1, 4])
def test_a_vocoder_layer_is_one_contraction_without_inserted_zeros(group):
    layer = transposed(floats(1, 64, 20), 64, 32 // group, 16, strides=[8], group=group)
    build = check_calls([layer])
    assert sum(name in ("contraction", "winograd") for name in schedules_of(build)) == 1
    useful = 2 * 64 * 20 * 16 * 32 // group
    assert sum(kernel.operations for kernel in build._manifest.kernels) < 1.1 * useful


def test_windows_over_varying_sizes():
    def table(n):
        x = floats(1, 4, n, 5)
        pool = {"kernel_shape": [3, 2], "strides": [2, 2]}
        return [
            transposed(x, 4, 8, 4, 3, strides=[2, 2], pads=[1, 0, 1, 1]),
            Call("Conv", x, Fixed(floats(6, 2, 3, 3)), group=2, strides=[2, 1], pads=[1] * 4),
            Call("Conv", x, Fixed(floats(3, 4, 2, 2)), strides=[3, 2], auto_pad="SAME_LOWER"),
            Call("MaxPool", x, outputs=2, ceil_mode=1, storage_order=1, **pool),
            Call("AveragePool", x, ceil_mode=1, count_include_pad=1, pads=[1, 0, 1, 1], **pool),
            Call("LpPool", x, p=3, **pool),
            Call("GlobalLpPool", x),
        ]

    check_each(table, [3, 4, 9])


def test_unpooling_checks_its_indices():
    def table(last):
        places = ints(0, 3, 9, last).reshape(1, 1, 2, 2)
        return [Call("MaxUnpool", floats(1, 1, 2, 2), places, kernel_shape=[2, 2], strides=[2, 2])]

    check_statuses(table, [15], [16, -1])


def test_columns_to_an_image_of_a_size_from_the_data():
    def table(image):
        return [Call("Col2Im", floats(2, 8, 6), ints(*image), ints(2, 2), pads=[1, 0, 0, 0])]

    check_statuses(table, [(2, 4), (3, 3)], [(3, 4), (1, 7)], max_size=5)


def test_deformable_convolution():
    x, w = floats(2, 4, 5, 6), Fixed(floats(10, 2, 2, 3))
    attributes = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1]}
    operands = (2 * floats(2, 24, 3, 5), Fixed(floats(10)), floats(2, 12, 3, 5))
    check_calls([Call("DeformConv", x, w, *operands, **attributes)], oracle=tk.evaluate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (transposed(floats(1, 3, 4), 4, 2, 3), "channels"),
        (transposed(floats(1, 3, 2), 3, 2, 2, pads=[2, 2]), "negative"),
        (Call("MaxPool", floats(1, 1, 2), kernel_shape=[4]), "must fit"),
        (Call("Col2Im", np.ones((1, 4, 5), "f"), fixed(3, 3), fixed(2, 2)), "windows"),
    ],
)
def test_impossible_geometry_is_refused(call, message):
    with pytest.raises(tk.ModelError, match=message):
        compiled([call])
