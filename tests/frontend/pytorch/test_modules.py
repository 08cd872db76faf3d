import gc

import numpy as np
import pytest

import sparsec
from sparsec.frontend.models import open_model

pytestmark = pytest.mark.ml


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def assert_same(outputs, tensors):
    for output, tensor in zip(outputs, tensors, strict=True):
        np.testing.assert_allclose(output, tensor.detach(), atol=1e-4)


def test_a_pruned_module_in_training_mode_is_compiled_for_inference_and_left_as_it_was(torch):
    from torch.nn.utils import prune

    nn = torch.nn
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 8))
    prune.l1_unstructured(model[0], "weight", 0.75)
    module = sparsec.compile(model, inputs={"x": np.ones((1, 32), np.float32)})
    assert model.training and model[2].training
    assert [(layer.name, layer.sparsity) for layer in module.layers] == [("/0/Gemm", 0.75), ("/3/Gemm", 0)]
    assert [port.shape for port in module.get_inputs() + module.get_outputs()] == [["batch", 32], ["batch", 8]]
    x = torch.randn(5, 32)
    assert_same(module.run(None, {"x": x}), [model.eval()(x)])


def test_named_arguments_and_results(torch):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.tags = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 5)

        def forward(self, ids, unused, scale=1.0, mask=None):
            tags = self.tags(self.table(ids)) * mask[..., None] * scale
            return {"tags": tags, "ids": tags.argmax(-1), "note": None}

    model, ids = Tagger(), torch.randint(50, (3, 11))
    module = sparsec.compile(model, inputs={"mask": ids[:2, :4] > 9, "ids": ids[:2, :4], "unused": ids[0], "scale": 2})
    assert [port.name for port in module.get_outputs()] == ["tags", "output.ids"]
    feeds = {"mask": ids > 20, "ids": ids, "unused": ids[0]}
    assert_same(module.run(None, feeds), list(model(**feeds, scale=2).values())[:2])


def test_a_size_that_python_reads_is_not_fixed_silently(torch):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Sequential(torch.nn.Linear(8, 8))

        def forward(self, x):
            return self.inner(x) * (2 if x.shape[1] == 8 else 3) / x.shape[0]

    model, x = Scaled(), torch.randn(7, 8)
    module = sparsec.compile(model, inputs=x[:4])
    assert module.layers[0].name == "/inner/0/Gemm"
    assert_same(module.run(None, {"x": x}), [model(x)])


def test_a_recurrent_layer_takes_any_batch_and_length(torch):
    model, x = torch.nn.LSTM(8, 8, batch_first=True), torch.randn(3, 9, 8)
    outputs, state = model(x)
    assert_same(sparsec.compile(model, inputs=x[:1, :5], verify=False).run(None, {"input": x}), [outputs, *state])


def test_a_branch_on_the_data_is_refused(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(sparsec.UnsupportedError, match=r"cannot export Branching.*data-dependent"):
        sparsec.compile(Branching(), inputs=(torch.ones(()),))


def test_a_missing_or_wrong_example_is_explained(torch):
    with pytest.raises(sparsec.OptionError, match="needs an example"):
        sparsec.compile(torch.nn.Linear(4, 4))
    with pytest.raises(sparsec.InputError, match=r"does not run on the example.*shapes"):
        sparsec.compile(torch.nn.Linear(4, 4), inputs=torch.ones(2, 5))


def test_the_tools_take_a_module_and_leave_no_file(torch, tmp_path):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 4))
    inputs = {"input": torch.randn(2, 3, 10, 10)}
    assert sparsec.prune(model, tmp_path / "pruned.onnx", sparsity=0.5, inputs=inputs).layers[1].sparsity == 0.5
    assert len(sparsec.analyze(model, inputs=inputs).layers) == 3
    source, _ = open_model(model, inputs)
    assert source.inputs[0].shape == ("batch", 3, 10, 10)
    file = source.original
    del source
    gc.collect()
    assert not file.parent.exists()
