"""Data that fast arithmetic gets wrong, where noise of one scale would hide the fault."""

import numpy as np


def _box(random, shape):
    """A random part of the last two axes."""
    ends = (sorted(random.integers(0, size + 1, 2)) for size in shape[-2:])
    return (..., *(slice(start, stop + 1) for start, stop in ends))


def blank_patch(random, x, outliers):
    x[_box(random, x.shape)] = 0


def faint_patch(random, x, outliers):
    x[_box(random, x.shape)] *= 1e-6


def sparse(random, x, outliers):
    x *= random.random(x.shape[-2:]) < 0.05


def ties(random, x, outliers):
    x[...] = np.round(x * 2) / 2


def big_mean(random, x, outliers):
    x += random.choice([30, -1000])


def few_outliers(random, x, outliers):
    x.flat[random.integers(x.size, size=2)] = random.choice(outliers)


def spoiled(random, x, outliers=(1e3, -1e4)):
    x = x.copy()
    if x.ndim and x.size:
        kinds = [blank_patch, faint_patch, sparse, ties, big_mean, few_outliers, few_outliers]
        random.choice(kinds)(random, x, outliers)
    return x
