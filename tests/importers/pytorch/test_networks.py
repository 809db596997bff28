"""Whole networks, from their modules to C and to old opsets."""

import pytest
import torch
from torch.utils import _pytree as pytree

import exporting
import networks
import tensorkiln as tk
from exports import assert_same, check, eager, in_c, inputs_of, operators
from harness import schedules_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_resnet18_runs_in_onnxruntime(opset):
    model = check(networks.ResNet18(), torch.randn(1, 3, 64, 64), opset=opset)
    assert [each.version for each in model.opset_import] == [opset]


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_a_bidirectional_lstm_runs_in_onnxruntime_at_any_length(opset):
    case = exporting.lstm()
    others = [(torch.randn(2, length, 64),) for length in (1, 77)]
    options = {"dynamic_shapes": case.dynamic_shapes, "opset": opset, "as_c": opset == 21}
    model = check(case.module, *case.args, others=others, **options)
    assert operators(model).count("LSTM") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "vit", "bert", "whisper_encoder", "distilgpt2"])
def test_a_pretrained_network_compiles(name):
    pytest.importorskip("transformers")
    case = exporting.CASES[name]()
    compiled = tk.compile(case.module, args=case.args, dynamic_shapes=case.dynamic_shapes)
    trials = [case.args]
    for length in (1, 45) if case.dynamic_shapes else ():
        trials.append(pytree.tree_map(lambda x, n=length: x.repeat(1, 4)[:, :n], case.args))
    for args in trials:
        assert_same(in_c(compiled, inputs_of(args)), eager(case.module.eval(), args))


@pytest.mark.slow
def test_a_decoder_keeps_its_cache_as_states():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    network = transformers.GPT2LMHeadModel(config).eval()
    case = exporting.with_cache(network)
    options = {"dynamic_shapes": case.dynamic_shapes, "states": {"present_*": "past_*"}}
    step = tk.compile(case.module, args=case.args, **options)
    ids = torch.randint(0, 50, (1, 40))
    with torch.no_grad():
        logits = network(ids).logits[0].numpy()
    for start, end in ((0, 32), (32, 39), (39, 40)):
        assert_same([step(ids[:, start:end].numpy())], [logits[end - 1]])


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("Mixtral", {"num_local_experts": 4}),
        ("GptOss", {"num_local_experts": 4, "head_dim": 8}),
        ("Qwen2Moe", {"num_experts": 6, "shared_expert_intermediate_size": 32}),
    ],
)
def test_only_the_chosen_experts_are_read(family, sizes, implementation):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        moe_intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        initializer_range=0.2,
        use_cache=False,
        experts_implementation=implementation,
        **sizes,
    )
    module = getattr(transformers, f"{family}Model")(config).eval()
    ids = torch.randint(0, 50, (1, 20))
    shapes = [{1: torch.export.Dim("tokens", min=1, max=20)}]
    compiled = tk.compile(module, args=(ids[:, :8],), dynamic_shapes=shapes)
    assert schedules_of(compiled).count("routed") >= 2
    for args in ((ids,), (ids[:, :1],)):
        assert_same(in_c(compiled, inputs_of(args)), eager(module, args))
