import numpy as np
import pytest
import tvm
from scipy import signal
from tvm import relax, tirx

import sparsec
from sparsec.frontend import relax as frontend
from sparsec.verify.reference import Reference, Unavailable

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((96, 64), np.float32) * (RNG.random((96, 64)) < 0.1)
BIAS = RNG.standard_normal(96, np.float32)


def module_of(compute, *parameters, name="main", **attributes):
    builder = relax.BlockBuilder()
    variables = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in parameters]
    with builder.function(name, variables, attrs=attributes):
        with builder.dataflow():
            result = builder.emit_output(compute(*variables))
        builder.emit_func_output(result)
    return builder.get()


def layer(x, weight=None):
    weight = relax.const(WEIGHT) if weight is None else weight
    return relax.op.nn.relu(relax.op.linear(x, weight, relax.const(BIAS)))


def test_a_matmul_becomes_a_fused_sparse_layer_with_a_dynamic_size():
    given = module_of(layer, ("x", [tirx.Var("batch", "int64"), 64]), name="forward")
    before = given.script()
    module = sparsec.compile(given)
    (found,) = module.layers
    assert (found.shape, found.fused) == ((96, 64), ("bias", "relu"))
    assert found.format != "dense"
    assert module.get_inputs()[0].shape == ["batch", 64]
    assert given.script() == before
    for batch in (1, 70):
        x = RNG.standard_normal((batch, 64), np.float32)
        np.testing.assert_allclose(module.run(None, {"x": x})[0], np.maximum(x @ WEIGHT.T + BIAS, 0), atol=1e-5)
    assert sparsec.compile(given, input_shapes={"x": (5, 64)}).get_inputs()[0].shape == [5, 64]


def test_convolutions_masks_and_nested_outputs():
    kernel, mask = RNG.standard_normal((8, 4, 3, 3), np.float32), np.float32(RNG.random((8, 4, 3, 3)) < 0.2)

    def compute(image, x):
        masked = relax.op.multiply(relax.const(kernel), relax.const(mask))
        convolved = relax.op.nn.conv2d(image, masked, padding=(0, 1, 2, 3))
        return relax.Tuple([convolved, relax.Tuple([relax.op.matmul(relax.const(WEIGHT), x)])])

    module = sparsec.compile(module_of(compute, ("image", [1, 4, 9, 9]), ("x", [2, 64, 5])))
    assert [(layer.operator, layer.sparsity > 0.7) for layer in module.layers] == [("Conv", True), ("MatMul", True)]
    image, x = RNG.standard_normal((1, 4, 9, 9), np.float32), RNG.standard_normal((2, 64, 5), np.float32)
    convolved, product = module.run(None, {"image": image, "x": x})
    padded = np.pad(image[0], [(0, 0), (0, 2), (1, 3)])
    np.testing.assert_allclose(
        convolved[0], [signal.correlate(padded, k, "valid")[0] for k in kernel * mask], atol=1e-5
    )
    np.testing.assert_allclose(product, WEIGHT @ x, atol=1e-5)


def test_weights_kept_as_parameters_are_bound_or_named():
    parameters = ("x", [3, 64]), ("weight", [96, 64])
    module = sparsec.compile(module_of(layer, *parameters, num_input=1, params=[tvm.runtime.tensor(WEIGHT)]))
    assert ([port.name for port in module.get_inputs()], len(module.layers)) == (["x"], 1)
    with pytest.raises(sparsec.ModelError, match=r"'weight'.*BindParams"):
        sparsec.compile(module_of(layer, *parameters, num_input=1))
    with pytest.raises(sparsec.ModelError, match="named 'main'"):
        sparsec.compile(tvm.IRModule())


def test_verification_compares_with_tvm(monkeypatch):
    wrong = frontend.read_relax(module_of(lambda x: layer(relax.op.negative(x)), ("x", [3, 64])))
    imported = frontend.RelaxSource.imported
    monkeypatch.setattr(frontend.RelaxSource, "imported", lambda _, options: imported(wrong, options))
    with pytest.raises(sparsec.VerificationError, match="differs from TVM's"):
        sparsec.compile(module_of(layer, ("x", [3, 64])))


def test_a_slow_reference_is_stopped_between_its_kernels():
    def chain(x):
        for _ in range(400):
            x = relax.op.matmul(x, x)
        return x

    source = frontend.read_relax(module_of(chain, ("x", [512, 512])))
    reference = Reference(source, seconds=0.05)  # all of it would take minutes
    with pytest.raises(Unavailable, match="one run in TVM takes more than"):
        reference.run({"x": np.zeros((512, 512), np.float32)})
