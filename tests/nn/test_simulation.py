import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tensorkiln as tk
from harness import floats, onnx_runtime, schedules_of
from tensorkiln import nn
from tensorkiln.dtypes import INT4
from tensorkiln.tools.quantize.encoding import Encoding


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.norm = torch.nn.BatchNorm2d(8)
        self.inner = torch.nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.side = torch.nn.Conv2d(8, 8, 1)
        self.dropout = torch.nn.Dropout(0.2)
        self.head = torch.nn.Linear(16 * 4 * 4, 10)
        self.norm(torch.randn(4, 8, 2, 2) * 2 + 1)

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x)))
        x = F.relu(self.inner(x) + x)
        x = F.max_pool2d(torch.cat([x, torch.tanh(self.side(x))], 1), 2)
        return self.head(self.dropout(x.view(x.size(0), -1)))


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 16)
        self.recurrent = torch.nn.GRU(16, 16, batch_first=True)
        self.dropout = torch.nn.Dropout()
        self.up = torch.nn.Linear(16, 64)
        self.down = torch.nn.Parameter(torch.randn(32, 8))

    def forward(self, ids):
        gate, value = self.up(self.dropout(self.recurrent(self.table(ids))[0])).chunk(2, -1)
        return (F.silu(gate) * value * 0.5) @ self.down


def images(count=16):
    return torch.randn(count, 3, 8, 8)


def quantizers(module):
    return {name: x for name, x in module.named_modules() if isinstance(x, nn.FakeQuantizer)}


def noise(got, want):
    got, want = (np.asarray(x.detach() if torch.is_tensor(x) else x) for x in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("axis_and_block", [(None, 0), (0, 0), (1, 4)], ids=str)
def test_a_quantizer_rounds_as_specified_and_passes_gradients_within_its_range(axis_and_block):
    values = floats(5, 10)
    encoding = Encoding.of_values(values / 2, INT4, False, *axis_and_block)
    x = torch.tensor(values, requires_grad=True)
    y = nn.FakeQuantizer(encoding)(x)
    np.testing.assert_array_equal(y.detach(), encoding.simulate(values))
    y.backward(torch.full_like(y, 3))
    within = np.abs(encoding.simulate(values) - values) <= encoding.spread(values.shape)[0] / 2
    assert 0 < within.mean() < 1
    np.testing.assert_array_equal(x.grad, 3 * within)


def test_quantizers_go_where_quantize_puts_them_with_the_same_ranges():
    network, x = Network().eval(), images()
    ours = tk.export(nn.simulate(network, [x]), (x,))
    theirs = tk.quantize(tk.export(network, (x,)), [{"x": x.numpy()}], correct_bias=False)

    def grids(model):
        constants = {
            each.name: np.frombuffer(each.raw_data, np.float32)
            for each in model.graph.initializer
            if each.data_type == 1
        }
        nodes = [each for each in model.graph.node if each.op_type == "QuantizeLinear"]
        return sorted(constants[each.input[1]].item() for each in nodes)

    np.testing.assert_allclose(grids(ours), grids(theirs), rtol=1e-3)
    inputs = {"x": x.numpy()}
    assert noise(*(tk.evaluate(each, inputs).popitem()[1] for each in (ours, theirs))) < 5e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "int4", "activations": "uint4"},
        pytest.param({"activations": "uint8", "granularity": "tensor"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_simulation_exports_to_qdq_and_compiles_to_integers(options):
    network, x = Network().eval(), images()
    simulated = nn.simulate(network, (images() for _ in range(4)), **options)
    want, exported = simulated(x), tk.export(simulated, (x,))
    lost = noise(want, network(x))
    assert 1e-3 < lost < (0.4 if "weights" in options else 0.04)
    assert "BatchNormalization" not in {each.op_type for each in exported.graph.node}
    assert noise(onnx_runtime(exported, {"x": x.numpy()}).popitem()[1], want) < lost / 4
    compiled = tk.compile(exported)
    assert noise(compiled(x.numpy()), want) < lost / 4
    assert schedules_of(compiled).count("integer") == 4
    assert not any(
        x.startswith(("Conv", "Gemm", "Add", "Tanh", "MaxPool"))
        for x in compiled.manifest.float_nodes
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "int16"}, {"weights": "int4", "activations": "float", "block_size": 8}],
    ids=str,
)
def test_tables_tuples_and_parameters_are_simulated(options):
    network, ids = Tokens().eval(), torch.randint(20, (8, 6))
    simulated = nn.simulate(network, [(ids, "labels")], **options)
    want, lost = simulated(ids), noise(simulated(ids), network(ids))
    assert 1e-3 < lost < (0.4 if "weights" in options else 0.06)
    exported = tk.export(simulated, (ids,))
    assert noise(tk.evaluate(exported, {"ids": ids.numpy()}).popitem()[1], want) < lost / 4


def test_fine_tuning_changes_the_copy_alone_and_can_be_saved():
    network, x, target = Network(), images(), torch.randn(16, 10)
    before = copy.deepcopy(network.state_dict())
    simulated = nn.simulate(network, x, weights="int4")
    assert simulated.training
    optimizer, losses = torch.optim.Adam(simulated.eval().parameters(), 1e-3), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(F.mse_loss(simulated(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert all(each.grad.any() for each in simulated.parameters())
    torch.testing.assert_close(network.state_dict(), before)
    restored = nn.simulate(network, images(), weights="int4").eval()
    restored.load_state_dict(simulated.state_dict())
    assert torch.equal(restored(x), simulated(x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(torch.nn.ConvTranspose1d(4, 6, 3, groups=2), (9, 4, 5)), (torch.nn.Linear(4, 6), (9, 4))],
)
def test_batch_norms_fold_into_any_layer(layer, shape):
    network, x = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(6, momentum=1)), torch.randn(shape)
    network(x)
    simulated = nn.simulate(network.eval(), x)
    assert not any(isinstance(each, torch.nn.BatchNorm1d) for each in simulated.modules())
    assert noise(simulated(x), network(x)) < 0.03


def test_layers_can_be_kept_in_float():
    def rounded_calls(**options):
        names = nn.simulate(Network(), images(), **options).quantizers
        return {name.partition("_")[0] for name in names if name.endswith("_1")} - {"cat"}

    assert rounded_calls() == {"stem", "inner", "side", "head"}
    assert rounded_calls(keep_float=["st*", "head"]) == {"inner", "side"}


class Branching(torch.nn.Module):
    """`torch.fx` could trace none of this."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        if self.training:
            x = x + torch.zeros_like(x)
        y = alias = self.first(x * 2 if isinstance(x, torch.Tensor) else x)
        y += x.tanh()
        return self.second(F.glu(alias.repeat(1, 2)) if x.dim() == 2 else alias) * scale


def test_the_modules_own_code_runs_at_any_size_and_in_either_mode():
    network, x = Branching().eval(), torch.randn(64, 8)
    simulated = nn.simulate(network, [x[:1], x])
    want = simulated(x)
    assert 1e-3 < noise(want, network(x)) < 0.05
    assert noise(simulated.train()(x[:7]), want[:7]) < 1e-5
    simulated(x).sum().backward()
    assert all(each.grad.any() for each in simulated.parameters())
    restored = pickle.loads(pickle.dumps(copy.deepcopy(simulated)))
    exported = tk.export(restored, (x,), dynamic_shapes={"x": {0: "batch"}})
    assert noise(tk.evaluate(exported, {"x": x[:5].numpy()}).popitem()[1], want[:5]) < 1e-3


def test_dropout_scales_after_the_rounding_so_that_training_clips_nothing():
    layers = torch.nn.Linear(1, 1), torch.nn.Dropout(0.9), torch.nn.Linear(1, 1, bias=False)
    network, x = torch.nn.Sequential(*layers), torch.ones(4000, 1)
    trained = nn.simulate(network, x)(x).mean()
    assert trained.item() == pytest.approx(network.eval()(x).mean().item(), rel=0.2)


class WritesThroughAView(Branching):
    def forward(self, x):
        y = self.first(x)
        y[:, :4].relu_()
        return self.second(y)


def test_a_change_through_a_view_is_kept_and_a_missing_quantizer_is_named():
    network, x = WritesThroughAView(), torch.randn(64, 8)
    with pytest.warns(match="rounds a tensor inside or just before second.linear"):
        simulated = nn.simulate(network, x)
    assert 1e-3 < noise(simulated(x), network(x)) < 0.03


class Accumulating(Branching):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1, 8))

    def forward(self, x):
        self.total += x
        return self.second(self.total)


def test_a_state_is_calibrated_as_it_runs_and_starts_at_its_first_value():
    network, steps = Accumulating(), torch.rand(20, 1, 8)
    simulated = nn.simulate(network, list(steps), calibration="minmax")
    assert torch.equal(simulated.total, network.total) and network.total.eq(1).all()
    compiled = tk.compile(simulated, args=(steps[0],))
    for x in steps:
        want = simulated(x)
        assert noise(compiled(x.numpy()), want) < 0.01
    assert noise(want, network(steps.sum(0))) < 0.03


class Choosing(Branching):
    def forward(self, x):
        return self.second(
            torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (self.first(x),))
        )

    def other(self, x):
        return self.first(x)


@pytest.mark.slow
def test_other_ways_to_run_pytorch_never_skip_the_quantizers():
    network, x = Choosing(), torch.randn(64, 8)
    with torch.inference_mode():
        simulated = nn.simulate(network, x)
    assert 1e-3 < noise(simulated(x), network(x)) < 0.03
    assert torch.equal(torch.compile(simulated, backend="eager")(x), simulated(x))
    with pytest.raises(AttributeError, match="would run in float"):
        simulated.other(x)


class Undecided(Branching):
    def forward(self, x):
        return self.first(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("network", "batches", "options", "complaint"),
    [
        (Network(), [], {}, "no batches"),
        (Network(), [images(), images() * np.nan], {}, "input of stem.conv2d holds NaN"),
        (Network(), [{"image": images()}], {}, r"does not fit forward\(x\)"),
        (Network(), [images()], {"weights": "int3"}, "one of int8, int4"),
        (
            Network(),
            [images()],
            {"keep_float": ["tail"]},
            "matches nothing. The candidates are stem",
        ),
        (torch.nn.LayerNorm(8), [images()], {}, "nothing to quantize"),
        (nn.FakeQuantizer(Encoding.of_range(0, 1, INT4)), [images()], {}, "simulated already"),
        (Undecided(), [images()], {}, "branches on the values of a tensor"),
    ],
)
def test_mistakes_are_explained(network, batches, options, complaint):
    with pytest.raises(tk.Error, match=complaint):
        nn.simulate(network, batches, **options)


@pytest.mark.slow
def test_fine_tuning_lifts_a_four_bit_digits_model_and_the_c_agrees():
    pytest.importorskip("sklearn")
    from finetuning import measure

    ((_, calibrated, tuned, _, agreement),) = measure(0, {"": {"weights": "int4"}}).values()
    assert tuned > calibrated
    assert agreement >= 99
