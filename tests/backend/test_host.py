"""The host function, on Relax that is written here: sizes, checks, branches and shared code."""

import numpy as np
import pytest
from tvm import relax, te, tirx

import sparsec
from sparsec import backend, hardware, ir
from sparsec.backend.generator import CpuGenerator
from sparsec.runtime.manifest import ALIGNMENT, WEIGHTS

N = tirx.Var("n", "int64")


def build(body, *types, requirements=()):
    parameters = [relax.Var(name, kind) for name, kind in zip("xy", types, strict=False)]
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        builder.emit_func_output(body(builder, *parameters))
    module = builder.get()
    module["main"] = ir.with_requirements(module["main"], requirements)
    return backend.build(module, CpuGenerator(hardware.host_cpu()), threads=1)


def vector(size=N):
    return relax.TensorType([size], "float32")


def increment(x):
    return te.compute(x.shape, lambda i: x[i] + 1)


def run(module, *arrays):
    return [output.tolist() for output in module.run(None, dict(zip("xy", arrays, strict=False)))]


def test_a_long_chain_shares_one_kernel_and_keeps_what_is_still_needed():
    def body(builder, x):
        y = early = builder.emit_te(increment, x)
        for _ in range(300):
            y = builder.emit_te(increment, y)
        return builder.emit_te(lambda a, b: te.compute(a.shape, lambda i: a[i] * b[i]), early, y)

    module = build(body, vector())
    assert run(module, [1, 2]) == [[2 * 302, 3 * 303]]
    assert len({kernel.symbol for kernel in module.time_kernels({"x": [1]})}) == 2
    assert module.time_kernels({"x": []}) == []


def test_equal_constants_are_stored_once_and_aligned():
    arrays = [np.float32([1, 2, 3]), np.int8([4]), np.float32([1, 2, 3])]
    module = build(lambda builder, x: relax.Tuple([ir.constant(array) for array in arrays]), vector())
    assert run(module, []) == [[1, 2, 3], [4], [1, 2, 3]]
    assert len(module._stored.contents[WEIGHTS]) == 3 * ALIGNMENT


def test_a_size_that_depends_on_a_later_input_is_checked():
    module = build(lambda builder, x, y: x, vector(2 * N), vector())
    assert run(module, [1, 2], [0]) == [[1, 2]]
    with pytest.raises(sparsec.InputError, match=r"'x' has size 3 .* needs 2"):
        run(module, [1, 2, 3], [0])


def test_a_requirement_gives_its_message_as_text():
    module = build(lambda builder, x: x, vector(), requirements=[(N <= 2, 'too "long" %s %n')])
    with pytest.raises(sparsec.InputError, match=r'too "long" %s %n \(n = 3\)'):
        run(module, [1, 2, 3])


def test_a_view_must_keep_the_number_of_elements_and_a_zero_divisor_is_no_signal():
    rows = tirx.Var("rows", "int64")
    module = build(lambda builder, x, y: builder.emit(relax.op.reshape(x, [rows, N // rows])), vector(), vector(rows))
    assert run(module, [1, 2, 3, 4], [0, 0]) == [[[1, 2], [3, 4]]]
    assert run(module, [], []) == [[]]
    for y in ([0, 0], []):
        with pytest.raises(sparsec.InputError, match="of 3 elements cannot take"):
            run(module, [1, 2, 3], y)


def test_a_negative_size_is_an_input_error():
    module = build(lambda builder, x: builder.emit_te(lambda a: te.compute([N - 2], lambda i: a[i + 2]), x), vector())
    assert run(module, [1, 2, 3]) == [[3]]
    with pytest.raises(sparsec.InputError, match="too small"):
        run(module, [1])


def test_only_the_chosen_branch_runs():
    def body(builder, x, flag):
        kept = relax.Var("kept", vector())
        incremented = builder.normalize(builder.call_te(increment, x))
        then = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(kept, incremented)])], kept)
        return builder.emit(relax.If(flag, then, x))

    module = build(body, vector(), relax.TensorType([], "bool"))
    assert run(module, [1, 2], True) == [[2, 3]]
    assert run(module, [1, 2], False) == [[1, 2]]
    assert module.time_kernels({"x": [1], "y": False}) == []


def test_an_operator_with_no_kernel_is_named():
    with pytest.raises(sparsec.UnsupportedError, match=r"nn\.softmax"):
        build(lambda builder, x: builder.emit(relax.op.nn.softmax(x)), vector())
