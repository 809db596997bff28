import numpy as np

import tensorkiln as tk
from harness import floats, ints, model_of, node
from tensorkiln.importers import load_model
from tensorkiln.tools.samples import sample_inputs


def test_ids_cover_their_table_and_masks_keep_a_prefix():
    nodes = [
        node("Reshape", "ids shape", "flat"),
        node("Gather", "table flat", "rows"),
        node("Neg", "attention_mask", "negated"),
    ]
    inputs = dict.fromkeys(["ids", "attention_mask"], np.zeros((20, 10), np.int64))
    model = model_of(nodes, inputs, {"shape": ints(-1), "table": floats(7, 3)}, "rows negated")
    manifest, graph = tk.compile(model).manifest, load_model(model).graph
    ids, mask = sample_inputs(manifest, graph).values()
    assert set(ids.flat) == set(range(7))
    assert set(mask.flat) == {0, 1} and mask[:, 0].all() and (np.diff(mask) <= 0).all()
    assert (sample_inputs(manifest, graph)["ids"] == ids).all()
    assert (sample_inputs(manifest, graph, seed=1)["ids"] != ids).any()
