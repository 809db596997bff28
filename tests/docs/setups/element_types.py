import numpy as np

import tensorkiln as tk
from docs.fragments import assert_declared
from harness import model_of, node


def declared(fragment):
    model = model_of([node("Identity", "x")], {"x": np.array(["a"], object)})
    tk.compile(model, name="net").save("out")
    assert_declared(fragment, "out/net.h")
