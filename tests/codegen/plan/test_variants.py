import tensorkiln as tk
from harness import assert_same, floats, model_of, node, onnx_runtime, schedules_of


def test_a_product_has_a_wider_tile_for_one_row():
    nodes = [node("MatMul", "x w", "p"), node("Add", "p x")]
    model = model_of(
        nodes, {"x": floats(1, 160)}, {"w": floats(160, 160)}, shapes={"x": ["n", 160]}
    )
    compiled = tk.compile(model, dims={"n": (0, 64)})
    one, many = (kernel.schedule for kernel in compiled.manifest.kernels)
    assert one.startswith("contraction 1x") and one != many
    assert compiled.weight_bytes < 1.1 * 160 * 160 * 4
    for rows in (0, 1, 2, 64):
        inputs = {"x": floats(rows, 160)}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


def test_attention_for_few_queries_stores_only_their_scores():
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v")]

    def inputs_for(queries):
        return {"q": floats(2, queries, 16), "k": floats(2, 16, 300), "v": floats(2, 300, 8)}

    model = model_of(nodes, inputs_for(1), shapes={"q": [2, "n", 16]})
    compiled = tk.compile(model, dims={"n": (1, 400)})
    assert {"attention", "rows"} <= set(schedules_of(compiled))
    assert compiled.arena_bytes < 400 * 300 * 4 / 4
    for queries in (1, 2, 3, 4, 7, 8, 400):
        assert_same(compiled.run(inputs_for(queries)), onnx_runtime(model, inputs_for(queries)))
