"""Take a Relax module as one of TVM's frontends gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from sparsec import ir
from sparsec.errors import ModelError
from sparsec.frontend.onnx.programs import General
from sparsec.frontend.onnx.signature import check_dtype, fixed_dimensions
from sparsec.frontend.onnx.source import Port, Source
from sparsec.options import Options


@dataclass(frozen=True, kw_only=True)
class RelaxSource(Source):
    """It has ports, but no ONNX nodes."""

    ir_module: tvm.IRModule  # `main` has its weights bound, and returns a tuple

    reference = "TVM"

    def imported(self, options: Options) -> tvm.IRModule:
        """With what depends on no input folded, so that each weight is a constant."""
        module = self.ir_module
        if fixed := fixed_dimensions(self.inputs, options.input_shapes):
            module = relax.transform.BindSymbolicVars(dict(fixed), "main")(module)
        tidy = [relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()]
        for step in (relax.transform.ConvertToDataflow(min_size=1), *tidy, relax.transform.FoldConstant(), *tidy):
            module = step(module)
        return module

    def general_programs(self, options: Options, usual: tvm.IRModule) -> General:
        return General()

    def own_session(self) -> "_Session":
        return _Session(self)


class _Session:
    """TVM's own, unscheduled build of the program."""

    def __init__(self, source: RelaxSource) -> None:
        self._source, self._machine = source, relax.VirtualMachine(tvm.compile(source.ir_module, "llvm"), tvm.cpu())

    def run(self, names: Sequence[str], feeds: Mapping[str, np.ndarray], options: Any) -> list[np.ndarray]:
        """Gives every output. Once the options say to terminate, it stops before the next kernel."""

        def check(*_: object) -> None:
            if options.terminate:
                raise TimeoutError

        self._machine.set_instrument(check)
        inputs = (tvm.runtime.tensor(feeds[port.name]) for port in self._source.inputs)
        return [tensor.numpy() for tensor in self._machine["main"](*inputs)]


def read_relax(module: tvm.IRModule) -> RelaxSource:
    """The model is the function `main`, or the only public one. The module is not changed."""
    functions = {name.name_hint: f for name, f in module.functions_items() if isinstance(f, relax.Function)}
    public = [name for name, function in functions.items() if "global_symbol" in function.attrs]
    if "main" not in functions and len(public) != 1:
        raise ModelError(f"the Relax module needs a function named 'main', or a single public one; it has {public}")
    name = "main" if "main" in functions else public[0]
    module = module.clone()
    for other in functions.keys() - {name}:
        module[other] = functions[other].without_attr("global_symbol")
    if name != "main":
        del module[name]
    module["main"] = _with_weights(functions[name]).with_attr("global_symbol", "main")
    module = relax.transform.InlinePrivateFunctions()(module)
    module["main"] = main = _returning_tuple(module["main"])
    inputs = tuple(_port("Input", parameter.name, parameter.ty) for parameter in main.params)
    if len({port.name for port in inputs}) < len(inputs):
        raise ModelError(f"the Relax module's inputs need distinct names; they are {[port.name for port in inputs]}")
    outputs = tuple(_port("Output", f"output{at}", kind) for at, kind in enumerate(main.ret_ty.fields))
    return RelaxSource(
        "the Relax module", (), {}, inputs, outputs, {}, b"", 0, ir_module=relax.transform.Normalize()(module)
    )


def _with_weights(function: relax.Function) -> relax.Function:
    """TVM's frontends can keep the weights as the last parameters, with their values in an attribute."""
    if "num_input" not in function.attrs:
        return function
    weights = list(function.params)[int(function.attrs["num_input"]) :]
    if weights and "params" not in function.attrs:
        raise ModelError(
            f"the Relax module takes its weights, such as {weights[0].name!r}, as parameters, so their zeros are "
            "unknown. Bind them with relax.transform.BindParams, or import it with keep_params_as_input=False"
        )
    values = dict(zip(weights, function.attrs["params"], strict=True)) if weights else {}
    return function.bind_params(values).without_attr("params").without_attr("num_input")


def _returning_tuple(function: relax.Function) -> relax.Function:
    def leaves(expr: relax.Expr) -> list[relax.Expr]:
        if not isinstance(expr.ty, relax.TupleType):
            return [expr]
        items = (builder.emit(relax.TupleGetItem(expr, at)) for at in range(len(expr.ty.fields)))
        return [leaf for item in items for leaf in leaves(item)]

    builder = relax.BlockBuilder()
    builder.begin_scope(function.params)
    builder._begin_binding_block()
    result = builder.emit(relax.Tuple(leaves(function.body.body)))
    body = builder.normalize(relax.SeqExpr([*function.body.blocks, builder._end_block()], result))
    builder.end_scope()
    return relax.Function(function.params, body, None, function.is_pure, function.attrs)


def _port(role: str, name: str, kind: relax.Type) -> Port:
    if not isinstance(kind, relax.TensorType) or kind.ndim < 0 or (role == "Input" and kind.shape is None):
        raise ModelError(f"{role} {name!r} of the Relax module must be a tensor with a shape, not {kind}")
    sizes = [None] * kind.ndim if kind.shape is None else kind.shape.values
    port = Port(name, str(kind.dtype), tuple(ir.describe_size(size) for size in sizes))
    check_dtype(port, role)
    return port
