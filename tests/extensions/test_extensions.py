"""A format, a number type and a step, each added from one file outside the package. docs/extending.md follows this."""

import numpy as np
import pytest

from sparsec import compiler
from sparsec.errors import OptionError
from sparsec.options import Options
from sparsec.targets import target_for
from tests.extensions.chopped import with_chopped
from tests.extensions.coordinates import with_coo
from tests.extensions.power import with_power
from tests.graphs import Graph, onnxruntime_outputs
from tests.networks import kernels

TOKENS, INPUTS, OUTPUTS = 70, 40, 24


def compiled(model, *extensions, **options):
    options = Options(threads=2, **options)
    target = target_for(options)
    for extend in extensions:
        target = extend(target)
    return compiler.build(compiler.plan(model, options, target))


def chop(values):
    return (values.view(np.int32) & (-1 << 16)).view(np.float32).astype(float)


@pytest.fixture
def powers():
    """Two layers that differ only in their exponent, their weight and an input."""
    g = Graph()
    weight, feed = g.weight(INPUTS, OUTPUTS, 0.8), {name: g.random(TOKENS, INPUTS) for name in "ab"}
    products = [g.op("MatMul", g.input(name, [TOKENS, INPUTS]), weight) for name in feed]
    return g.model(*map(g.op, ["Pow"] * 2, products, (3.0, 4.0))), weight, feed


def test_a_format_bids_and_runs(powers):
    model, _, feed = powers
    assert "coo" in [
        each.format for each in compiler.plan(model, Options(), with_coo(target_for(Options()))).layers[0].candidates
    ]
    module = compiled(model, with_coo, format="coo")
    assert [layer.format for layer in module.layers] == ["coo"] * 2
    np.testing.assert_allclose(module.run(None, feed), onnxruntime_outputs(model, feed), rtol=1e-4, atol=1e-5)


def test_a_step_fuses_and_its_parameter_reaches_the_kernel(powers):
    model, _, feed = powers
    module = compiled(model, with_power, format="sell")
    assert [layer.fused for layer in module.layers] == [("power",)] * 2
    assert [name for name in kernels(module, feed) if not name.endswith("_panels")] == ["sell_layer"] * 2
    np.testing.assert_allclose(module.run(None, feed), onnxruntime_outputs(model, feed), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", ["sell-chopped", "dense-chopped", "coo-chopped"])
def test_a_number_type_combines_with_any_format_and_step(powers, format):
    model, weight, feed = powers
    module = compiled(model, with_coo, with_chopped, with_power, format=format, precision=16)
    assert [(layer.format, layer.fused) for layer in module.layers] == [(format, ("power",))] * 2
    right = [(chop(x) @ chop(weight)) ** exponent for x, exponent in zip(feed.values(), (3, 4), strict=True)]
    np.testing.assert_allclose(module.run(None, feed), right, rtol=1e-4, atol=1e-5)


def test_an_extended_target_leaves_no_trace(powers):
    compiled(powers[0], with_coo, with_power, format="coo")
    assert compiler.plan(powers[0], Options()).layers[0].fused == ()
    with pytest.raises(OptionError, match="unknown format 'coo'"):
        compiler.plan(powers[0], Options(format="coo"))
