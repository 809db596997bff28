import tensorkiln as tk
from tensorkiln.tools.costs import Costs
from texts import parsed


def test_ram_includes_the_count_and_the_shapes_of_a_sequence():
    text = "(seq(float[n]) s) => (int64 length) { length = SequenceLength(s) }"
    model = tk.compile(parsed(text), dims={"n": (1, 6)}, max_sequence=4)
    costs = Costs.of(model.manifest)
    data, count, shapes, length = 4 * 6 * 4, 8, 4 * 8, 8
    assert costs.ram_bytes - costs.arena_bytes == data + count + shapes + length
