"""TensorFlow Lite Micro's signal library: an audio front end, and the buffers around one."""

from __future__ import annotations

import functools
import math

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import FAR, Graph, ints
from tensorkiln.importers.tflite.integers import Integers, codes_of, nearest
from tensorkiln.importers.tflite.registry import Numbers, translates

signal = functools.partial(translates, numbers=Numbers.STORED)

_SHORT = np.zeros((), np.int16)
_LOW_32 = 2**32 - 1


def _wide(g: Graph, x: Tensor) -> Integers:
    return codes_of(g, x).cast(np.int64)


def _state(g: Graph, role: str, kind: str, *shape: int) -> Tensor:
    """What the kernel keeps from call to call. It starts at zero."""
    return Tensor(f"{g.result.name or g.operator.kind}/{role}", kind, shape, is_variable=True)


def _keep(g: Graph, state: Tensor, value: Integers) -> None:
    g.define(state, value.cast(state.dtype).in_graph)


@signal("SignalWindow")
def window(g: Graph, x: Tensor, weights: Tensor, *, shift: int) -> Integers:
    product = codes_of(g, x).centered() * codes_of(g, weights).centered()
    return (product >> shift).requantized(None, _SHORT)


@signal("SignalFftAutoScale")
def auto_scale(g: Graph, x: Tensor) -> list[Integers]:
    samples = codes_of(g, x).centered()
    peak = abs(samples).op("ReduceMax", keepdims=0)
    bits = (15 - peak.bit_length()).maximum(0).unless(peak < 1, 0)
    return [(samples * (Integers.of(g, 1) << bits)).cast(np.int16), bits]


@signal("SignalEnergy")
def energy(g: Graph, x: Tensor, *, start_index: int, end_index: int) -> Integers:
    parts = codes_of(g, x).reshaped(-1, 2).part(start_index, end_index, axis=0).centered()
    squares = (parts * parts).op("ReduceSum", ints(1), keepdims=0).cast(np.uint32)
    return squares.op("Pad", ints(start_index, g.result.shape[0] - end_index))


@signal("SignalFilterBank")
def filter_bank(g: Graph, x: Tensor, *tables: Tensor, num_channels: int) -> Integers:
    """A channel rises over one band of frequencies, and falls over the next."""
    falling, rising, bins, starts, widths = (g.known(table).astype(int) for table in tables)

    def slope(band: int, weights: Array) -> list[tuple[int, int]]:
        return [(bins[band] + k, weights[starts[band] + k]) for k in range(widths[band])]

    channels = [
        [term for term in slope(n, rising) + slope(n + 1, falling) if term[1]]
        for n in range(num_channels)
    ]
    terms = np.zeros((2, num_channels, max(map(len, channels))), np.int16)
    for number, channel in enumerate(channels):
        terms[:, number, : len(channel)] = np.reshape(channel, (-1, 2)).T
    places, weights = (Integers(g, g.value_of(each), terms.dtype) for each in terms)
    products = places.look_up(codes_of(g, x)).cast(np.int64) * weights.centered().cast(np.int64)
    return products.op("ReduceSum", ints(1), keepdims=0).cast(np.uint64)


@signal("SignalFilterBankSquareRoot")
def square_root(g: Graph, x: Tensor, scale_bits: Tensor) -> Integers:
    """The nearest root that has half the bits. Newton's method comes down to the one below."""
    square = codes_of(g, x)
    root = Integers.of(g, 1, np.uint64) << ((square.bit_length() + 1) >> 1)
    for _ in range(6):
        root = root.minimum((root + square / root.maximum(1)) >> 1)
    root = root + (square - root * root).op("Greater", root, to=bool).cast(np.uint64)
    root = root.minimum(_LOW_32).unless(square < 2**32, root.minimum(0xFFFF))
    return root.cast(np.uint32) >> codes_of(g, scale_bits)


@signal("SignalFilterBankSpectralSubtraction")
def spectral_subtraction(
    g: Graph,
    x: Tensor,
    *,
    num_channels: int,
    smoothing: int,
    one_minus_smoothing: int,
    alternate_smoothing: int,
    alternate_one_minus_smoothing: int,
    smoothing_bits: int,
    spectral_subtraction_bits: int,
    min_signal_remaining: int,
    clamping: bool,
) -> list[Integers]:
    """The noise is a running mean. Even and odd channels each have their own rate."""
    state, level = _state(g, "noise", "UINT32", num_channels), _wide(g, x)
    new = np.resize(ints(smoothing, alternate_smoothing), num_channels)
    old = np.resize(ints(one_minus_smoothing, alternate_one_minus_smoothing), num_channels)
    fine = (level << smoothing_bits) & _LOW_32
    noise = ((fine * new + _wide(g, state) * old) >> spectral_subtraction_bits) & _LOW_32
    floor = (level * min_signal_remaining >> spectral_subtraction_bits) & _LOW_32
    rest = ((fine - noise.minimum(fine)) >> smoothing_bits).maximum(floor)
    noise = (noise.minimum(fine) if clamping else noise).cast(np.uint32)
    _keep(g, state, noise)
    return [rest.cast(np.uint32), noise]


@signal("SignalPCAN")
def gain_control(g: Graph, x: Tensor, noise: Tensor, gains: Tensor, *, snr_shift: int) -> Integers:
    """The table has a parabola for each octave of the noise."""
    level, table = _wide(g, noise), codes_of(g, gains)
    octave = level.bit_length()
    fraction = ((level << 11 >> octave) & 0x3FF).cast(np.int32)
    constant, linear, square = (
        (octave * 4).look_up(table, first=6 - n).centered() for n in range(3)
    )
    curve = ((((square * fraction >> 5) + (linear << 5)) * fraction + 2**14) >> 15) + constant
    gain = curve.cast(np.int16).unless(level < 3, level.minimum(2).cast(np.int32).look_up(table))
    product = codes_of(g, x).cast(np.uint64) * gain.cast(np.uint32).cast(np.uint64)
    ratio = (product >> snr_shift).cast(np.uint32)
    return ((ratio >> 6) - 64).unless(ratio < 2**13, ratio * ratio >> 20)


@signal("SignalFilterBankLog")
def logarithm(g: Graph, x: Tensor, *, input_correction_bits: int, output_scale: int) -> Integers:
    """With 16 bits after the point. A table has how far log2 lies above its chord in an octave."""
    level = (codes_of(g, x) << input_correction_bits).cast(np.int64).maximum(1)
    octave = level.bit_length() - 1
    fraction = ((level << 16 >> octave) & 0xFFFF).cast(np.int32)
    points = np.arange(129) / 128
    table = Integers.of(g, nearest((np.log2(1 + points) - points) * 2**16), np.int16)
    before, after = ((fraction >> 9).look_up(table, first=-n).centered() for n in (0, 1))
    binary = (octave << 16) + fraction + before + ((after - before) * (fraction & 511) >> 16)
    natural = (binary.cast(np.int64) * round(math.log(2) * 2**16) + 2**15) >> 16
    return (((natural * output_scale + 2**15) & _LOW_32) >> 16).minimum(32767).cast(np.int16)


def _with_history(g: Graph, x: Tensor, length: int, filler: Integers | None = None) -> Integers:
    """The latest `length` samples along the last axis, and then the new ones.

    Where `filler` is true, copies of the new samples stand for the history.
    """
    samples = codes_of(g, x)
    if not length:
        return samples
    state = _state(g, "history", x.kind, *x.shape[:-1], length)
    history = codes_of(g, state)
    if filler is not None:
        history = history.unless(filler, samples.op("Tile", ints(length // x.shape[-1])))
    joined = history.joined(samples, axis=-1)
    _keep(g, state, joined.part(-length, FAR, axis=-1))
    return joined


@signal("SignalDelay")
def delay(g: Graph, x: Tensor, *, delay_length: int) -> Integers:
    return _with_history(g, x, delay_length).part(0, x.shape[-1], axis=-1)


@signal("SignalFramer")
def framer(
    g: Graph, x: Tensor, *, frame_size: int, frame_step: int, prefill: bool
) -> list[Integers]:
    waits = 0 if prefill else (frame_size - 1) // frame_step
    samples = _with_history(g, x, frame_size - frame_step if prefill else waits * frame_step)
    places = np.arange(0, x.shape[-1], frame_step)[:, None] + np.arange(frame_size)
    state = _state(g, "frames", "INT32")
    count = codes_of(g, state)
    _keep(g, state, (count + len(places)).minimum(waits))
    return [samples.op("Gather", places, axis=-1), count > waits - 1]


@signal("SignalStacker")
def stacker(
    g: Graph, x: Tensor, *, stacker_left_context: int, stacker_right_context: int, stacker_step: int
) -> list[Integers]:
    """It waits for the right context. From then on its count of frames goes round."""
    state, first = _state(g, "frames", "INT32"), stacker_right_context
    count = codes_of(g, state)
    is_last = count > first + stacker_step - 1
    _keep(g, state, (count + 1).unless(is_last, first + 1))
    length = (stacker_left_context + stacker_right_context) * x.shape[-1]
    return [
        _with_history(g, x, length, count < 1),
        is_last.op("Or", count.op("Equal", first, to=bool)),
    ]


@signal("SignalOverlapAdd")
def overlap_add(g: Graph, x: Tensor, *, frame_step: int) -> Integers:
    """Each frame is cut into steps. The older frames are added first, and each sum saturates."""
    *outer, count, size = x.shape
    depth, rows = math.ceil(size / frame_step), math.prod(outer)
    frames = codes_of(g, x).op("Pad", ints(0, depth * frame_step - size), None, ints(-1))
    frames = frames.reshaped(rows, count, depth, frame_step)
    if depth == 1:
        return frames.reshaped(*g.result.shape)
    state = _state(g, "overlap", x.kind, rows, depth - 1, frame_step)
    total = codes_of(g, state).op("Pad", ints(0, count), None, ints(1))
    for age in reversed(range(depth)):
        part = frames.op("Gather", np.array(age, np.int64), axis=2)
        part = part.op("Pad", ints(age, depth - 1 - age), None, ints(1))
        if x.kind == "FLOAT32":
            total = total + part
        else:
            total = (total.centered() + part.centered()).requantized(None, _SHORT)
    _keep(g, state, total.part(count, FAR))
    return total.part(0, count).reshaped(*g.result.shape)
