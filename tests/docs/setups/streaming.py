import wave

import numpy as np

from docs.fragments import assert_declared

with wave.open("dry.wav", "wb") as file:
    file.setparams((1, 2, 48_000, 0, "NONE", ""))
    file.writeframes(np.arange(500, dtype="<i2").tobytes())


def declared(fragment):
    assert_declared(fragment, "net/net.h")
