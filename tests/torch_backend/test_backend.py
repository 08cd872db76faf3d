import re
import warnings

import numpy as np
import pytest

import sparsec
from tests.pretrained import TEXT, tiny, tokens

pytestmark = [pytest.mark.ml, pytest.mark.filterwarnings("error::sparsec.SparsecWarning")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch


@pytest.fixture
def modules(monkeypatch):
    """Each module that is compiled, with the count of its runs."""
    runs, run = {}, sparsec.Module.run

    def counting(module, *arguments):
        known = next((each for each in runs if each._stored is module._stored), module)  # verifying runs a copy
        runs[known] = runs.get(known, 0) + 1
        return run(module, *arguments)

    monkeypatch.setattr(sparsec.Module, "run", counting)
    return runs


def compiled(torch, model, **arguments):
    return torch.compile(model, backend="sparsec", **{"options": {"verify": False}} | arguments)


def perceptron(torch):
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).eval()


def assert_same(got, wanted):
    np.testing.assert_allclose(got.detach(), wanted.detach(), atol=1e-4)


def test_one_module_serves_every_shape_of_a_pruned_transformer(torch, modules, tmp_path):
    from torch.nn.utils import prune

    tiny("BertModel", **TEXT).save_pretrained(tmp_path)
    model = type(tiny("BertModel", **TEXT)).from_pretrained(tmp_path)  # whose weights are mapped from the file
    layer = model.encoder.layer[0].intermediate.dense
    prune.l1_unstructured(layer, "weight", 0.75)
    fast = compiled(torch, model, dynamic=True, options={"format": "csr", "threads": 1})
    with torch.inference_mode():
        for shape in ((2, 9), (3, 40), (5, 7)):
            assert_same(fast(**tokens(*shape)).last_hidden_state, model(**tokens(*shape)).last_hidden_state)
        fast(**tokens(2, 9))
    assert_same(layer.weight, layer.weight_orig * layer.weight_mask)
    (module,) = modules
    assert ("csr", 0.75) in [(layer.format, layer.sparsity) for layer in module.layers]
    assert (module.threads, len(module.get_outputs())) == (1, 2)
    with torch.inference_mode(), pytest.raises(IndexError):
        fast(**tokens(2, 9) | {"input_ids": torch.full((2, 9), 100)})


def test_every_way_of_changing_a_weight_is_noticed(torch, modules):
    model, x = perceptron(torch), torch.randn(3, 16)
    fast, weight, views = compiled(torch, model), model[0].weight, []

    def through_numpy():
        views.append(weight.detach().numpy())
        views[0][0] += 1

    changes = [
        lambda: weight.mul_(2),
        lambda: weight.data.mul_(-1),
        lambda: setattr(weight, "data", torch.randn(32, 16)),
        lambda: model.load_state_dict(perceptron(torch).state_dict()),
        through_numpy,
        lambda: views[0].fill(0.5),
        lambda: setattr(model[2], "bias", torch.nn.Parameter(torch.ones(4))),
    ]
    for count, change in enumerate([lambda: None, *changes], 1):
        change()
        for _ in range(2):
            assert_same(fast(x), model(x))
        model[2].weight.data_ptr()  # which could have been a write
        assert list(modules.values()) == [2] * count


def test_weights_that_keep_changing_are_left_to_pytorch(torch, modules, monkeypatch):
    monkeypatch.setattr("sparsec.torch_backend.runner._MOST_COMPILES", 1)
    model, x = perceptron(torch), torch.randn(3, 16)
    fast = compiled(torch, model)
    fast(x)
    model[0].bias.add_(1)
    with pytest.warns(sparsec.SparsecWarning, match="have changed"):
        assert_same(fast(x), model(x))
    assert list(modules.values()) == [1]


def test_modules_of_one_class_keep_their_own_weights(torch, modules):
    models, x = [perceptron(torch), perceptron(torch)], torch.randn(3, 16)
    for model, fast in [(model, compiled(torch, model)) for model in models] * 2:
        assert_same(fast(x), model(x))
    assert list(modules.values()) == [2, 2]


def test_the_fused_layers_of_torch_nn(torch, modules):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.second = torch.nn.TransformerEncoderLayer(16, 4, 32, 0, "gelu", batch_first=True, norm_first=True)
            self.last = torch.nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, x, padding, future):
            x = self.second(self.first(x, src_key_padding_mask=padding), future)
            return self.last(x, x, x, key_padding_mask=padding)

    model = Layers().eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    inputs = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).bool().triu(1)
    for got, wanted in zip(compiled(torch, model)(*inputs), model(*inputs), strict=True):
        assert_same(got, wanted)
    assert list(modules.values()) == [1]


def test_numbers_go_in_and_out(torch, modules):
    def function(x, scale, shift):
        return x.reshape(x.shape[0] * 2, -1) * scale + shift, x.shape[0] * 2

    fast = compiled(torch, function, dynamic=True)
    for rows, scale, shift in ((3, 0.5, 7), (5, 0.5, 7), (5, 1.5, 9)):
        x = torch.randn(rows, 4)
        got, count = fast(x, scale, shift)
        assert_same(got, function(x, scale, shift)[0])
        assert (type(count), count) == (int, 2 * rows)
    assert list(modules.values()) == [2, 1]


def test_with_gradients_on_pytorch_runs_it(torch, modules):
    model = perceptron(torch)
    with torch.enable_grad(), pytest.warns(sparsec.SparsecWarning, match="no_grad"):
        compiled(torch, model)(torch.randn(3, 16)).sum().backward()
    assert model[0].weight.grad.any()
    assert not modules


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda torch: torch.nn.Dropout(), "random numbers"),
        (lambda torch: torch.nn.BatchNorm1d(4), "in place"),
        (lambda torch: lambda x: x.add_(1) * 2, "in place"),
        (lambda torch: lambda x: torch.special.bessel_j0(x), "cannot export.*bessel"),
    ],
)
def test_what_sparsec_cannot_take_runs_in_pytorch_with_one_warning(torch, make, reason):
    fast, eager, x = compiled(torch, make(torch)), make(torch), torch.randn(3, 4)
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sparsec.SparsecWarning)
        for function in (fast, eager):
            torch.manual_seed(1)
            given = x.clone()
            results.append(torch.stack([function(given), function(given), given]))
    assert_same(*results)
    (warning,) = [warning for warning in caught if warning.category is sparsec.SparsecWarning]
    assert re.search(reason, str(warning.message))


def test_an_unknown_option_is_an_error(torch):
    with pytest.raises(Exception, match="no option 'precison'"):
        compiled(torch, perceptron(torch), options={"precison": 16})(torch.randn(3, 16))
