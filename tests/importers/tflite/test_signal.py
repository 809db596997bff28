"""The signal library gives TensorFlow Lite Micro's results, call after call."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tensorkiln as tk
from harness import assert_same, floats
from lite_files import Op, T, blank, constant, file_of, micro, samples, schema
from tensorkiln.importers import load_model
from tensorkiln.importers.states import first_values, recorded
from tensorkiln.importers.tflite import TRANSLATIONS

RANDOM = np.random.default_rng(0)
I16, I32, U32, U64, F32 = np.int16, np.int32, np.uint32, np.uint64, np.float32


def x(*shape, dtype=I16):
    """Numbers of every magnitude."""
    if dtype is F32:
        return T(floats(*shape))
    limits = np.iinfo(dtype)
    full = RANDOM.integers(limits.min + 1, limits.max, shape, dtype)
    return T(full >> RANDOM.integers(0, limits.bits, shape, dtype))


def shorts(*values):
    return constant(values, I16)


def signal(kind, inputs, *outputs, **options):
    if kind in ("Rfft", "Irfft", "OverlapAdd"):
        options["T"] = getattr(schema.TensorType, inputs[0].array.dtype.name.upper())
    results = [blank(*shape, dtype=dtype) for dtype, *shape in outputs]
    return Op(f"Signal{kind}", inputs, results, custom=bytes(flexbuffers.Dumps(options)))


def subtraction(clamping):
    rates = {"smoothing": 409, "one_minus_smoothing": 15975, "smoothing_bits": 10}
    rates |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    rates |= {"spectral_subtraction_bits": 14, "min_signal_remaining": 819, "clamping": clamping}
    kind = "FilterBankSpectralSubtraction"
    return signal(kind, [x(41, dtype=U32)], (U32, 41), (U32, 41), num_channels=41, **rates)


def stacker(left, right, step):
    context = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    return signal(
        "Stacker", [x(3)], (I16, 3 * (left + right + 1)), (bool,), num_channels=3, **context
    )


def framer(size, prefill):
    frames = {"frame_size": size, "frame_step": 3, "prefill": prefill}
    return signal("Framer", [x(2, 6)], (I16, 2, 2, size), (bool,), **frames)


SLOPES = [shorts(*RANDOM.integers(0, 4096, 20)) for _ in range(2)]
BANDS = [shorts(1, 3, 6, 10), shorts(0, 4, 8, 12), shorts(2, 3, 4, 7)]
GAINS = shorts(*RANDOM.integers(-3000, 3000, 125))
CASES = [
    signal("Window", [x(2, 50), constant(x(50).array)], (I16, 2, 50), shift=12),
    signal("FftAutoScale", [T(x(40).array >> 5)], (I16, 40), (I32,)),
    signal("FftAutoScale", [T(np.zeros(9, I16))], (I16, 9), (I32,)),
    *(
        operator
        for dtype, n in [(I16, 512), (I16, 64), (I32, 16), (F32, 32)]
        for operator in (
            signal("Rfft", [x(2, n - 3, dtype=dtype)], (dtype, 2, n + 2), fft_length=n),
            signal("Irfft", [x(2, n + 2, dtype=dtype)], (dtype, 2, n), fft_length=n),
        )
    ),
    signal("Energy", [x(60)], (U32, 30), start_index=0, end_index=30),
    signal("FilterBank", [x(20, dtype=U32), *SLOPES, *BANDS], (U64, 3), num_channels=3),
    signal("FilterBankSquareRoot", [x(500, dtype=U64), T(np.array(1, I32))], (U32, 500)),
    subtraction(clamping=False),
    subtraction(clamping=True),
    signal("PCAN", [x(500, dtype=U32), x(500, dtype=U32), GAINS], (U32, 500), snr_shift=6),
    signal(
        "FilterBankLog", [x(500, dtype=U32)], (I16, 500), input_correction_bits=3, output_scale=64
    ),
    *(signal("Delay", [x(2, 4)], (I16, 2, 4), delay_length=n) for n in (0, 3, 9)),
    *(framer(size, prefill) for size in (3, 7, 9) for prefill in (False, True)),
    *(stacker(*each) for each in [(1, 0, 1), (2, 2, 3), (0, 1, 2)]),
    *(
        signal("OverlapAdd", [x(2, 2, size, dtype=dtype)], (dtype, 2, 6), frame_step=3)
        for dtype, size in [(I16, 3), (I16, 11), (F32, 6)]
    ),
]


def evaluated(content):
    model = load_model(content)
    states, own = first_values(model, {}), recorded(model)

    def call(inputs):
        results = tk.evaluate(content, inputs | states)
        states.update({name: results.pop(own[name].source) for name in states})
        return results

    return call


def compiled(content):
    return tk.compile(content).run


@pytest.mark.parametrize("start", [evaluated, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("operator", CASES, ids=lambda each: each.kind)
def test_operator(operator, start):
    content = file_of([operator])
    ours, theirs = start(content), micro(content)
    has_state = bool(recorded(load_model(content)))
    for call in range(7 if has_state else 1):
        arrays = [np.roll(array, call) for array in samples([operator])]
        got = list(ours({f"t{n}": array for n, array in enumerate(arrays)}).values())
        pairs = list(zip(got, theirs(*arrays), strict=True))
        # Frames that are not valid yet may hold anything.
        if got[-1].dtype == bool and not got[-1]:
            del pairs[0]
        for have, want in pairs:
            assert_same({"y": have}, {"y": want.reshape(have.shape)})


def test_every_operator_is_tested():
    assert {x.kind for x in CASES} == {x for x in TRANSLATIONS if x.startswith("Signal")}


@pytest.mark.slow
def test_the_root_of_wide_bands():
    """A sum gathers by a table whose first indices are neighbours, and its reader stays in rows."""
    slopes = [shorts(*RANDOM.integers(1, 4096, 60)) for _ in range(2)]
    bands = [shorts(0, 15, 30, 45), shorts(0, 15, 30, 45), shorts(15, 15, 15, 15)]
    bank = signal("FilterBank", [x(60, dtype=U32), *slopes, *bands], (U64, 3), num_channels=3)
    root = signal("FilterBankSquareRoot", [*bank.outputs, T(np.array(1, I32))], (U32, 3))
    content, arrays = file_of([bank, root]), samples([bank, root])
    np.testing.assert_array_equal(tk.compile(content)(*arrays), *micro(content)(*arrays))
